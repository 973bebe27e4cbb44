package workers

import (
	"sync"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/internal/protocol"
)

// keyCollector is the queue that a handler is given. It only takes keys, until the handler returns.
type keyCollector struct {
	// cause has the fields that the current event's wake-ups share.
	cause protocol.Wake

	mu    sync.Mutex
	wakes []protocol.Wake
	// seen has the index of each wake-up, whatever its version.
	seen map[protocol.Wake]int
}

func (k *keyCollector) collect(wake protocol.Wake) {
	if wake.Name == "" || len(wake.Namespace)+len(wake.Name) > protocol.MaxKeyBytes {
		return // no object can have such a key
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	id := wake
	id.Version = 0
	if i, seen := k.seen[id]; seen {
		k.wakes[i].Version = max(k.wakes[i].Version, wake.Version)
		return
	}
	if k.seen == nil {
		k.seen = map[protocol.Wake]int{}
	}
	k.seen[id], k.wakes = len(k.wakes), append(k.wakes, wake)
}

func (k *keyCollector) AddAfter(request reconcile.Request, after time.Duration) {
	wake := k.cause
	wake.Key, wake.After = protocol.Key(request.NamespacedName), after
	k.collect(wake)
}

func (k *keyCollector) Add(request reconcile.Request) { k.AddAfter(request, 0) }
func (k *keyCollector) AddRateLimited(request reconcile.Request) {
	k.AddAfter(request, defaultMinBackoff)
}

// The rest of the interface is for the side that takes keys out, which is the dispatcher.

func (k *keyCollector) Get() (_ reconcile.Request, shutdown bool) { return reconcile.Request{}, true }
func (k *keyCollector) Len() int                                  { return 0 }
func (k *keyCollector) Done(reconcile.Request)                    {}
func (k *keyCollector) Forget(reconcile.Request)                  {}
func (k *keyCollector) NumRequeues(reconcile.Request) int         { return 0 }
func (k *keyCollector) ShutDown()                                 {}
func (k *keyCollector) ShutDownWithDrain()                        {}
func (k *keyCollector) ShuttingDown() bool                        { return false }
