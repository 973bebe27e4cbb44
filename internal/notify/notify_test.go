package notify_test

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/crdbus/crdbus/internal/notify"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestEveryWaiterSeesTheChange(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var changes notify.Broadcast
		var value, woken atomic.Int32
		for range 3 {
			go func() {
				if changes.Await(t.Context(), func() bool { return value.Load() == 2 }) {
					woken.Add(1)
				}
			}()
		}
		for _, want := range []int32{0, 3} {
			synctest.Wait()
			value.Add(1)
			changes.Notify()
			synctest.Wait()
			if woken.Load() != want {
				t.Errorf("at value %d, %d waiters returned; want %d", value.Load(), woken.Load(), want)
			}
		}
	})
}

func TestAWaitEndsAtItsLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var changes notify.Broadcast
		began := time.Now()
		if changes.AwaitFor(t.Context(), time.Minute, func() bool { return false }) || time.Since(began) != time.Minute {
			t.Errorf("the wait succeeded, or ended after %v", time.Since(began))
		}
	})
}

func TestRequestsThatWaitCountAsOne(t *testing.T) {
	signal := notify.NewSignal()
	signal.Send()
	signal.Send()
	if len(signal) != 1 {
		t.Errorf("%d requests wait", len(signal))
	}
}
