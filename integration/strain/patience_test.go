package strain_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/election"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	// These are the longest pause and the longest outage of NATS that cancel nothing.
	longestPause  = 8 * time.Second
	longestOutage = 10 * time.Second
	// longReconciles is how many reconciles holdLong starts.
	longReconciles = 6
)

// holdLong starts reconciles that run until the fixture's release. Use an operator that is Routed, so
// that their status writes wake nothing.
func (f *fixture) holdLong() {
	f.t.Helper()
	for i := range longReconciles {
		f.awaitStarted(f.edit(numbered(i), doHold))
	}
}

// finishLong ends the reconciles of holdLong, and fails the test unless each wrote and succeeded with
// no second copy beside it.
func (f *fixture) finishLong() {
	f.t.Helper()
	for i := range longReconciles {
		if starts := f.startsOf(numbered(i)); len(starts) != 1 {
			f.t.Fatalf("%s has started %d times: %+v", numbered(i), len(starts), starts)
		}
	}
	f.release()
	for i := range longReconciles {
		ended := f.awaitEntries(1, "ended", func(e entry) bool { return e.Ended && e.Name == numbered(i) })[0]
		if ended.Error != "" || ended.Cancelled {
			f.t.Fatalf("a long reconcile ended as %+v", ended)
		}
	}
}

func (f *fixture) awaitWorkers(count int) {
	f.t.Helper()
	f.awaitStatus(func(c protocol.ControllerStatus) bool { return c.Workers == count })
}

func (f *fixture) awaitProblemNamed(reason string) protocol.ControllerStatus {
	f.t.Helper()
	return f.awaitStatus(func(c protocol.ControllerStatus) bool {
		return slices.ContainsFunc(c.Problems, func(p protocol.Problem) bool { return p.Reason == reason })
	})
}

// awaitPrinted waits until a command prints each of the texts.
func (f *fixture) awaitPrinted(args []string, texts ...string) {
	f.t.Helper()
	testbed.Eventually(f.t, func() error {
		output := f.crdbus(args...)
		for _, text := range texts {
			if !strings.Contains(output, text) {
				return fmt.Errorf("crdbus %s does not say %q:\n%s", args[0], text, output)
			}
		}
		return nil
	})
}

func (f *fixture) withoutNATSFor(outage time.Duration) {
	f.t.Helper()
	f.NATS.Stop()
	time.Sleep(outage)
	f.NATS.Start(f.t)
}

func TestAPausedLeaderCancelsNothing(t *testing.T) {
	for name, test := range map[string]struct{ watcher, standby bool }{
		"dispatcher": {}, "dispatcher with a standby": {standby: true}, "watcher with a standby": {watcher: true, standby: true},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, 0)
			spawn, start, startOther := f.SpawnDispatcher, f.StartDispatcher, f.StartWatcher
			if test.watcher {
				spawn, start, startOther = f.SpawnWatcher, f.StartWatcher, f.StartDispatcher
			}
			leader := spawn(t)
			startOther(t)
			f.runOperator(operator{Routed: true})
			f.runOperator(operator{Routed: true})
			f.holdLong()
			if test.standby {
				start(t)
			}

			leader.Pause()
			time.Sleep(longestPause)
			leader.Resume()
			f.awaitDone(f.edit("after", doWrite))
			f.staysQuiet()
			f.finishLong()
		})
	}
}

func TestAPausedWorkerKeepsItsKeysAndGetsNoMore(t *testing.T) {
	f := newFixture(t, 0)
	f.Start(t)
	paused := f.spawnOperator(operator{Name: "paused", Routed: true, Concurrency: 100})
	f.holdLong()
	f.runOperator(operator{Name: "other", Routed: true, Concurrency: 100})
	f.awaitWorkers(2)

	paused.Pause()
	pauseEnds := time.After(longestPause)
	f.awaitProblemNamed("WorkerSilent")
	if done := f.awaitDone(f.edit("meanwhile", doWrite)); done.Worker != "other" {
		t.Errorf("a new key went to %s", done.Worker)
	}
	<-pauseEnds
	paused.Resume()
	f.staysQuiet()
	f.finishLong()
}

