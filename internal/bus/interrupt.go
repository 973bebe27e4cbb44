package bus

import (
	"context"
	"strings"
	"sync"

	"github.com/crdbus/crdbus/internal/protocol"
)

// interrupter ends the requests that are on their way to one role when their answers may have been
// lost, so that they need not wait for their time-outs. Its zero value is ready.
type interrupter struct {
	mu sync.Mutex
	// current ends at the next interruption. It is nil if no request has been made since the last.
	current context.Context
	cancel  context.CancelFunc
}

// onInterrupt calls f at the next interruption, unless stop is called first.
func (i *interrupter) onInterrupt(f func()) (stop func() bool) {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.current == nil {
		i.current, i.cancel = context.WithCancel(context.Background())
	}
	return context.AfterFunc(i.current, f)
}

func (i *interrupter) interrupt() {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.current != nil {
		i.cancel()
		i.current = nil
	}
}

func (c *Conn) interrupterOf(subject string) *interrupter {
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
	epoch, known := pulse.Catalog.Epoch, c.watcherEpoch.Load()
	if epoch > known || (epoch == known && pulse.Reconnects > c.watcherReconnects) {
		c.watcherEpoch.Store(epoch) // A request that is interrupted and repeated must go to the new watcher.
		c.watcherReconnects = pulse.Reconnects
		c.toWatcher.interrupt()
	}
}
