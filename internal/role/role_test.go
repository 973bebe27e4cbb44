package role

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/crdbus/crdbus/internal/notify"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type fakeConnection struct {
	up      atomic.Bool
	changed notify.Broadcast
}

func (c *fakeConnection) Connected() bool          { return c.up.Load() }
func (c *fakeConnection) Changed() <-chan struct{} { return c.changed.Next() }

// stay puts the connection in a state, and lets some time pass.
func (c *fakeConnection) stay(up bool, length time.Duration) {
	c.up.Store(up)
	c.changed.Notify()
	time.Sleep(length)
	synctest.Wait()
}

func TestARoleStandsOnlyWhileItHasTheBusButRidesOutAReconnect(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var conn fakeConnection
		var begun, ended atomic.Int32
		want := func(when string, wantBegun, wantEnded int32) {
			t.Helper()
			if begun.Load() != wantBegun || ended.Load() != wantEnded {
				t.Errorf("%s: %d candidacies have begun and %d ended", when, begun.Load(), ended.Load())
			}
		}
		ctx, cancel := context.WithCancel(t.Context())
		result := make(chan error)
		go func() {
			result <- whileConnected(ctx, &conn, func(ctx context.Context) error {
				begun.Add(1)
				<-ctx.Done()
				ended.Add(1)
				return nil
			})
		}()

		conn.stay(false, time.Minute)
		want("before the first connection", 0, 0)
		for range 3 {
			conn.stay(true, time.Millisecond)
			conn.stay(false, busPatience-time.Millisecond)
		}
		want("after short outages", 1, 0)
		conn.stay(false, time.Millisecond) // A failed attempt does not restart the count.
		want("after a long outage", 1, 1)
		conn.stay(true, time.Minute)
		want("back on the bus", 2, 1)
		cancel()
		if err := <-result; err != nil {
			t.Error(err)
		}
		want("at the end", 2, 2)
	})
}

func TestAFailedCandidacyEndsTheRole(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var conn fakeConnection
		conn.stay(true, 0)
		failure := errors.New("bad settings")
		if err := whileConnected(t.Context(), &conn, func(context.Context) error { return failure }); !errors.Is(err, failure) {
			t.Errorf("got %v", err)
		}
	})
}
