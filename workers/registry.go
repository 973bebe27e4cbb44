package workers

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v4"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/protocol"
)

const dispatcherTimeout = time.Second

func (w *Worker) add(c *controller) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.controllers[c.spec.Name] != nil {
		return fmt.Errorf("controller %q: this worker has one of that name; Remove it first", c.spec.Name)
	}
	ref := c.spec.Sources[0].Ref
	for _, other := range w.controllers {
		if reason := c.spec.Overlap(&other.spec, ref.String()); reason != "" && other.spec.Sources[0].Ref == ref {
			return fmt.Errorf("%s; change one claim", reason)
		}
	}
	w.controllers[c.spec.Name] = c
	w.redeclare()
	return nil
}

// redeclare needs mu.
func (w *Worker) redeclare() {
	var refs []protocol.Ref
	for _, c := range w.controllers {
		for _, s := range c.spec.Sources {
			refs = append(refs, s.Ref)
		}
	}
	w.client.Declare(refs)
	w.revision++
	signal(w.beatNow)
}

func (w *Worker) controller(name string) *controller {
	w.mu.RLock()
	defer w.mu.RUnlock()
	return w.controllers[name]
}

func (w *Worker) allControllers() (controllers []*controller, revision uint64) {
	w.mu.RLock()
	defer w.mu.RUnlock()
	return slices.SortedFunc(maps.Values(w.controllers), func(a, b *controller) int {
		return strings.Compare(a.spec.Name, b.spec.Name)
	}), w.revision
}

// Remove stops a controller in this process, and waits for its reconciles; if ctx ends first, they
// are cancelled. Other replicas go on, and the dispatcher remembers it until Forget.
func (w *Worker) Remove(ctx context.Context, name string) error {
	c := w.controller(w.qualify(name))
	if c == nil {
		return fmt.Errorf("controller %q: this worker has none of that name", name)
	}
	c.removing.Store(true)
	signal(w.beatNow)
	finished := w.idle.await(ctx.Done(), func() bool { return c.tasks.Load() == 0 })
	if !finished {
		w.leases.revokeWhere(errors.New("the controller was removed"), func(t *task) bool { return t.controller == c })
	}
	w.mu.Lock()
	if w.controllers[c.spec.Name] == c {
		delete(w.controllers, c.spec.Name)
		w.redeclare()
	}
	w.mu.Unlock()
	if !finished {
		return fmt.Errorf("controller %q: its reconciles were cancelled: %w", name, ctx.Err())
	}
	// The last reports may name finalizers, which a Forget that follows should list.
	awaitFor(ctx, &w.leases.changed, dispatcherTimeout, func() bool { return !w.leases.covers(c) })
	return nil
}

func (w *Worker) isAcknowledged(revision uint64) bool {
	w.mu.RLock()
	defer w.mu.RUnlock()
	return w.acknowledged >= revision
}

// Forget retires a controller that no worker runs, dropping its held keys. It returns the
// finalizers that the controller was seen to add, which objects may still carry.
func (w *Worker) Forget(ctx context.Context, name string) (finalizers []string, err error) {
	if _, revision := w.allControllers(); w.started.Load() {
		// The dispatcher must have heard of a Remove.
		w.acked.await(ctx.Done(), func() bool { return w.isAcknowledged(revision) })
	}
	answer, err := askDispatcher[protocol.Forgotten](ctx, w, bus.SubjectForget, protocol.Forget{Controller: w.qualify(name)})
	if err == nil && answer.Running {
		err = errors.New(answer.Error)
	}
	if err != nil {
		return nil, fmt.Errorf("forget controller %q: %w", name, err)
	}
	return answer.Finalizers, nil
}

// Wake queues a key of a controller, on whichever replica has room. It returns once the dispatcher
// has the key, and waits for one until ctx ends.
func (w *Worker) Wake(ctx context.Context, controller string, key client.ObjectKey) error {
	if key.Name == "" || len(key.Namespace)+len(key.Name) > protocol.MaxKeyBytes {
		return fmt.Errorf("wake controller %q: a key needs a name, and has at most %d bytes", controller, protocol.MaxKeyBytes)
	}
	wakes := protocol.Wakes{Controller: w.qualify(controller), Wakes: []protocol.Wake{{Key: protocol.Key(key), Trace: traceOf(ctx)}}, Keep: true}
	for {
		acked := w.acked.next()
		verdict, err := askDispatcher[protocol.Verdict](ctx, w, bus.SubjectWake, wakes)
		if err == nil && verdict.Error == "" {
			return nil
		}
		if err == nil && w.controller(wakes.Controller) != nil {
			select { // a heartbeat is about to declare it
			case <-acked:
				continue
			case <-ctx.Done():
				err = ctx.Err()
			}
		} else if err == nil {
			err = errors.New(verdict.Error)
		}
		return fmt.Errorf("wake controller %q: %w", controller, err)
	}
}

// askDispatcher repeats a request until it is answered or ctx ends.
func askDispatcher[Reply, Req any](ctx context.Context, w *Worker, subject string, request Req) (Reply, error) {
	return backoff.RetryWithData(func() (Reply, error) {
		return bus.Request[Reply](ctx, w.conn, subject, request, dispatcherTimeout)
	}, retrySchedule(ctx, 250*time.Millisecond, 0))
}

// retrySchedule gives up after patience, or never if that is zero.
func retrySchedule(ctx context.Context, longest, patience time.Duration) backoff.BackOff {
	return backoff.WithContext(backoff.NewExponentialBackOff(backoff.WithInitialInterval(10*time.Millisecond),
		backoff.WithMaxInterval(longest), backoff.WithMaxElapsedTime(patience)), ctx)
}
