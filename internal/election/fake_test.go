package election

import (
	"context"
	"strconv"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"

	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/retry"
)

var leaseResource = coordinationv1.Resource("leases")

// server holds one Lease by the API server's rules, for tests on a fake clock.
type server struct {
	changed notify.Broadcast

	mu      sync.Mutex
	lease   *coordinationv1.Lease
	version int
	// deleted is the last Lease that was, with the version of its deletion.
	deleted *coordinationv1.Lease
}

// get returns nil if there is no Lease.
func (s *server) get() *coordinationv1.Lease {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lease.DeepCopy()
}

// put creates a Lease that has no resourceVersion, and updates one that has.
func (s *server) put(lease *coordinationv1.Lease) (*coordinationv1.Lease, error) {
	defer s.changed.Notify()
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.lease == nil && lease.ResourceVersion != "":
		return nil, apierrors.NewNotFound(leaseResource, lease.Name)
	case s.lease != nil && lease.ResourceVersion == "":
		return nil, apierrors.NewAlreadyExists(leaseResource, lease.Name)
	case s.lease != nil && lease.ResourceVersion != s.lease.ResourceVersion:
		return nil, apierrors.NewConflict(leaseResource, lease.Name, nil)
	}
	s.version++
	s.lease = lease.DeepCopy()
	s.lease.ResourceVersion = strconv.Itoa(s.version)
	return s.lease.DeepCopy(), nil
}

func (s *server) delete() {
	defer s.changed.Notify()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.version++
	s.deleted, s.lease = s.lease, nil
	s.deleted.ResourceVersion = strconv.Itoa(s.version)
}

// lastEvent has no object if there has never been a Lease.
func (s *server) lastEvent() watch.Event {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.lease != nil:
		return watch.Event{Type: watch.Modified, Object: s.lease.DeepCopy()}
	case s.deleted != nil:
		return watch.Event{Type: watch.Deleted, Object: s.deleted.DeepCopy()}
	}
	return watch.Event{}
}

// faults describes the network between one candidate and the server.
type faults struct {
	requestDelay, replyDelay time.Duration
	// requestErr fails a request before it arrives, and replyErr after it has taken effect.
	requestErr, replyErr error
	watchHangs           bool
	// watchLag holds back the events of a watch, as an API server whose cache lags does.
	watchLag time.Duration
}

// client is one candidate's way to the server. It has only the methods that the election calls.
type client struct {
	coordinationclient.LeaseInterface
	server *server

	mu     sync.Mutex
	faults faults
}

func (c *client) setFaults(f faults) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.faults = f
}

func (c *client) getFaults() faults {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.faults
}

func (c *client) send(ctx context.Context, request func() (*coordinationv1.Lease, error)) (*coordinationv1.Lease, error) {
	f := c.getFaults()
	if !retry.Sleep(ctx, f.requestDelay) {
		return nil, ctx.Err()
	}
	if f.requestErr != nil {
		return nil, f.requestErr
	}
	lease, err := request()
	if !retry.Sleep(ctx, f.replyDelay) {
		return nil, ctx.Err()
	}
	if f.replyErr != nil {
		return nil, f.replyErr
	}
	return lease, err
}

func (c *client) Leases(string) coordinationclient.LeaseInterface { return c }

func (c *client) Get(ctx context.Context, name string, _ metav1.GetOptions) (*coordinationv1.Lease, error) {
	return c.send(ctx, func() (*coordinationv1.Lease, error) {
		if lease := c.server.get(); lease != nil {
			return lease, nil
		}
		return nil, apierrors.NewNotFound(leaseResource, name)
	})
}

func (c *client) Create(ctx context.Context, lease *coordinationv1.Lease, _ metav1.CreateOptions) (*coordinationv1.Lease, error) {
	return c.send(ctx, func() (*coordinationv1.Lease, error) { return c.server.put(lease) })
}

func (c *client) Update(ctx context.Context, lease *coordinationv1.Lease, _ metav1.UpdateOptions) (*coordinationv1.Lease, error) {
	return c.send(ctx, func() (*coordinationv1.Lease, error) { return c.server.put(lease) })
}

func (c *client) Watch(ctx context.Context, _ metav1.ListOptions) (watch.Interface, error) {
	if c.getFaults().watchHangs {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	events := make(chan watch.Event)
	go func() {
		defer close(events)
		for ctx.Err() == nil {
			changed := c.server.changed.Next()
			event := c.server.lastEvent()
			retry.Sleep(ctx, c.getFaults().watchLag)
			if event.Object != nil {
				select {
				case events <- event:
				case <-ctx.Done():
				}
			}
			select {
			case <-changed:
			case <-ctx.Done():
			}
		}
	}()
	return watch.NewProxyWatcher(events), nil
}
