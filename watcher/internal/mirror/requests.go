package mirror

import (
	"context"
	"sync"
)

// requests holds what other goroutines have asked of the one that lists and watches. Each request
// interrupts the open watch, so that the next attempt acts on it. The zero value is ready.
type requests struct {
	mu             sync.Mutex
	list           bool
	interruptWatch context.CancelFunc
}

// askForList asks for a list that starts after this call.
func (r *requests) askForList() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.list = true
	if r.interruptWatch != nil {
		r.interruptWatch()
	}
}

// takeList reports whether a list has been asked for since the last call.
func (r *requests) takeList() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	asked := r.list
	r.list = false
	return asked
}

// beginWatch makes interrupt the way to end the open watch. If a list is waiting, it interrupts the
// watch at once.
func (r *requests) beginWatch(interrupt context.CancelFunc) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.interruptWatch = interrupt
	if r.list {
		interrupt()
	}
}
