package run_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"go.uber.org/goleak"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/cache"
	"github.com/crdbus/crdbus/workers/internal/catalog"
	"github.com/crdbus/crdbus/workers/internal/client"
	"github.com/crdbus/crdbus/workers/internal/lease"
	"github.com/crdbus/crdbus/workers/internal/run"
	"github.com/crdbus/crdbus/workers/internal/scope"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	configMaps, secrets, pods = coreKind("ConfigMap", 1), coreKind("Secret", 2), coreKind("Pod", 3)
	revision                  = protocol.CatalogRevision{Epoch: 1, Count: 1}
)

func coreKind(name string, watch uint64) protocol.Kind {
	return protocol.Kind{
		KindID: protocol.KindID{Version: "v1", Resource: strings.ToLower(name) + "s"},
		Kind:   name, Namespaced: true, Watch: watch, Condition: protocol.Condition{State: protocol.Established},
	}
}

func refTo(kind protocol.Kind) protocol.Ref { return protocol.RefOf(kind.GroupVersionKind()) }

// script is what a test can change and observe around a Runner.
type script struct {
	// What the dispatcher, the watcher and the API server say.
	reply      protocol.HeartbeatReply
	page       []string // the watcher's answer to a scan
	changes    []string // two bodies for each change
	listed     []string // its answer to any other List, to which a test may only append
	outlines   []int
	eventsTake time.Duration // how long a scan or a request for changes takes
	watcherErr error
	flushTakes time.Duration
	flushFails bool
	stored     map[string]string // the API server's objects, by name; others are forbidden

	// What they have been told.
	heartbeat  protocol.Heartbeat
	reports    []protocol.Report
	prefetch   int // as last reported
	wakes      []protocol.Wake
	wakeFloors protocol.Floors
	flushes    int
	fetched    []string
	log        bytes.Buffer
}

// world runs a Runner with a real lease holder and client, and plays the other roles.
type world struct {
	protocol.Watcher
	protocol.Dispatcher
	t      *testing.T
	ctx    context.Context
	runner *run.Runner
	client *client.Client

	mu sync.Mutex
	script
	lastToken uint64
}

// inWorld runs a test on a fake clock. The test fails if the Runner leaves a goroutine behind.
func inWorld(t *testing.T, within scope.Scope, test func(*world)) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		w := &world{t: t, ctx: ctx}
		log, always := slog.New(slog.NewTextHandler(w, nil)), func(string) bool { return true }
		kinds := catalog.New(w)
		leases := lease.New(lease.Options{Worker: "one", Dispatcher: w, Catalog: kinds, Log: log, ShouldLog: always})
		var err error
		w.client, err = client.New(client.Options{
			Cache:  cache.New(1 << 20),
			Config: &rest.Config{Host: "http://cluster.invalid", Transport: w}, Scheme: scheme.Scheme, Scope: within, Watcher: w, Catalog: kinds,
			Log: log, ShouldLog: always, TraceOf: run.TraceOf,
		})
		w.must(err)
		w.runner, err = run.New(run.Options{
			Leases: leases, Client: w.client, Catalog: kinds, Scope: within, Watcher: w, Dispatcher: w, Log: log, ShouldLog: always,
		})
		w.must(err)

		var loops sync.WaitGroup
		loops.Go(func() { kinds.Run(ctx) })
		loops.Go(func() { leases.Run(ctx, w, w.runner) })
		loops.Go(func() {
			for pulses := time.Tick(protocol.PulseInterval); ctx.Err() == nil; <-pulses {
				kinds.HearPulse(protocol.Pulse{Catalog: revision})
			}
		})
		defer func() {
			w.runner.Drain(ctx, time.Second)
			cancel()
			w.runner.Wait()
			loops.Wait()
		}()
		synctest.Wait()
		test(w)
	})
}

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

func (w *world) equal(what string, want, got any) {
	w.t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		w.t.Errorf("%s: -want +got:\n%s", what, diff)
	}
}

// with changes or reads the script once everything else has come to rest.
func (w *world) with(f func(*script)) {
	synctest.Wait()
	w.mu.Lock()
	defer w.mu.Unlock()
	f(&w.script)
}

func (w *world) logged(text string) (found bool) {
	w.with(func(s *script) { found = strings.Contains(s.log.String(), text) })
	return found
}

// add declares the controller "c", whose For kind is ConfigMap unless the definition has sources.
func (w *world) add(definition run.Definition) {
	w.t.Helper()
	if definition.Sources == nil {
		definition.Sources = []run.Source{sourceOf(protocol.For, configMaps)}
	}
	spec := &definition.Spec
	spec.Name, spec.Digest, spec.Lease, spec.Concurrency = "c", "build", 2*time.Second, max(spec.Concurrency, 1)
	for _, source := range definition.Sources {
		spec.Sources = append(spec.Sources, source.Source)
	}
	w.must(w.runner.Add(definition))
}

func sourceOf(role protocol.Role, kind protocol.Kind) run.Source {
	object, _ := scheme.Scheme.New(kind.GroupVersionKind())
	source := run.Source{Source: protocol.Source{Role: role, Ref: refTo(kind)}}
	source.Prototype = object.(ctrlclient.Object)
	return source
}

