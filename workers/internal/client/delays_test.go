package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/cache"
	"github.com/crdbus/crdbus/workers/internal/catalog"
)

// listWorld is a world whose watcher can be troubled, and whose API server has two pages of Pods, each
// of which takes a second.
type listWorld struct {
	world
	client *Client

	delay  protocol.Delay
	away   bool
	floor  protocol.Floor
	lists  int
	atOnce struct{ now, most int }
}

func (w *listWorld) with(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
}

func (w *listWorld) Read(_ context.Context, read protocol.Read) (protocol.Answer, []string, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.away {
		return protocol.Answer{}, nil, errors.New("no responders")
	}
	w.floor = read.Floor
	return protocol.Answer{Refused: w.delay != "", Delay: w.delay, CacheNews: protocol.CacheNews{Serials: []uint64{1}}}, []string{`{"metadata":{"name":"watched"}}`}, nil
}

func (w *listWorld) RoundTrip(request *http.Request) (*http.Response, error) {
	query := request.URL.Query()
	if query.Get("limit") != "500" {
		return nil, errors.New("the list is not paged")
	}
	name, next := "second", ""
	w.with(func() {
		if !query.Has("continue") {
			name, next = "first", "more"
			w.lists++
		}
		w.atOnce.now++
		w.atOnce.most = max(w.atOnce.most, w.atOnce.now)
	})
	time.Sleep(time.Second)
	w.with(func() { w.atOnce.now-- })
	body := fmt.Sprintf(`{"metadata":{"resourceVersion":"10","continue":%q},"items":[{"metadata":{"name":%q,"labels":{"page":%[2]q}}}]}`, next, name)
	return &http.Response{StatusCode: http.StatusOK, Header: http.Header{"Content-Type": {"application/json"}}, Body: io.NopCloser(strings.NewReader(body))}, nil
}

func inListWorld(t *testing.T, test func(*testing.T, *listWorld)) {
	synctest.Test(t, func(t *testing.T) {
		w := &listWorld{}
		records := catalog.New(w)
		var err error
		w.client, err = New(Options{
			Config: &rest.Config{Host: "http://api.invalid", Transport: w}, Scheme: scheme.Scheme, Watcher: w, Catalog: records, Cache: cache.New(1 << 20),
			Log: slog.New(slog.DiscardHandler), ShouldLog: func(string) bool { return true }, TraceOf: func(context.Context) string { return "" },
		})
		equal(t, err, nil)
		w.client.Declare([]protocol.Ref{podRef})
		go records.Run(t.Context())
		go func() {
			for pulses := time.Tick(protocol.PulseInterval); ; {
				select {
				case <-pulses:
				case <-t.Context().Done():
					return
				}
				w.with(func() {
					if !w.away {
						records.HearPulse(protocol.Pulse{})
					}
				})
			}
		}()
		synctest.Wait()
		test(t, w)
	})
}

// list makes a List in a task of the controller "c", and gives the Pods' names or the error.
func (w *listWorld) list(ctx context.Context, floor uint64, opts ...ctrlclient.ListOption) string {
	task := taskFor(keyA, 0)
	task.Controller, task.Revision, task.Floors = "c", protocol.CatalogRevision{Epoch: 4}, protocol.Floors{{Resource: "pods", Version: floor}}
	ctx, journal := w.client.Begin(ctx, task)
	defer journal.Close()
	var pods corev1.PodList
	if err := w.client.Kubernetes().List(ctx, &pods, opts...); err != nil {
		return err.Error()
	}
	var names []string
	for _, pod := range pods.Items {
		names = append(names, pod.Name)
	}
	return strings.Join(names, " ")
}

func TestAListWaitsForAsLongAsTheWatcherIsAtWorkAndSaysWhy(t *testing.T) {
	for delay, stalls := range map[protocol.Delay]bool{protocol.DelayListing: true, protocol.DelayCatchingUp: false} {
		inListWorld(t, func(t *testing.T, w *listWorld) {
			w.with(func() { w.delay = delay })
			listed := make(chan string)
			go func() { listed <- w.list(t.Context(), 7) }()
			time.Sleep(10 * time.Minute)
			equal(t, w.client.Stalled("c"), stalls)
			equal(t, w.client.Waits("c")[0].Reason, string(delay))
			equal(t, w.client.Stalled("other") || w.client.Waits("other") != nil, false)

			w.with(func() { w.delay = "" })
			equal(t, <-listed, "watched")
			equal(t, w.floor, protocol.Floor{Epoch: 4, Version: 7})
			equal(t, w.lists, 0)
			equal(t, w.client.Stalled("c") || w.client.Waits("c") != nil, false)
		})
	}
}

func TestAListWithADeadlineKeepsHalfOfItsTimeForTheAPIServer(t *testing.T) {
	inListWorld(t, func(t *testing.T, w *listWorld) {
		w.with(func() { w.delay = protocol.DelayListing })
		ctx, cancel := context.WithTimeout(t.Context(), 6*time.Second)
		defer cancel()
		equal(t, w.list(ctx, 0), "first second")
	})
}

func TestOneListStandsInForTheWatcherAndOnlyWhereItIsFreshEnough(t *testing.T) {
	inListWorld(t, func(t *testing.T, w *listWorld) {
		w.with(func() { w.away = true })
		began := time.Now()
		equal(t, w.list(t.Context(), 0, ctrlclient.MatchingLabels{"page": "first"}), "first")
		equal(t, time.Since(began).Round(time.Second), watcherPatience+2*time.Second)

		began = time.Now()
		equal(t, w.list(t.Context(), 10), "first second")
		equal(t, time.Since(began), 0)
		equal(t, w.lists, 1)

		equal(t, w.list(t.Context(), 11), "first second")
		equal(t, time.Since(began) >= standInLifetime, true)
		equal(t, w.lists, 2)
	})
}

func TestListsOnTheAPIServerAreSharedAndBounded(t *testing.T) {
	inListWorld(t, func(t *testing.T, w *listWorld) {
		w.client.Declare(nil)
		var callers sync.WaitGroup
		call := func(ctx context.Context, opts ...ctrlclient.ListOption) {
			callers.Go(func() {
				if got := w.list(ctx, 0, opts...); got != "first second" && ctx.Err() == nil {
					t.Errorf("a List gave %q", got)
				}
			})
			synctest.Wait()
		}
		for range 20 {
			call(t.Context())
		}
		callers.Wait()
		equal(t, w.lists, 2) // The first was too early for those who came after it had begun.

		for i := range 20 {
			call(t.Context(), ctrlclient.InNamespace(fmt.Sprint("n", i)))
		}
		callers.Wait()
		equal(t, w.atOnce.most, maxListsOfKind)

		// The caller who makes the list that others share gives up in the middle of it.
		impatient, cancel := context.WithTimeout(t.Context(), 2500*time.Millisecond)
		defer cancel()
		call(t.Context())
		call(impatient)
		call(t.Context())
		callers.Wait()
	})
}
