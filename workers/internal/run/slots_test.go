package run_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/run"
	"github.com/crdbus/crdbus/workers/internal/scope"
)

// addSleeper declares a controller whose keys say what to do. A key's name starts with how long its
// reconcile takes, as in "5ms/a". With "write" in it, it writes first, and with "deaf" it ignores its context.
func (w *world) addSleeper(spec protocol.Controller) {
	w.add(run.Definition{Spec: spec, Reconciler: w.sleeper()})
}

func (w *world) sleeper() reconcile.Func {
	return func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
		text, _, _ := strings.Cut(request.Name, "/")
		length, err := time.ParseDuration(text)
		if strings.Contains(request.Name, "write") {
			err = w.client.Kubernetes().Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "child"}})
		}
		if strings.Contains(request.Name, "deaf") {
			ctx = context.Background()
		}
		select {
		case <-time.After(length):
		case <-ctx.Done():
		}
		return reconcile.Result{}, err
	}
}

func numbered(prefix string, count int) (names []string) {
	for i := range count {
		names = append(names, fmt.Sprintf("%s/%03d", prefix, i))
	}
	return names
}

func (w *world) prefetchNow() int {
	w.with(func(*script) {})
	return w.runner.Prefetch()["c"]
}

func TestConcurrencyBoundsTheReconciles(t *testing.T) {
	inWorld(t, scope.Scope{}, func(w *world) {
		w.addSleeper(protocol.Controller{Concurrency: 2})
		names := numbered("60ms", 5)
		w.grant(names...)
		var ended []string
		for _, want := range []int{2, 4, 5} {
			time.Sleep(60 * time.Millisecond)
			if want == 2 {
				time.Sleep(25 * time.Millisecond) // Their reports linger, because three keys wait.
			}
			ended = append(ended, w.takeOutcomes()...)
			w.equal("the keys that have ended", names[:want], ended)
		}
	})
}

func TestKeyThatWaitsTooLongIsGivenBack(t *testing.T) {
	inWorld(t, scope.Scope{}, func(w *world) {
		w.addSleeper(protocol.Controller{})
		w.grant(numbered("1ms", 20)...)
		time.Sleep(20 * time.Millisecond)
		w.takeReports()

		w.grant("1s/slow", "0s/behind")
		time.Sleep(200 * time.Millisecond)
		w.equal("reports after 200 ms", []string{}, w.takeOutcomes())
		time.Sleep(100 * time.Millisecond)
		w.equal("after 300 ms", []string{"0s/behind returned"}, w.takeOutcomes())
		w.equal("the prefetch, so that the key does not come straight back", 0, w.prefetchNow())
	})
}

func TestOnlyQuickAndBusyControllersPrefetch(t *testing.T) {
	for name, test := range map[string]struct {
		spec        protocol.Controller
		takes       time.Duration
		least, most int
	}{
		"slow":        {protocol.Controller{}, 60 * time.Millisecond, 0, 0},
		"quick":       {protocol.Controller{Concurrency: 3}, 10 * time.Millisecond, 6, 6},
		"very quick":  {protocol.Controller{}, 600 * time.Microsecond, 39, 40},
		"instant":     {protocol.Controller{}, 0, 512, 512},
		"has a limit": {protocol.Controller{Limit: 5}, 0, 0, 0},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, scope.Scope{}, func(w *world) {
				w.addSleeper(test.spec)
				w.equal("the prefetch before any reconcile", 0, w.prefetchNow())
				for _, key := range numbered(test.takes.String(), 60) {
					w.grant(key)
					time.Sleep(test.takes)
				}
				if got := w.prefetchNow(); got < test.least || got > test.most {
					w.t.Errorf("the prefetch is %d, want %d to %d", got, test.least, test.most)
				}
				time.Sleep(25 * time.Millisecond)
				w.equal("the prefetch after a pause", 0, w.prefetchNow())
			})
		})
	}
}