// send grants tasks of the controller "c" in one message, and gives their tokens.
func (w *world) send(tasks ...protocol.Task) (tokens []protocol.Token) {
	grants := protocol.Grants{Catalog: revision, Tasks: tasks}
	w.with(func(s *script) { grants.Heartbeat = s.heartbeat.Sequence })
	for i := range tasks {
		w.lastToken++
		tasks[i].Token, tasks[i].Controller = protocol.Token{Epoch: 1, Count: w.lastToken}, "c"
		tokens = append(tokens, tasks[i].Token)
	}
	w.runner.Accept(w.ctx, grants)
	synctest.Wait()
	return tokens
}

func (w *world) grant(names ...string) []protocol.Token {
	tasks := make([]protocol.Task, len(names))
	for i, name := range names {
		tasks[i].Key = protocol.Key{Namespace: "ns", Name: name}
	}
	return w.send(tasks...)
}

// takeReports gives the reports since it was last called.
func (w *world) takeReports() (reports []protocol.Report) {
	w.with(func(s *script) { reports, s.reports = s.reports, nil })
	return reports
}

// takeOutcomes is takeReports with each report as its key's name and its outcome, sorted.
func (w *world) takeOutcomes() (outcomes []string) {
	for _, report := range w.takeReports() {
		outcomes = append(outcomes, strings.TrimSpace(report.Key.Name+" "+string(report.Outcome)))
	}
	slices.Sort(outcomes)
	return outcomes
}

func (w *world) Heartbeat(_ context.Context, heartbeat protocol.Heartbeat, _ time.Duration) (protocol.HeartbeatReply, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.heartbeat, w.reply.Declaration = heartbeat, heartbeat.Declaration
	return w.reply, nil
}

func (w *world) Report(_ context.Context, reports protocol.Reports) (protocol.Verdict, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.reports, w.prefetch = append(w.reports, reports.Reports...), reports.Prefetch["c"]
	return protocol.Verdict{}, nil
}

func (w *world) Wake(_ context.Context, wakes protocol.Wakes) (protocol.Verdict, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.wakes, w.wakeFloors = append(w.wakes, wakes.Wakes...), wakes.Floors
	return protocol.Verdict{}, nil
}

func (w *world) Subscribe([]protocol.KindID) error { return nil }
func (w *world) Changed() <-chan struct{}          { return nil }

func (w *world) Catalog(context.Context) (protocol.Catalog, error) {
	return protocol.Catalog{Pulse: protocol.Pulse{Catalog: revision}, Kinds: []protocol.Kind{configMaps, secrets, pods}}, nil
}

// Read finds no object by key.
func (w *world) Read(_ context.Context, read protocol.Read) (protocol.Answer, []string, error) {
	if read.Scan {
		w.awaitEvents()
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case len(read.Keys) > 0:
		return protocol.Answer{CacheNews: protocol.CacheNews{Serials: make([]uint64, len(read.Keys))}}, make([]string, len(read.Keys)), nil
	case read.Scan:
		return protocol.Answer{Next: "next"}, w.page, w.watcherErr
	}
	news := protocol.CacheNews{AllTouched: true}
	for range w.listed {
		news.Serial++
		news.Serials = append(news.Serials, news.Serial)
	}
	return protocol.Answer{CacheNews: news}, w.listed, w.watcherErr
}

func (w *world) awaitEvents() {
	w.mu.Lock()
	takes := w.eventsTake
	w.mu.Unlock()
	time.Sleep(takes)
}

func (w *world) Changes(_ context.Context, request protocol.ChangesRequest) (protocol.Changes, []string, error) {
	w.awaitEvents()
	w.mu.Lock()
	defer w.mu.Unlock()
	count := len(w.changes) / 2
	return protocol.Changes{Through: request.After + uint64(count), Traces: make([]string, count), Outlines: w.outlines}, w.changes, w.watcherErr
}

func (w *world) Flush(ctx context.Context, flush protocol.Flush) (protocol.Flushed, error) {
	w.mu.Lock()
	w.flushes++
	takes, fails := w.flushTakes, w.flushFails
	w.mu.Unlock()
	select {
	case <-time.After(takes):
		var flushed protocol.Flushed
		if !fails {
			flushed.Floors.Raise(flush.Marks[0].GroupResource(), flush.Marks[0].Version)
		}
		return flushed, nil
	case <-ctx.Done():
		return protocol.Flushed{}, ctx.Err()
	}
}

// RoundTrip is the API server. It accepts every write.
func (w *world) RoundTrip(request *http.Request) (*http.Response, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	code, body := http.StatusOK, `{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"child","resourceVersion":"7"}}`
	if request.Method == http.MethodGet {
		name := path.Base(request.URL.Path)
		w.fetched = append(w.fetched, name)
		switch stored, known := w.stored[name]; {
		case !known:
			code, body = failure(http.StatusForbidden, "Forbidden", name)
		case stored == "":
			code, body = failure(http.StatusNotFound, "NotFound", name)
		default:
			body = stored
		}
	}
	return &http.Response{StatusCode: code, Header: http.Header{"Content-Type": {"application/json"}}, Body: io.NopCloser(strings.NewReader(body))}, nil
}

func failure(code int, reason, name string) (int, string) {
	return code, fmt.Sprintf(`{"apiVersion":"v1","kind":"Status","status":"Failure","code":%d,"reason":%q,"message":%[2]q,"details":{"name":%q}}`, code, reason, name)
}

// Write takes the log.
func (w *world) Write(line []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.log.Write(line)
}
