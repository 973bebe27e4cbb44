package bus

import "sync"

// tasks is a WaitGroup that can be closed to new work. A subscription's handler may still be called
// just after the subscription ends, which would race with the Wait of a plain WaitGroup. The zero
// value is open.
type tasks struct {
	mu      sync.RWMutex
	closed  bool
	running sync.WaitGroup
}

// run calls f on the caller's goroutine, unless the group is closed.
func (t *tasks) run(f func()) {
	if t.admit() {
		defer t.running.Done()
		f()
	}
}

// start calls f on a new goroutine, unless the group is closed.
func (t *tasks) start(f func()) {
	if t.admit() {
		go func() {
			defer t.running.Done()
			f()
		}()
	}
}

func (t *tasks) admit() bool {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if !t.closed {
		t.running.Add(1)
	}
	return !t.closed
}

func (t *tasks) closeAndWait() {
	t.mu.Lock()
	t.closed = true
	t.mu.Unlock()
	t.running.Wait()
}
