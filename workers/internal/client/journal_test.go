package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/cache"
	"github.com/crdbus/crdbus/workers/internal/catalog"
	"github.com/crdbus/crdbus/workers/internal/writes"
)

var (
	podRef = protocol.Ref{Version: "v1", Kind: "Pod"}
	keyA   = protocol.Key{Namespace: "n", Name: "a"}
	keyB   = protocol.Key{Namespace: "n", Name: "b"}
)

// world stands for the watcher and the API server, and notes what the client asks of each. It serves
// tests of timing and order; what the real ones answer is tested in the integration module.
type world struct {
	protocol.Watcher
	mu     sync.Mutex
	asked  []string
	refuse bool
}

func (w *world) note(format string, args ...any) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.asked = append(w.asked, fmt.Sprintf(format, args...))
}

// expect checks what was asked since the last check.
func (w *world) expect(t *testing.T, want ...string) {
	t.Helper()
	synctest.Wait()
	w.mu.Lock()
	defer w.mu.Unlock()
	equal(t, w.asked, want)
	w.asked = nil
}

func (w *world) Catalog(context.Context) (protocol.Catalog, error) {
	whole := protocol.Catalog{Pulse: protocol.Pulse{Catalog: protocol.CatalogRevision{Epoch: 1, Count: 1}}}
	for kind, resource := range map[string]string{"Pod": "pods", "Secret": "secrets"} {
		whole.Kinds = append(whole.Kinds, protocol.Kind{
			KindID: protocol.KindID{Version: "v1", Resource: resource}, Kind: kind, Namespaced: true, Watch: 1,
			Condition: protocol.Condition{State: protocol.Established},
		})
	}
	return whole, nil
}

func (w *world) Read(_ context.Context, read protocol.Read) (_ protocol.Answer, bodies []string, _ error) {
	w.note("watcher: %v from version %d, fence %d", read.Keys, read.Mark.Version, read.Fence.Count)
	for range read.Keys {
		bodies = append(bodies, `{"metadata":{"finalizers":["old"]}}`)
	}
	return protocol.Answer{Refused: w.refuse, CacheNews: protocol.CacheNews{Serials: slices.Repeat([]uint64{1}, len(bodies))}}, bodies, nil
}

func (w *world) Flush(_ context.Context, flush protocol.Flush) (protocol.Flushed, error) {
	w.note("watcher: flush version %d", flush.Marks[0].Version)
	return protocol.Flushed{Floors: protocol.Floors{{Resource: "pods", Version: flush.Marks[0].Version}}}, nil
}

func (w *world) RoundTrip(request *http.Request) (*http.Response, error) {
	w.note("server: %s", request.Method)
	body := `{"apiVersion":"v1","kind":"Pod","data":{"k":"cGxhbnRlZA=="},` +
		`"metadata":{"namespace":"n","name":"a","resourceVersion":"7","finalizers":["old","ours","theirs"]}}`
	return &http.Response{StatusCode: http.StatusOK, Header: http.Header{"Content-Type": {"application/json"}}, Body: io.NopCloser(strings.NewReader(body))}, nil
}

func start(t *testing.T) (*Client, *world) {
	t.Helper()
	w := &world{}
	return startOn(t, w, podRef), w
}

// watcherAndServer is a world, or a variation on it.
type watcherAndServer interface {
	protocol.Watcher
	http.RoundTripper
}

// startOn runs a client that declares one kind.
func startOn(t *testing.T, w watcherAndServer, declared protocol.Ref) *Client {
	t.Helper()
	records := catalog.New(w)
	c, err := New(Options{
		Cache:  cache.New(1 << 20),
		Config: &rest.Config{Host: "http://api.invalid", Transport: w}, Scheme: scheme.Scheme, Watcher: w, Catalog: records,
		Log: slog.New(slog.DiscardHandler), ShouldLog: func(string) bool { return true }, TraceOf: func(context.Context) string { return "" },
	})
	equal(t, err, nil)
	c.Declare([]protocol.Ref{declared})
	go records.Run(t.Context())
	go c.Run(t.Context())
	synctest.Wait()
	return c
}

type permitFunc func(context.Context) error

func (f permitFunc) Confirm(ctx context.Context) error { return f(ctx) }

func (f permitFunc) Idle(ctx context.Context, wait func()) error {
	wait()
	return f(ctx)
}

func taskFor(key protocol.Key, fence uint64) Task {
	return Task{
		Task:   protocol.Task{Lease: protocol.Lease{Key: key}, Fence: protocol.Fence{Count: fence}},
		Permit: permitFunc(func(context.Context) error { return nil }), For: podRef, ArrivedAt: time.Now(),
	}
}

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %+v, want %+v", got, want)
	}
}

func get(ctx context.Context, c *Client, key protocol.Key) error {
	return c.Kubernetes().Get(ctx, ctrlclient.ObjectKey(key), &corev1.Pod{})
}

func update(ctx context.Context, c *Client, finalizers ...string) error {
	return c.Kubernetes().Update(ctx, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "n", Name: "a", Finalizers: finalizers}})
}

