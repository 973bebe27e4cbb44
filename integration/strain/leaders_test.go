package strain_test

import (
	"errors"
	"fmt"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
)

// electedRoles are the roles that have a leader.
var electedRoles = []string{"watcher", "dispatcher"}

// endlessLease are flags under which only evidence from the bus can replace a leader during a test.
var endlessLease = []string{"--leader-elect-lease-duration=1h", "--leader-elect-renew-deadline=30m", "--leader-elect-retry-period=10m"}

// leaseOf waits for a role's Lease, and gives its annotations.
func (f *fixture) leaseOf(role string) map[string]string {
	f.t.Helper()
	var lease coordinationv1.Lease
	testbed.Eventually(f.t, func() error {
		return f.cluster.Client.Get(f.t.Context(), client.ObjectKey{Namespace: f.Namespace, Name: "crdbus-" + role}, &lease)
	})
	return lease.Annotations
}

func (f *fixture) epochOf(role string) string {
	f.t.Helper()
	return f.leaseOf(role)["crdbus.dev/epoch"]
}

// awaitProbedLeader waits for a leader whose Lease says that it answers on the bus, and gives its epoch.
func (f *fixture) awaitProbedLeader(role string) string {
	f.t.Helper()
	testbed.Eventually(f.t, func() error {
		if term := f.leaseOf(role)["crdbus.dev/term"]; !strings.Contains(term, `"answersProbes":true`) {
			return fmt.Errorf("the %s's term is %s", role, term)
		}
		return nil
	})
	return f.epochOf(role)
}

// awaitSuccessor waits until a role's epoch is no longer the given one.
func (f *fixture) awaitSuccessor(role, epoch string) {
	f.t.Helper()
	testbed.Eventually(f.t, func() error {
		if f.epochOf(role) == epoch {
			return fmt.Errorf("the %s of epoch %s still leads", role, epoch)
		}
		return nil
	})
}

// sameLeaders returns a check that both roles are still in their present terms.
func (f *fixture) sameLeaders() func() error {
	f.t.Helper()
	epochs := func() string { return f.epochOf("watcher") + " and " + f.epochOf("dispatcher") }
	before := epochs()
	return func() error {
		if now := epochs(); now != before {
			return fmt.Errorf("the epochs were %s, and are %s", before, now)
		}
		return nil
	}
}

// replicas are roles that run in this process.
type replicas []*testbed.Role

// startLeadersAndStandbys starts two watchers and two dispatchers, and waits until all are ready.
func (f *fixture) startLeadersAndStandbys() replicas {
	f.t.Helper()
	all := replicas{f.StartWatcher(f.t), f.StartDispatcher(f.t), f.StartWatcher(f.t), f.StartDispatcher(f.t)}
	testbed.Eventually(f.t, func() error { return f.allReady(all) })
	return all
}

func (f *fixture) allReady(all replicas) (err error) {
	for _, replica := range all {
		err = errors.Join(err, replica.Ready(f.t.Context()))
	}
	return err
}

// staysInOffice fails the test if a leader changes, or a replica is not ready, during a period.
func (f *fixture) staysInOffice(period time.Duration, sameLeaders func() error, all replicas) {
	f.t.Helper()
	testbed.Consistently(f.t, period, func() error { return errors.Join(sameLeaders(), f.allReady(all)) })
}
