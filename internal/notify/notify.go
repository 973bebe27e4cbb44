// Package notify tells goroutines that something changed. A waiter never misses a change that
// comes after it began to wait, and whoever makes the change never blocks.
package notify

import (
	"context"
	"sync"
	"time"
)

// Broadcast wakes everyone who waits for a change. Its zero value is ready.
type Broadcast struct {
	mu   sync.Mutex
	next chan struct{} // nil while nobody waits
}

// Next gives a channel that the next Notify closes. Take it before looking at the state, or a
// change between the two is missed.
func (b *Broadcast) Next() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next == nil {
		b.next = make(chan struct{})
	}
	return b.next
}

// Notify wakes the waiters.
func (b *Broadcast) Notify() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next != nil {
		close(b.next)
		b.next = nil
	}
}

// Await calls done now and after each change, and reports whether it came true before ctx ended.
func (b *Broadcast) Await(ctx context.Context, done func() bool) bool {
	for !done() {
		changed := b.Next()
		if done() {
			break
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return false
		}
	}
	return true
}

// AwaitFor is Await with a time limit.
func (b *Broadcast) AwaitFor(ctx context.Context, limit time.Duration, done func() bool) bool {
	if done() {
		return true // the usual case needs no timer
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return b.Await(ctx, done)
}

// Signal asks one goroutine to do something. Requests that it has not yet received count as one.
type Signal chan struct{}

// NewSignal makes a Signal with no request waiting.
func NewSignal() Signal { return make(Signal, 1) }

// Send makes a request.
func (s Signal) Send() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Await takes a request, and reports whether one came before ctx ended.
func (s Signal) Await(ctx context.Context) bool {
	select {
	case <-s:
		return true
	case <-ctx.Done():
		return false
	}
}
