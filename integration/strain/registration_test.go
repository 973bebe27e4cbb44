package strain_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
)

// releasedHeartbeat is what the first release's SDK encodes. GROUP stands for the widgets' group.
const releasedHeartbeat = `{"v":1,"worker":"released","sequence":1,"revision":2,"declares":true,"controllers":[{"name":"widgets",` +
	`"digest":"4f2a","sources":[{"role":"For","ref":{"group":"GROUP","version":"v1","kind":"Widget"}}],"concurrency":1,` +
	`"lease":2000000000,"minBackoff":5000000,"maxBackoff":1000000000000,"resyncEvery":36000000000000}],` +
	`"offers":{"widgets":{"group":"GROUP","version":"v1","resource":"widgets"}},` +
	`"leases":[{"token":{"epoch":1,"count":7},"controller":"widgets","key":{"namespace":"web","name":"a"}}],"complete":true}`

func TestAWorkerOfTheFirstReleaseIsRefused(t *testing.T) {
	f := newFixture(t, 3)
	f.Start(t)
	conn := f.NATS.Connect(t)
	grants, err := conn.SubscribeSync("crdbus.work.*.*.*.released")
	testbed.Must(t, err)
	heartbeat := func() error {
		reply, err := conn.Request("crdbus.dispatcher.beat", []byte(strings.ReplaceAll(releasedHeartbeat, "GROUP", f.widgets.GVK().Group)), time.Second)
		if err != nil {
			return err
		}
		for _, want := range []string{`"rejected":{"widgets":"a worker is built on an older crdbus SDK`, `"refused":[{"epoch":1,"count":7}]`} {
			if !strings.Contains(string(reply.Data), want) {
				return fmt.Errorf("the reply %s lacks %s", reply.Data, want)
			}
		}
		return nil
	}
	testbed.Eventually(t, heartbeat)
	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	running.Go(func() {
		for retry.Sleep(ctx, 500*time.Millisecond) {
			_ = heartbeat() // A worker goes on whatever the reply.
		}
	})

	f.awaitPrinted([]string{"status", "--system-namespace", f.Namespace}, "Refused", "WorkerTooOld", "build the operator with the SDK")
	f.runOperator(operator{})
	f.awaitIdle(3)
	if status := f.awaitProblemNamed("WorkerTooOld"); status.State != protocol.ControllerRunning || status.Workers != 1 {
		t.Errorf("beside a current worker, the controller is %s with %d workers", status.State, status.Workers)
	}
	if count, _, err := grants.Pending(); count > 0 || err != nil {
		t.Errorf("the refused worker got %d messages of grants, %v", count, err)
	}
}

func TestDeclarationsOverTheBusPayloadLimitRegister(t *testing.T) {
	const controllers, valuesEach = 12, 1000
	f := newFixture(t, 0)
	f.Start(t)
	w := f.NewWorker(t)
	// These claim values of a kind of their own, 2.4 MB in all.
	gadgets := testbed.NewCRD("Gadget")
	for i := range controllers {
		values := make([]string, valuesEach)
		for j := range values {
			values[j] = fmt.Sprintf("%d-%0200d", i, j)
		}
		idle := reconcile.Func(func(context.Context, reconcile.Request) (reconcile.Result, error) { return reconcile.Result{}, nil })
		testbed.Must(t, w.Controller(fmt.Sprint("gadgets-", i)).For(gadgets.Empty()).Claims("spec.class", values...).Complete(idle))
	}
	testbed.Must(t, f.complete(operator{}).declare(w))
	f.RunWorker(t, w)

	f.awaitDone(f.edit("a", doWrite))
	f.WaitController(t, fmt.Sprint("gadgets-", controllers-1), func(c protocol.ControllerStatus) bool {
		return c.Workers == 1 && len(c.Claim.Values) == valuesEach
	})
}
