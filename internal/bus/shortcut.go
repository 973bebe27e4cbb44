package bus

import (
	"context"
	"sync/atomic"

	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/internal/protocol"
)

// WithShortcut lets the connections that share the returned option read straight at a watcher
// that serves on one of them. It must follow the option that connects them to a server in this process.
func WithShortcut() nats.Option {
	shared := &shortcut{}
	return func(o *nats.Options) error {
		o.InProcessServer = serverWithShortcut{o.InProcessServer, shared}
		return nil
	}
}

// serverWithShortcut carries a shortcut through the roles' NATS options to their connections.
type serverWithShortcut struct {
	nats.InProcessConnProvider
	shortcut *shortcut
}

// shortcut leads to the watcher that serves in this process, if there is one.
type shortcut struct{ watcher atomic.Pointer[nearWatcher] }

// nearWatcher is one term of that watcher.
type nearWatcher struct {
	watcherServer
	// term ends when the watcher stops serving, which interrupts the requests that wait.
	term context.Context
}

// shortcutOf gives nil for a connection that was made without WithShortcut.
func shortcutOf(conn *nats.Conn) *shortcut {
	if server, ok := conn.Opts.InProcessServer.(serverWithShortcut); ok {
		return server.shortcut
	}
	return nil
}

// ServeShortcut complements ServeWatcher, and takes the same arguments. It does nothing on a connection
// that was made without WithShortcut.
func (c *Conn) ServeShortcut(epoch uint64, leading func() bool, objects protocol.ObjectServer) (stop func()) {
	if c.shortcut == nil {
		return func() {}
	}
	term, end := context.WithCancel(context.Background())
	watcher := &nearWatcher{watcherServer{conn: c, epoch: epoch, leading: leading, objects: objects}, term}
	c.shortcut.watcher.Store(watcher)
	return func() {
		end()
		watcher.requests.closeAndWait()
	}
}

// serve calls request on the caller's goroutine, under the same conditions as the watcher's subscriptions
// would. If it reports false, the result does not count, and the request must go over the bus.
func (s *shortcut) serve(ctx context.Context, to addressee, request func(*nearWatcher) bool) (ok bool) {
	if s == nil {
		return false
	}
	if watcher := s.watcher.Load(); watcher != nil && watcher.takes(to) {
		watcher.requests.run(func() { ok = request(watcher) && watcher.leading() && watcher.term.Err() == nil })
	}
	return ok && ctx.Err() == nil
}

// read gives the store's own bodies.
func (s *shortcut) read(ctx context.Context, read protocol.Read, to addressee) (answer protocol.Answer, bodies []string, ok bool) {
	ok = s.serve(ctx, to, func(watcher *nearWatcher) bool {
		request := read // The watcher may change its request.
		// Most reads are Gets that need no wait, and so no context.
		if read.IsGet() {
			if answer, bodies = watcher.objects.TryGet(&request); !answer.Refused {
				return true
			}
		}
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		unlink := context.AfterFunc(watcher.term, cancel)
		defer unlink()
		var malformed error
		answer, bodies, malformed = watcher.objects.Read(ctx, &request)
		return malformed == nil
	})
	return answer, bodies, ok
}