func TestReconcileThatLostItsLeaseKeepsItsSlotAndItsKey(t *testing.T) {
	inWorld(t, scope.Scope{}, func(w *world) {
		w.addSleeper(protocol.Controller{Concurrency: 2})
		const key = "600ms/deaf"
		tokens := w.grant(key)
		w.with(func(s *script) { s.reply.Refused = tokens })
		time.Sleep(500 * time.Millisecond)
		w.equal("the prefetch", -1, w.prefetchNow())

		w.grant(key, "0s/other")
		time.Sleep(100*time.Millisecond + 25*time.Millisecond)
		w.equal("the reports when the first run has returned", []string{"0s/other", key + " failed"}, w.takeOutcomes())
		time.Sleep(574 * time.Millisecond)
		w.equal("just before the second run, which began after it, ends", []string{}, w.takeOutcomes())
		time.Sleep(time.Millisecond)
		w.equal("and then", []string{key}, w.takeOutcomes())
	})
}

func TestHungReconcileGivesUpItsSlotUntilItReturns(t *testing.T) {
	for name, test := range map[string]struct {
		timeout  time.Duration
		prefetch int // The dispatcher counts a lease that has timed out, but not one that it has refused.
		outcome  string
	}{"it timed out": {time.Second, 1, ""}, "it lost its lease": {0, 0, " failed"}} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, scope.Scope{}, func(w *world) {
				w.add(run.Definition{Timeout: test.timeout, Reconciler: w.sleeper()})
				const key = "5s/deaf"
				if tokens := w.grant(key); test.timeout == 0 {
					w.with(func(s *script) { s.reply.Refused = tokens })
				}
				time.Sleep(3 * time.Second)
				w.equal("the prefetch", test.prefetch, w.prefetchNow())
				w.grant("0s/other", key)
				time.Sleep(1950 * time.Millisecond)
				w.equal("the reports while it hangs", []string{"0s/other", key + " returned"}, w.takeOutcomes())

				w.grant("900ms/first", "0s/second")
				time.Sleep(400 * time.Millisecond)
				w.equal("once it has returned, there is still one slot", []string{"0s/second returned", key + test.outcome}, w.takeOutcomes())
			})
		})
	}
}

func TestOnlySoManyHungReconcilesGiveUpTheirSlots(t *testing.T) {
	inWorld(t, scope.Scope{}, func(w *world) {
		w.add(run.Definition{Spec: protocol.Controller{Concurrency: 20}, Timeout: time.Second, Reconciler: w.sleeper()})
		w.grant(numbered("5s/deaf", 20)...)
		time.Sleep(4 * time.Second)
		w.equal("the prefetch", 16, w.prefetchNow())
		time.Sleep(time.Second)
	})
}

func TestReportWaitsForTheFlushButTheSlotDoesNot(t *testing.T) {
	for _, fails := range []bool{false, true} {
		inWorld(t, scope.Scope{}, func(w *world) {
			w.addSleeper(protocol.Controller{Limit: 9})
			w.with(func(s *script) { s.flushTakes, s.flushFails = time.Second, fails })
			w.grant("0s/write")
			time.Sleep(4 * time.Millisecond)
			w.with(func(s *script) { w.equal("the slots offered during the flush", 1, s.prefetch) })
			w.grant("0s/read")
			w.equal("the reports during the flush", []string{"0s/read"}, w.takeOutcomes())

			time.Sleep(time.Second)
			reports := w.takeReports()
			w.equal("reports after it", 1, len(reports))
			w.equal("it asks for a fence", fails, slices.Contains(reports[0].Unmarked, configMaps.GroupResource()))
			w.equal("it gives the write as a floor", !fails, reports[0].Floors.Of(configMaps.GroupResource()) == 7)
			w.equal("the prefetch", 0, w.prefetchNow())
		})
	}
}

func TestBacklogSharesFlushes(t *testing.T) {
	inWorld(t, scope.Scope{}, func(w *world) {
		w.addSleeper(protocol.Controller{})
		names := numbered("1ms/write", 100)
		w.grant(names...)
		time.Sleep(26 * time.Millisecond)
		first := w.takeOutcomes()
		w.equal("the first key is reported after lingering", true, slices.Contains(first, names[0]))
		time.Sleep(74 * time.Millisecond)
		w.equal("the reports", names, append(first, w.takeOutcomes()...))
		w.with(func(s *script) { w.equal("there were at most 10 flushes", true, s.flushes <= 10) })
	})
}