func TestAnOutageOfNATSCancelsNoReconcileThatHasRunForLong(t *testing.T) {
	f := newFixture(t, 0)
	route := testbed.NewTCPProxy(t, f.NATS.Address)
	f = f.on(f.Via(route))
	f.Start(t)
	f.runOperator(operator{Routed: true})
	f.runOperator(operator{Routed: true})
	f.holdLong()
	time.Sleep(protocol.Patience)

	// NATS restarts behind the cut, so that a slow start does not lengthen the outage.
	route.Cut()
	over := time.After(longestOutage)
	f.NATS.Restart(t)
	<-over
	route.Restore(t)
	f.awaitDone(f.edit("after", doWrite))
	f.finishLong()
}

func TestAnOutageOfNATSCancelsNoReconcileThatOnlyWaitsToWrite(t *testing.T) {
	// At this age a running reconcile is cancelled before the outage ends, and well after its lease has lapsed.
	const age, lapse = 8 * time.Second, 2 * time.Second
	f := newFixture(t, 0)
	f.Start(t)
	f.runOperator(operator{Routed: true})
	f.runOperator(operator{Routed: true})
	widget := f.edit("writer", doHold)
	f.awaitStarted(widget)
	time.Sleep(age)

	f.NATS.Stop()
	time.Sleep(lapse)
	f.release()
	time.Sleep(longestOutage - lapse)
	if entries := f.entries(func(entry) bool { return true }); len(entries) != 1 {
		t.Fatalf("the reconcile should be waiting to write, but the journal is %+v", entries)
	}
	f.NATS.Start(t)
	if ended := f.awaitEntries(1, "ended", func(e entry) bool { return e.Ended })[0]; ended.Cancelled || ended.Error != "" {
		t.Errorf("the reconcile ended as %+v", ended)
	}
}

func TestAWorkerThatIsCutOffCancelsBeforeItsKeyRunsElsewhere(t *testing.T) {
	f := newFixture(t, 0)
	f.Start(t)
	proxy := testbed.NewTCPProxy(t, f.NATS.Address)
	f.on(f.Via(proxy)).runOperator(operator{Name: "cut-off"})
	f.awaitStarted(f.edit("a", doHold))
	f.runOperator(operator{Name: "other"})
	f.awaitWorkers(2)
	time.Sleep(protocol.Patience) // The margin is a tenth of the reconcile's age, and must outlast a busy machine's delays.

	proxy.Cut()
	entries := f.awaitEntries(3, "started or ended", func(entry) bool { return true })
	if !entries[1].Cancelled || entries[2].Worker != "other" {
		t.Errorf("the journal is %+v", entries)
	}
	f.awaitWorkers(1)
}

// The lease is longer than any wait of the test, so work goes on only if nothing waits for it to run out.
func TestALongLeaseDelaysNoWorkAfterARestart(t *testing.T) {
	f := newFixture(t, 0)
	f.StartWatcher(t)
	leader := f.SpawnDispatcher(t)
	f.runOperator(operator{Routed: true, Lease: 5 * testbed.Patience})
	f.holdLong()

	f.withoutNATSFor(3 * time.Second)
	f.awaitDone(f.edit("after-the-outage", doWrite))
	f.StartDispatcher(t)
	leader.Kill()
	f.awaitDone(f.edit("after-the-kill", doWrite))
	f.finishLong()
}

func TestAWorkerThatDiedBeforeTheDispatcherHoldsUpOnlyItsOwnKeys(t *testing.T) {
	f := newFixture(t, 0)
	f.StartWatcher(t)
	leader := f.SpawnDispatcher(t)
	dead := f.spawnOperator(operator{Lease: 5 * testbed.Patience})
	f.awaitStarted(f.edit("held", doHold))
	f.runOperator(operator{Lease: 5 * testbed.Patience})
	f.StartDispatcher(t)
	f.awaitWorkers(2)

	dead.Kill()
	f.awaitSealedEntry()
	leader.Kill()
	f.awaitDone(f.edit("other", doWrite))
	if starts := f.startsOf("held"); len(starts) != 1 {
		t.Errorf("the dead worker's key ran before its lease was over: %+v", starts)
	}
}

