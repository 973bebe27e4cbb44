package observe_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/election"
)

const leaseName = "under-test"

// short makes a Lease run out sooner than the default does.
var short = election.Durations{LeaseDuration: 8 * time.Second, RenewDeadline: 6 * time.Second, RetryPeriod: time.Second}

// candidate leads until it is told to stop, and passes on each term that it wins.
type candidate struct {
	*election.Election
	terms chan *election.Term
	stop  func()
}

func (c *candidate) Run(ctx context.Context) error {
	return c.Election.Run(ctx, func(ctx context.Context, term *election.Term) error {
		c.terms <- term
		<-ctx.Done()
		return nil
	})
}

func newElection(t *testing.T, access testbed.Access, namespace string) *election.Election {
	t.Helper()
	e, err := election.New(election.Options{Config: access.Config, Namespace: namespace, Name: leaseName, Durations: short, Logger: slog.New(slog.DiscardHandler)})
	testbed.Must(t, err)
	return e
}

func stand(t *testing.T, access testbed.Access, namespace string) *candidate {
	t.Helper()
	c := &candidate{Election: newElection(t, access, namespace), terms: make(chan *election.Term, 100)}
	c.stop = testbed.StartRole(t, c).Stop
	return c
}

func (c *candidate) awaitReady(t *testing.T) {
	t.Helper()
	testbed.Eventually(t, func() error { return c.Ready(t.Context()) })
}

func (c *candidate) awaitFault(t *testing.T, parts ...string) {
	t.Helper()
	testbed.Eventually(t, func() error {
		if err := c.Ready(t.Context()); err != nil {
			return contains(err.Error(), parts...)
		}
		return errors.New("still ready")
	})
}

func leaseIn(namespace string) *coordinationv1.Lease {
	return &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: leaseName}}
}

func TestAStandbyFollowsALeaderThatStops(t *testing.T) {
	t.Parallel()
	cluster := testbed.Shared(t)
	namespace := testbed.Unique("made-on-demand")
	first := stand(t, cluster.Access, namespace)
	term := receive(t, first.terms)
	if term.Previous != 0 {
		t.Errorf("the first term follows epoch %d", term.Previous)
	}
	second := stand(t, cluster.Access, namespace)
	second.awaitReady(t)

	cluster.Patch(t, leaseIn(namespace), `{"metadata":{"labels":{"edited":"by-someone"}}}`)
	testbed.Consistently(t, short.LeaseDuration+time.Second, func() error {
		if !term.Valid() || len(second.terms) > 0 {
			return errors.New("the term did not outlast the Lease's duration")
		}
		return nil
	})
	second.stop()
	first.stop()
	lease := leaseIn(namespace)
	testbed.Must(t, cluster.Client.Get(t.Context(), client.ObjectKeyFromObject(lease), lease))
	if lease.Spec.HolderIdentity != nil || term.Valid() {
		t.Errorf("after a stop, the holder is %v and the term's validity %v", lease.Spec.HolderIdentity, term.Valid())
	}
	if next := receive(t, stand(t, cluster.Access, namespace).terms); next.Previous != term.Epoch || next.Epoch <= term.Epoch {
		t.Errorf("epoch %d is followed by %d, which names %d", term.Epoch, next.Epoch, next.Previous)
	}
}

func TestACutOffLeaderIsInvalidBeforeItsSuccessorStarts(t *testing.T) {
	t.Parallel()
	cluster := testbed.Shared(t)
	namespace, proxy := cluster.Namespace(t), testbed.NewAPIProxy(t, cluster.Access)
	first := stand(t, proxy.Access, namespace)
	old := receive(t, first.terms)
	second := stand(t, cluster.Access, namespace)
	second.awaitReady(t)

	proxy.Freeze()
	taken := receive(t, second.terms)
	if old.Valid() || taken.Epoch <= old.Epoch {
		t.Errorf("epoch %d began with epoch %d valid: %v", taken.Epoch, old.Epoch, old.Valid())
	}
	first.awaitFault(t, leaseName)

	proxy.Restore(t)
	first.awaitReady(t)
	second.stop()
	if again := receive(t, first.terms); again.Epoch <= taken.Epoch || old.Valid() {
		t.Errorf("leads again with epoch %d after %d; the old term's validity is %v", again.Epoch, taken.Epoch, old.Valid())
	}
}

func TestDeletingTheLeaseEndsTheTermAndEpochsStillGrow(t *testing.T) {
	t.Parallel()
	cluster := testbed.Shared(t)
	namespace := cluster.Namespace(t)
	only := stand(t, cluster.Access, namespace)
	old := receive(t, only.terms)
	testbed.Must(t, cluster.Client.Delete(t.Context(), leaseIn(namespace)))
	if next := receive(t, only.terms); old.Valid() || next.Epoch <= old.Epoch || next.Previous != old.Epoch {
		t.Errorf("epoch %d (valid: %v) is followed by %d, which names %d", old.Epoch, old.Valid(), next.Epoch, next.Previous)
	}
}

func TestACandidateSaysWhatItLacks(t *testing.T) {
	t.Parallel()
	cluster := testbed.Shared(t)
	user := cluster.User(t)
	c := stand(t, user.Access, testbed.Unique("missing"))
	c.awaitFault(t, "allow get, watch, create and update on leases")
	user.Grant(t, testbed.Rule("coordination.k8s.io", "leases", "get", "watch", "create", "update"))
	c.awaitFault(t, "crdbus install")
	user.Grant(t, testbed.Rule("", "namespaces", "create"))
	receive(t, c.terms)
}

func TestAFailingLeaderEndsTheElection(t *testing.T) {
	t.Parallel()
	cluster := testbed.Shared(t)
	failure := errors.New("bad settings")
	err := newElection(t, cluster.Access, cluster.Namespace(t)).Run(t.Context(), func(context.Context, *election.Term) error { return failure })
	if !errors.Is(err, failure) {
		t.Errorf("Run returned %v", err)
	}
}

func TestAnOnlookerIsNotMisledByTheLeadersClock(t *testing.T) {
	t.Parallel()
	cluster := testbed.Shared(t)
	lease := leaseIn(cluster.Namespace(t))
	slowClock := func() *metav1.MicroTime { return new(metav1.NewMicroTime(time.Now().Add(-time.Hour))) }
	lease.Spec = coordinationv1.LeaseSpec{HolderIdentity: new("other"), RenewTime: slowClock()}
	testbed.Must(t, cluster.Client.Create(t.Context(), lease))
	leases, err := coordinationclient.NewForConfig(cluster.Config)
	testbed.Must(t, err)
	name := types.NamespacedName{Namespace: lease.Namespace, Name: leaseName}
	if leadership, err := election.Inspect(t.Context(), leases, name); err != nil || leadership.Alive {
		t.Errorf("a Lease that nobody renews gives %+v, %v", leadership, err)
	}

	verdict := make(chan election.Leadership, 1)
	testbed.Eventually(t, func() error {
		go func() {
			leadership, _ := election.Inspect(t.Context(), leases, name)
			verdict <- leadership
		}()
		for len(verdict) == 0 {
			lease.Spec.RenewTime = slowClock()
			testbed.Must(t, cluster.Client.Update(t.Context(), lease))
		}
		if leadership := <-verdict; !leadership.Alive {
			return fmt.Errorf("a Lease that is being renewed gives %+v", leadership)
		}
		return nil
	})
}
