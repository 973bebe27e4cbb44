package dispatcher

import (
	"context"
	"time"

	"github.com/crdbus/crdbus/dispatcher/internal/core"
	"github.com/crdbus/crdbus/internal/protocol"
)

// sharedCore is the core with a way for other goroutines to reach it. Only the leader's loop touches the
// core directly. The others hand the loop a function, through call.
type sharedCore struct {
	core  *core.Core
	calls chan func()
}

func newSharedCore(c *core.Core) *sharedCore { return &sharedCore{core: c, calls: make(chan func())} }

// now gives the core with its clock set. Only the loop may call it.
func (s *sharedCore) now() *core.Core {
	s.core.SetTime(time.Now())
	return s.core
}

// call runs f in the loop with the core's clock set, and reports false if ctx ended first.
func (s *sharedCore) call(ctx context.Context, f func()) bool {
	done := make(chan struct{})
	inLoop := func() {
		defer close(done)
		s.now()
		f()
	}
	select {
	case s.calls <- inLoop:
		<-done
		return true
	case <-ctx.Done():
		return false
	}
}

// The methods below serve the writer of the controllers' status. They give zero values once ctx has ended.

func (s *sharedCore) Status(ctx context.Context) (status protocol.Status) {
	s.call(ctx, func() { status = s.core.Status() })
	return status
}

func (s *sharedCore) Remember(ctx context.Context, controller string, finalizers []string) {
	s.call(ctx, func() { s.core.Remember(controller, finalizers) })
}

func (s *sharedCore) Forget(ctx context.Context, controller string) (answer protocol.Forgotten) {
	s.call(ctx, func() { answer = s.core.Forget(controller) })
	return answer
}