// awaitSealedEntry waits until the dispatchers' Lease lists the leases of some worker.
func (f *fixture) awaitSealedEntry() {
	f.t.Helper()
	testbed.Eventually(f.t, func() error {
		var lease coordinationv1.Lease
		err := f.cluster.Client.Get(f.t.Context(), client.ObjectKey{Namespace: f.Namespace, Name: election.DispatcherLease}, &lease)
		if text := fmt.Sprint(lease.Annotations); err == nil && !strings.Contains(text, "sealed") {
			return fmt.Errorf("the Lease has %s", text)
		}
		return err
	})
}

func TestANewDispatcherSaysWhichWorkerItWaitsFor(t *testing.T) {
	f := newFixture(t, 0)
	f.StartWatcher(t)
	leader := f.SpawnDispatcher(t)
	paused := f.spawnOperator(operator{Routed: true})
	f.holdLong()
	// Most of the workers must answer, or the standby does not take over by force.
	f.runOperator(operator{Routed: true})
	f.runOperator(operator{Routed: true})
	f.StartDispatcher(t)
	f.awaitWorkers(3)
	f.staysQuiet()

	paused.Pause()
	leader.Kill()
	if status := f.awaitProblemNamed("AwaitingWorker"); status.State != protocol.ControllerWaiting {
		t.Errorf("the controller is %s", status.State)
	}
	paused.Resume()
	f.awaitDone(f.edit("after", doWrite))
	f.finishLong()
}

func TestAKilledWorkersKeysResume(t *testing.T) {
	f := newFixture(t, 0)
	f.Start(t)
	killed := f.spawnOperator(operator{})
	f.awaitStarted(f.edit("old", doHold))
	time.Sleep(longestPause)
	f.awaitStarted(f.edit("young", doHold))
	f.runOperator(operator{Name: "other"})
	f.awaitWorkers(2)

	killed.Kill()
	resumed := f.awaitEntries(2, "resumed", func(e entry) bool { return e.Worker == "other" })
	if resumed[0].Name != "young" || resumed[1].Name != "old" {
		t.Errorf("the young reconcile should resume first: %+v", resumed)
	}
}

func TestAHungReconcileRunsOnceAndIsNamed(t *testing.T) {
	f := newFixture(t, 0)
	f.StartWatcher(t)
	leader := f.StartDispatcher(t)
	for range 3 {
		f.runOperator(operator{Concurrency: 1})
	}
	f.awaitWorkers(3)
	f.awaitStarted(f.edit("stuck", doHang))

	// The first outage outlasts the reconcile's lease, which cancels it.
	for _, outage := range []time.Duration{5 * time.Second, 0, 0} {
		f.withoutNATSFor(outage)
		f.edit("stuck", doHang)
		f.awaitDone(f.edit("healthy", ""))
	}
	f.StartDispatcher(t)
	leader.Stop()
	f.awaitDone(f.edit("healthy", ""))
	if status := f.awaitProblemNamed("ReconcileHung"); status.Keys.Running == 0 {
		t.Errorf("the keys are %+v", status.Keys)
	}
	f.awaitPrinted([]string{"status", "--system-namespace", f.Namespace}, "ReconcileHung", f.namespace+"/stuck")
	f.awaitPrinted([]string{"why", f.widgets.Name, "stuck", "-n", f.namespace}, "it is hung")
	if starts := f.startsOf("stuck"); len(starts) != 1 {
		t.Fatalf("it has started %d times: %+v", len(starts), starts)
	}
	f.release()
	f.awaitDone(f.edit("stuck", ""))
}
