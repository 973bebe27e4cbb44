package strain_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/integration/testbed/bulk"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

// mirrored is a fixture whose watchers, and nothing else, reach the API server through a proxy.
type mirrored struct {
	*fixture
	proxy *testbed.APIProxy
}

func mirroredThroughProxy(f *fixture) mirrored {
	return mirrored{f, testbed.NewAPIProxy(f.t, f.cluster.Access)}
}

func (m mirrored) startWatcher() *testbed.Role { return m.As(m.proxy.Access).StartWatcher(m.t) }

// settle runs every role until count widgets have been reconciled, and returns the watcher.
func (m mirrored) settle(o operator, count int) *testbed.Role {
	m.t.Helper()
	watcher := m.startWatcher()
	m.StartDispatcher(m.t)
	m.runOperator(o)
	m.awaitIdle(count)
	return watcher
}

// runReader runs a worker that has the widgets watched, and reconciles none of them.
func (m mirrored) runReader() *workers.Worker {
	m.t.Helper()
	w := m.NewWorker(m.t)
	nothing := reconcile.Func(func(context.Context, reconcile.Request) (reconcile.Result, error) { return reconcile.Result{}, nil })
	testbed.Must(m.t, w.Controller("reader").For(&corev1.LimitRange{}).Reads(m.widgets.Empty()).Complete(nothing))
	m.RunWorker(m.t, w)
	return w
}

// path is a part of the path of every request for the widgets.
func (m mirrored) path() string { return "/" + m.widgets.Spec.Group + "/" }

// isPage reports whether a request is for a page of a list, and not for the one object that shows a version.
func (m mirrored) isPage(r testbed.Request) bool {
	return strings.Contains(r.Path, m.path()) && strings.HasSuffix(r.Path, "/widgets") && !r.Watch() && r.Query.Get("limit") != "1"
}

func (m mirrored) pages() []testbed.Request {
	return slices.DeleteFunc(m.proxy.Requests(m.path()), func(r testbed.Request) bool { return !m.isPage(r) })
}

// countLists counts the lists whose objects the watchers asked for, from now on.
func (m mirrored) countLists() *atomic.Int64 {
	lists := &atomic.Int64{}
	m.proxy.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		request := testbed.Request{Path: r.URL.Path, Query: r.URL.Query()}
		if m.isPage(request) && !request.Query.Has("continue") && !strings.Contains(r.Header.Get("Accept"), "PartialObjectMetadata") {
			lists.Add(1)
		}
		next.ServeHTTP(w, r)
	})
	return lists
}

// changeUnseen edits, creates and deletes a widget each, between the start and the end of a fault. It
// then checks that those three are reconciled, and no other.
func (m mirrored) changeUnseen(fault func() (end func())) {
	m.t.Helper()
	before := len(m.starts())
	end := fault()
	edited, created := m.edit(numbered(0), ""), m.edit("created", "")
	m.remove(numbered(1))
	end()
	m.awaitDone(edited)
	m.awaitDone(created)
	m.awaitEntries(1, "saw the deletion", func(e entry) bool { return e.Name == numbered(1) && e.Gone })
	testbed.Consistently(m.t, quietPeriod, func() error {
		for _, e := range m.starts()[before:] {
			if !slices.Contains([]string{numbered(0), numbered(1), "created"}, e.Name) {
				return fmt.Errorf("%s has not changed, and was reconciled", e.Name)
			}
		}
		return nil
	})
}

// expire is a fault that loses the watch's events, so that only a list can find them.
func (m mirrored) expire() (end func()) {
	release := m.proxy.HoldWatches(m.path())
	return func() {
		m.proxy.ExpireWatches(m.path())
		release()
	}
}

func (m mirrored) wantLists(lists *atomic.Int64, want int64) {
	m.t.Helper()
	if got := lists.Load(); got != want {
		m.t.Errorf("the kind was listed %d times, and not %d", got, want)
	}
}

func TestARefusedConnectionResumesTheWatchAndReadsGoOn(t *testing.T) {
	m := mirroredThroughProxy(newFixture(t, 600))
	m.settle(operator{}, 600)
	m.awaitDone(m.edit("earlier", ""))
	reader := m.runReader()
	established := func() error {
		kind, err := reader.Kind(t.Context(), m.widgets.Empty())
		if err == nil && kind.State != workers.KindEstablished {
			err = fmt.Errorf("the kind is %s", kind.State)
		}
		return err
	}
	testbed.Eventually(t, established)
	served := func() error {
		_, err := m.stored()
		return errors.Join(err, established())
	}
	lists := m.countLists()

	m.changeUnseen(func() func() {
		m.proxy.Cut()
		return func() {
			testbed.Consistently(t, 4*time.Second, served)
			m.awaitStatus(func(c protocol.ControllerStatus) bool {
				return c.Kinds[0].State == protocol.Established && strings.Contains(c.Kinds[0].Message, "changes wait")
			})
			m.proxy.Restore(t)
		}
	})
	m.wantLists(lists, 0)
	m.awaitStatus(func(c protocol.ControllerStatus) bool { return c.Kinds[0].Message == "" })
}

