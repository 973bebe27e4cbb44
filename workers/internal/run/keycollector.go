package run

import (
	"sync"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/routing"
)

// rateLimitedDelay is the delay of a key that a handler adds with AddRateLimited. It is the first
// step of controller-runtime's default rate limiter.
const rateLimitedDelay = 5 * time.Millisecond

// keyCollector gathers a routing task's wake-ups, each once. It is the queue that a handler is
// given, so it is safe for the handler's own goroutines. Its zero value is empty.
type keyCollector struct {
	mu sync.Mutex
	// cause has the fields that the current event's wake-ups share.
	cause protocol.Wake
	wakes []protocol.Wake
	// collected has the elements of wakes.
	collected map[protocol.Wake]struct{}
	// tooLong counts the keys that could not be queued.
	tooLong int
}

func (k *keyCollector) setCause(cause protocol.Wake) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.cause = cause
}

func (k *keyCollector) collect(wakes []protocol.Wake) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, wake := range wakes {
		k.collectLocked(wake)
	}
}

func (k *keyCollector) collectLocked(wake protocol.Wake) {
	if !routing.ValidKey(wake.Key) {
		k.tooLong++
		return
	}
	if _, seen := k.collected[wake]; seen {
		return
	}
	if k.collected == nil {
		k.collected = map[protocol.Wake]struct{}{}
	}
	k.collected[wake] = struct{}{}
	k.wakes = append(k.wakes, wake)
}

// take gives what has been collected. A handler that kept the queue cannot change it afterwards.
func (k *keyCollector) take() (wakes []protocol.Wake, tooLong int) {
	k.mu.Lock()
	defer k.mu.Unlock()
	wakes = k.wakes
	k.wakes, k.collected = nil, nil
	return wakes, k.tooLong
}

func (k *keyCollector) AddAfter(request reconcile.Request, after time.Duration) {
	k.mu.Lock()
	defer k.mu.Unlock()
	wake := k.cause
	wake.Key, wake.After = protocol.Key(request.NamespacedName), after
	k.collectLocked(wake)
}

func (k *keyCollector) Add(request reconcile.Request) { k.AddAfter(request, 0) }
func (k *keyCollector) AddRateLimited(request reconcile.Request) {
	k.AddAfter(request, rateLimitedDelay)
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
