package bus

import (
	"context"
	"strings"
	"sync"

	"github.com/crdbus/crdbus/internal/protocol"
)

// line is the requests that are on their way to one role. Its zero value is ready.
type line struct {
	mu   sync.Mutex
	open context.Context // it is the unit of cancellation
	cut  context.CancelFunc
}

// onCut calls f at the next interruption, unless stop is called first.
func (l *line) onCut(f func()) (stop func() bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.open == nil {
		l.open, l.cut = context.WithCancel(context.Background())
	}
	return context.AfterFunc(l.open, f)
}

func (l *line) interrupt() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.open != nil {
		l.cut()
		l.open = nil
	}
}

func (c *Conn) lineTo(subject string) *line {
	if strings.HasPrefix(subject, watcherPrefix) {
		return &c.toWatcher
	}
	return &c.toDispatcher
}

// HearHello interrupts the requests to the dispatcher, which is new or has reconnected.
func (c *Conn) HearHello() { c.toDispatcher.interrupt() }

// HearPulse interrupts the requests to the watcher if it is new or has reconnected. Until a
// pulse has been heard, any watcher counts as new.
func (c *Conn) HearPulse(pulse protocol.Pulse) {
	c.mu.Lock()
	defer c.mu.Unlock()
	epoch := pulse.Catalog.Epoch
	if epoch > c.watcherEpoch || (epoch == c.watcherEpoch && pulse.Reconnects > c.watcherReconnects) {
		c.toWatcher.interrupt()
		c.watcherEpoch, c.watcherReconnects = epoch, pulse.Reconnects
	}
}