func TestAnExpiredWatchCostsOneListAndRunsOnlyWhatChanged(t *testing.T) {
	for name, o := range map[string]operator{"plain": {}, "routed": {Routed: true}} {
		t.Run(name, func(t *testing.T) {
			m := mirroredThroughProxy(newFixture(t, 600))
			m.settle(o, 600)
			lists := m.countLists()
			m.changeUnseen(m.expire)
			m.wantLists(lists, 1)
		})
	}
}

func TestAnExpiredWatchRecoversThroughASlowAPIServer(t *testing.T) {
	m := mirroredThroughProxy(newFixture(t, 20))
	m.settle(operator{}, 20)
	lists := m.countLists()
	m.proxy.DelayRequests(4 * time.Second)
	m.changeUnseen(m.expire)
	m.wantLists(lists, 1)
	m.proxy.DelayRequests(0)
}

func TestAWatcherThatStartsColdListsOnceAndLosesNoDeletion(t *testing.T) {
	m := mirroredThroughProxy(newFixture(t, 600))
	watcher := m.settle(operator{}, 600)
	lists := m.countLists()
	m.changeUnseen(func() func() {
		watcher.Stop()
		return func() { m.startWatcher() }
	})
	m.wantLists(lists, 1)
}

func TestAPageThatGets429IsAskedForAgain(t *testing.T) {
	const count, pages = 5200, 11
	m := mirroredThroughProxy(newFixture(t, count))
	requests := 0
	var refusedAt time.Time
	m.proxy.Refuse(testbed.Refusal{Code: http.StatusTooManyRequests, RetryAfter: time.Second, When: func(r testbed.Request) bool {
		if !m.isPage(r) || requests > pages {
			return false
		}
		if time.Since(refusedAt) < time.Second {
			t.Error("a page was asked for before Retry-After had passed")
		}
		if requests++; requests%10 == 0 {
			refusedAt = time.Now()
		}
		return requests%10 == 0
	}})
	lists := m.countLists()
	m.awaitListed(count)
	m.wantLists(lists, 1)
}

func TestAListOutlivesItsContinueToken(t *testing.T) {
	m := mirroredThroughProxy(newFixture(t, 1200))
	m.proxy.Refuse(testbed.Refusal{Code: http.StatusGone, When: func(r testbed.Request) bool { return m.isPage(r) && r.Query.Has("continue") }})
	m.awaitListed(1200)
}

// awaitListed runs every role, until the watcher serves count widgets.
func (m mirrored) awaitListed(count int) {
	m.t.Helper()
	m.startWatcher()
	m.StartDispatcher(m.t)
	m.runReader()
	testbed.Eventually(m.t, func() error {
		names, err := m.stored()
		if err == nil && len(names) != count {
			err = fmt.Errorf("the watcher has %d widgets", len(names))
		}
		return err
	})
}

// stored asks the watcher itself for the names of the widgets.
func (m mirrored) stored() (names []string, _ error) {
	watcher := m.Bus.Watcher()
	catalog, err := watcher.Catalog(m.t.Context())
	if err != nil {
		return nil, err
	}
	i := slices.IndexFunc(catalog.Kinds, func(k protocol.Kind) bool { return k.Group == m.widgets.Spec.Group && k.Watch != 0 })
	if i < 0 {
		return nil, errors.New("the widgets are not watched")
	}
	request := protocol.KeysRequest{Watch: protocol.WatchID{Epoch: catalog.Catalog.Epoch, Count: catalog.Kinds[i].Watch}}
	for {
		page, err := watcher.Keys(m.t.Context(), request)
		if err != nil || page.Refused {
			return nil, errors.Join(errors.New("the watcher gave no keys"), err)
		}
		for _, object := range page.Objects {
			names = append(names, object.Name)
		}
		if request.After = page.Next; page.Next == "" {
			return names, nil
		}
	}
}

func (m mirrored) awaitStored(want ...string) {
	m.t.Helper()
	testbed.Eventually(m.t, func() error {
		names, err := m.stored()
		if err == nil && !slices.Equal(names, want) {
			err = fmt.Errorf("the watcher has %q, and not %q", names, want)
		}
		return err
	})
}

func TestLargeObjectsAreListedAgainInSmallPages(t *testing.T) {
	const count, size = 16, 900_000
	m := mirroredThroughProxy(newFixture(t, 0))
	m.widgets = testbed.NewCRD("Widget")
	bulk.Load(t, m.cluster, m.widgets, count, func(i int) *unstructured.Unstructured {
		return m.widgets.Object(m.namespace, numbered(i), map[string]any{"data": strings.Repeat("x", size)})
	})
	m.cluster.Install(t, m.widgets)
	m.awaitListed(count)
	before := len(m.pages())

	end := m.expire()
	m.remove(numbered(count - 1))
	end()
	var kept []string
	for i := range count - 1 {
		kept = append(kept, numbered(i))
	}
	m.awaitStored(kept...)
	for _, page := range m.pages()[before:] {
		if limit, _ := strconv.Atoi(page.Query.Get("limit")); limit == 0 || limit*size > 8<<20 {
			t.Errorf("a page asked for %d objects", limit)
		}
	}
}
