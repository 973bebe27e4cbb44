package workers

import (
	"context"
	"fmt"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/run"
)

// Remove stops a controller in this process, and waits for its reconciles; if ctx ends first, they
// are cancelled. Other replicas go on, and the dispatcher remembers it until Forget.
func (w *Worker) Remove(ctx context.Context, name string) error {
	if err := w.runner.Remove(ctx, w.qualify(name)); err != nil {
		return fmt.Errorf("controller %q: %w", name, err)
	}
	return nil
}

// Forget retires a controller that no worker runs, dropping its held keys. It returns the
// finalizers that the controller was seen to add, which objects may still carry.
func (w *Worker) Forget(ctx context.Context, name string) (finalizers []string, err error) {
	if w.started.Load() {
		// Until the dispatcher has heard of a Remove, it believes that this worker runs the controller.
		w.leases.AwaitDeclared(ctx, w.runner.State().Declaration)
	}
	finalizers, err = w.runner.Forget(ctx, w.qualify(name))
	if err != nil {
		return nil, fmt.Errorf("forget controller %q: %w", name, err)
	}
	return finalizers, nil
}

// Wake queues a key of a controller, on whichever replica has room. The key need not name an
// object, and may be empty. Wake returns once the dispatcher has the key, and waits for a
// dispatcher until ctx ends. The reconcile sees what was written before Wake was called.
func (w *Worker) Wake(ctx context.Context, controller string, key client.ObjectKey) error {
	if err := w.runner.Wake(ctx, w.qualify(controller), protocol.Key(key)); err != nil {
		return fmt.Errorf("wake controller %q: %w", controller, err)
	}
	return nil
}

// RetryAfter makes a failed reconcile retry after d, instead of after its back-off. A nil error stays nil.
func RetryAfter(err error, d time.Duration) error {
	if err == nil {
		return nil
	}
	return run.RetryAfter(err, d)
}
