package bus

import (
	"sync/atomic"

	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/internal/protocol"
)

// WithShortcut lets the connections that share the returned option get objects straight from a watcher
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
type shortcut struct{ watcher atomic.Pointer[watcherServer] }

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
	watcher := &watcherServer{conn: c, epoch: epoch, leading: leading, objects: objects}
	c.shortcut.watcher.Store(watcher)
	return watcher.requests.closeAndWait
}

// tryGet answers a Get that needs no wait, under the same conditions as the watcher's subscription
// would. The bodies are the store's own. Every other read must go over the bus.
func (s *shortcut) tryGet(read protocol.Read, to addressee) (answer protocol.Answer, bodies []string, ok bool) {
	if s == nil {
		return answer, nil, false
	}
	if watcher := s.watcher.Load(); watcher != nil && read.IsGet() && watcher.takes(to) {
		watcher.requests.run(func() {
			request := read // The watcher may change its request.
			answer, bodies = watcher.objects.TryGet(&request)
			ok = !answer.Refused && watcher.leading()
		})
	}
	return answer, bodies, ok
}