func TestATasksReadsCarryItsFenceAndItsOwnMarks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, w := start(t)
		ctx, journal := c.Begin(t.Context(), taskFor(keyA, 3))
		otherCtx, other := c.Begin(t.Context(), taskFor(keyB, 0))
		equal(t, errors.Join(get(ctx, c, keyA), update(ctx, c, "old", "ours"), get(ctx, c, keyB), get(otherCtx, c, keyB)), nil)
		w.expect(t, "watcher: [n/a] from version 0, fence 3", "server: PUT", "watcher: [n/b] from version 7, fence 3", "watcher: [n/b] from version 0, fence 0")

		equal(t, other.Close(), protocol.Report{})
		equal(t, journal.Close(), protocol.Report{Finalizers: []string{"ours"}})
		equal(t, journal.Marks(), []protocol.Mark{{Resource: "pods", Version: 7}})
	})
}

func TestTheAPIServerAnswersWhenTheWatcherCannot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, w := start(t)
		ctx, journal := c.Begin(t.Context(), taskFor(keyA, 0))
		w.refuse = true
		equal(t, get(ctx, c, keyA), nil)
		w.expect(t, "watcher: [n/a] from version 0, fence 0", "server: GET")

		w.refuse = false
		equal(t, errors.Join(c.Kubernetes().DeleteAllOf(ctx, &corev1.Pod{}, ctrlclient.InNamespace("n")), get(ctx, c, keyA)), nil)
		w.expect(t, "server: DELETE", "server: GET")
		equal(t, journal.Close().Unmarked, []schema.GroupResource{{Resource: "pods"}})

		time.Sleep(protocol.PulseSilence)
		equal(t, get(t.Context(), c, keyA), nil)
		w.expect(t, "server: GET")
	})
}

func TestAWriteWaitsForThePermitAndFailsAfterTheTask(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, w := start(t)
		verdicts, results := make(chan error), make(chan error)
		task := taskFor(keyA, 0)
		task.Permit = permitFunc(func(context.Context) error { return <-verdicts })
		ctx, journal := c.Begin(t.Context(), task)
		writeWith := func(verdict error) error {
			go func() { results <- update(ctx, c) }()
			w.expect(t)
			verdicts <- verdict
			return <-results
		}

		equal(t, writeWith(nil), nil)
		w.expect(t, "server: PUT")
		lost := errors.New("the lease is lost")
		equal(t, errors.Is(writeWith(lost), lost), true)
		equal(t, journal.Close().Unmarked, nil)
		equal(t, errors.Is(writeWith(nil), writes.ErrTaskEnded), true)
		w.expect(t)
	})
}

func TestWritesOutsideATaskNeedNoPermitAndAreFlushedByRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, w := start(t)
		other, _ := start(t)
		task := taskFor(keyA, 3)
		task.Permit = permitFunc(func(context.Context) error { return errors.New("this is another worker's lease") })
		ctx, journal := other.Begin(t.Context(), task)
		equal(t, update(ctx, c), nil)
		w.expect(t, "server: PUT", "watcher: flush version 7")
		equal(t, get(ctx, c, keyA), nil)
		w.expect(t, "watcher: [n/a] from version 0, fence 0")
		equal(t, journal.Close(), protocol.Report{})
	})
}

func TestAReadAheadServesOnlyAPromptFirstRequestForTheTasksOwnObject(t *testing.T) {
	const ownRead = "watcher: [n/a] from version 0, fence 2"
	for name, test := range map[string]struct {
		before func(context.Context, *Client) error
		want   []string
	}{
		"first":         {func(context.Context, *Client) error { return nil }, nil},
		"second":        {func(ctx context.Context, c *Client) error { return get(ctx, c, keyA) }, []string{ownRead}},
		"another key":   {func(ctx context.Context, c *Client) error { return get(ctx, c, keyB) }, []string{"watcher: [n/b] from version 0, fence 2", ownRead}},
		"after a write": {func(ctx context.Context, c *Client) error { return update(ctx, c) }, []string{"server: PUT", "watcher: [n/a] from version 7, fence 2"}},
		"late": {func(context.Context, *Client) error {
			time.Sleep(readAheadLifetime + 1)
			return nil
		}, []string{ownRead}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c, w := start(t)
				task := taskFor(keyA, 2)
				// The later fence of the third key would hold up the other two.
				granted := []protocol.Task{task.Task, taskFor(keyB, 2).Task, taskFor(protocol.Key{Name: "c"}, 5).Task}
				task.ReadAhead = c.NewReadAhead(podRef, granted, protocol.CatalogRevision{}, nil)
				task.ReadAhead.Fetch(t.Context())
				w.expect(t, "watcher: [n/a n/b] from version 0, fence 2")

				ctx, journal := c.Begin(t.Context(), task)
				defer journal.Close()
				equal(t, errors.Join(test.before(ctx, c), get(ctx, c, keyA)), nil)
				w.expect(t, test.want...)
			})
		})
	}
}

func TestASecretReadByAnyGoroutineWithoutAContextStaysOutOfARunningTasksErrors(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, _ := start(t)
		asked, read := make(chan struct{}), make(chan error)
		go func() { // This stands for a loader that all reconciles share.
			<-asked
			read <- c.Kubernetes().Get(context.Background(), ctrlclient.ObjectKey(keyA), &corev1.Secret{})
		}()
		failure := errors.New("cannot parse planted")

		_, during := c.Begin(t.Context(), taskFor(keyA, 0))
		close(asked)
		equal(t, <-read, nil)
		during.Close()
		equal(t, strings.Contains(during.PublicText(failure), "planted"), false)
		equal(t, during.Scrub(failure.Error()), "cannot parse [secret]")

		time.Sleep(time.Millisecond)
		_, after := c.Begin(t.Context(), taskFor(keyA, 0))
		after.Close()
		equal(t, after.PublicText(failure), failure.Error())
	})
}
