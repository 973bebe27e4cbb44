package run_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/run"
	"github.com/crdbus/crdbus/workers/internal/scope"
)

func TestReportSaysHowTheReconcileEnded(t *testing.T) {
	oops := errors.New("oops")
	returns := func(result reconcile.Result, err error) reconcile.Func {
		return func(context.Context, reconcile.Request) (reconcile.Result, error) { return result, err }
	}
	for name, test := range map[string]struct {
		reconciler reconcile.Func
		want       protocol.Report
	}{
		"success":  {returns(reconcile.Result{}, nil), protocol.Report{}},
		"timer":    {returns(reconcile.Result{RequeueAfter: time.Hour}, nil), protocol.Report{After: time.Hour}},
		"failure":  {returns(reconcile.Result{RequeueAfter: time.Hour}, oops), protocol.Report{Outcome: protocol.Failed, Error: "oops"}},
		"delayed":  {returns(reconcile.Result{}, run.RetryAfter(oops, time.Hour)), protocol.Report{Outcome: protocol.Failed, Error: "oops", After: time.Hour}},
		"terminal": {returns(reconcile.Result{}, reconcile.TerminalError(oops)), protocol.Report{Outcome: protocol.Terminal, Error: "terminal error: oops"}},
		"panic": {
			func(context.Context, reconcile.Request) (reconcile.Result, error) { panic("oops") },
			protocol.Report{Outcome: protocol.Failed, Error: "panic: oops"},
		},
		"time-out": {
			func(ctx context.Context, _ reconcile.Request) (reconcile.Result, error) {
				<-ctx.Done()
				return reconcile.Result{}, context.Cause(ctx)
			},
			protocol.Report{Outcome: protocol.Failed, Error: "the reconcile took over 1m0s: context deadline exceeded"},
		},
	} {
		inWorld(t, scope.Scope{}, func(w *world) {
			w.add(run.Definition{Reconciler: test.reconciler, Timeout: time.Minute})
			tokens := w.send(protocol.Task{}) // The empty key is a key like any other.
			time.Sleep(time.Minute)
			test.want.Lease = protocol.Lease{Token: tokens[0], Controller: "c"}
			w.equal(name, []protocol.Report{test.want}, w.takeReports())
		})
	}
}

func TestGrantThatCannotStartIsGivenBack(t *testing.T) {
	inWorld(t, scope.Scope{}, func(w *world) {
		w.grant("0s/unknown")
		w.equal("with no such controller", []string{"0s/unknown returned"}, w.takeOutcomes())

		w.addSleeper(protocol.Controller{})
		late := protocol.Lease{Token: protocol.Token{Epoch: 9}, Controller: "c", Key: protocol.Key{Name: "0s/late"}}
		w.with(func(s *script) { s.reply.Refused = []protocol.Token{late.Token} })
		w.runner.Accept(w.ctx, protocol.Grants{Heartbeat: 1, Catalog: revision, Tasks: []protocol.Task{{Lease: late}, {Lease: late}}})
		w.equal("disowned, refused, and sent twice", []string{"0s/late returned"}, w.takeOutcomes())
	})
}

func TestDrainLetsReconcilesFinishAndThenCancels(t *testing.T) {
	inWorld(t, scope.Scope{}, func(w *world) {
		w.addSleeper(protocol.Controller{Concurrency: 3})
		w.grant("5s", "1h", "1m/deaf")
		began, took := time.Now(), make(chan time.Duration)
		go func() {
			w.runner.Drain(w.ctx, 10*time.Second)
			took <- time.Since(began)
		}()
		w.grant("0s")
		w.with(func(s *script) { w.equal("the heartbeat says draining", true, s.heartbeat.Draining) })
		w.equal("the drain, which gives up on the deaf reconcile and then on its report", 12*time.Second, <-took)
		w.equal("the reports", []string{"0s returned", "1h failed", "5s"}, w.takeOutcomes())
		time.Sleep(time.Minute)
	})
}

func TestRemoveWaitsForReconcilesUntilItsContextEnds(t *testing.T) {
	for key, want := range map[string]string{"5s": "5s", "1h": "1h failed"} {
		inWorld(t, scope.Scope{}, func(w *world) {
			w.addSleeper(protocol.Controller{Concurrency: 2})
			w.grant(key)
			ctx, cancel := context.WithTimeout(w.ctx, time.Minute)
			defer cancel()
			removed := make(chan error)
			go func() { removed <- w.runner.Remove(ctx, "c") }()
			w.grant("0s")
			w.equal("Remove timed out", key == "1h", errors.Is(<-removed, context.DeadlineExceeded))
			w.equal("the reports", []string{"0s returned", want}, w.takeOutcomes())
			w.equal("controllers left", 0, len(w.runner.State().Controllers))
			w.addSleeper(protocol.Controller{})
		})
	}
}

func TestSingletonWakesTheKeysThatItMayHoldOncePerResync(t *testing.T) {
	inWorld(t, scope.Scope{}, func(w *world) {
		deleted := map[string]bool{}
		w.add(run.Definition{
			Spec: protocol.Controller{Singleton: "group"},
			Reconciler: reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
				if !deleted[request.Name] {
					return reconcile.Result{}, nil
				}
				err := w.client.Kubernetes().Get(ctx, request.NamespacedName, &corev1.ConfigMap{})
				if request.Name == "failing" {
					return reconcile.Result{}, fmt.Errorf("it could not be cleaned up: %w", err)
				}
				return reconcile.Result{}, ctrlclient.IgnoreNotFound(err)
			}),
		})
		w.grant("gone", "failing")
		deleted["gone"], deleted["failing"] = true, true
		w.grant("gone", "failing")

		w.with(func(s *script) { s.reply.Resynced = map[string]time.Time{"c": time.Now()} })
		time.Sleep(5 * time.Second)
		w.with(func(s *script) {
			w.equal("the wake-ups", []protocol.Wake{{Key: protocol.Key{Namespace: "ns", Name: "failing"}, Resync: true}}, s.wakes)
		})
	})
}
