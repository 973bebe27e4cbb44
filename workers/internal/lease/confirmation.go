package lease

import (
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
)

var errOldDispatcher = errors.New("the dispatcher is too old for this worker: upgrade crdbus's watcher and dispatcher first")

// confirmation is what the dispatcher last said of the worker's controllers.
type confirmation struct {
	// answered is notified after each reply to a heartbeat.
	answered notify.Broadcast

	mu sync.Mutex
	// declaration is the one that the dispatcher has, or zero if it may have none.
	declaration uint64
	// rejected has, by controller, the reason why it gets no work.
	rejected map[string]string
	// fault, unless nil, is why no controller gets any.
	fault error
}

// record takes a reply, and gives the rejections that the previous one did not have.
func (c *confirmation) record(reply protocol.HeartbeatReply) (news map[string]string) {
	news = maps.Clone(reply.Rejected)
	c.mu.Lock()
	maps.DeleteFunc(news, func(controller, reason string) bool { return c.rejected[controller] == reason })
	c.declaration, c.rejected, c.fault = reply.Declaration, reply.Rejected, nil
	if reply.Protocol < protocol.Revision {
		c.fault = errOldDispatcher
	}
	c.mu.Unlock()
	c.answered.Notify()
	return news
}

// fail notes why the controllers cannot be declared, until the next reply.
func (c *confirmation) fail(fault error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.fault = fault
}

func (c *confirmation) dispatcherTooOld() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return errors.Is(c.fault, errOldDispatcher)
}

// forget makes the next heartbeat declare every controller again.
func (c *confirmation) forget() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.declaration = 0
}

func (c *confirmation) has(declaration uint64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.declaration >= declaration
}

func (c *confirmation) rejections() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	all := []error{c.fault}
	for _, reason := range slices.Sorted(maps.Values(c.rejected)) {
		all = append(all, errors.New(reason))
	}
	return errors.Join(all...)
}
