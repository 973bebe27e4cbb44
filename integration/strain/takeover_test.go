package strain_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/election"
)

func (f *fixture) spawnWithEndlessLease(args ...string) *process.Process {
	f.t.Helper()
	return f.Spawn(f.t, testbed.Crdbus(f.t), slices.Concat(args, endlessLease)...)
}

func (f *fixture) awaitLogged(child *process.Process, text string) {
	f.t.Helper()
	ctx, cancel := context.WithTimeout(f.t.Context(), testbed.Patience)
	defer cancel()
	testbed.Must(f.t, child.WaitForLog(ctx, text))
}

// forEachLeader runs a test on a pipeline at work, whose leader of one role is a process with an endless Lease.
func forEachLeader(t *testing.T, test func(t *testing.T, f *fixture, role string, leader *process.Process)) {
	t.Parallel()
	for _, role := range electedRoles {
		t.Run(role, func(t *testing.T) {
			f := newFixture(t, 0)
			leader := f.spawnWithEndlessLease(role)
			if role == "watcher" {
				f.StartDispatcher(t)
			} else {
				f.StartWatcher(t)
			}
			f.runOperator(operator{})
			f.awaitDone(f.edit("before", doWrite))
			f.awaitProbedLeader(role)
			test(t, f, role, leader)
		})
	}
}

// startStandby runs a replica in this process, and waits until it is ready.
func (f *fixture) startStandby(role string) {
	f.t.Helper()
	start := f.StartDispatcher
	if role == "watcher" {
		start = f.StartWatcher
	}
	standby := start(f.t)
	testbed.Eventually(f.t, func() error { return standby.Ready(f.t.Context()) })
}

func TestAStandbyReplacesAKilledLeaderWithoutWaitingForItsLease(t *testing.T) {
	forEachLeader(t, func(_ *testing.T, f *fixture, role string, leader *process.Process) {
		f.startStandby(role)
		held := f.edit("held", doHold)
		f.awaitStarted(held)
		leader.Kill()
		f.awaitDone(f.edit("after", doWrite))
		f.release()
		f.awaitDone(held)
		f.neverCancelled()
	})
}

func TestAKilledLeadersOwnReplacementDoesNotWaitForItsLease(t *testing.T) {
	forEachLeader(t, func(_ *testing.T, f *fixture, role string, leader *process.Process) {
		leader.Kill()
		f.spawnWithEndlessLease(role)
		f.awaitDone(f.edit("after", doWrite))
	})
}

func TestAPausedLeaderIsReplacedAndLearnsOfItWhenItWakes(t *testing.T) {
	forEachLeader(t, func(t *testing.T, f *fixture, role string, leader *process.Process) {
		f.startStandby(role)
		leader.Pause()
		f.awaitDone(f.edit("during", doWrite))
		sameLeaders := f.sameLeaders()
		leader.Resume()
		f.awaitLogged(leader, "lost the lease")
		f.awaitDone(f.edit("after", doWrite))
		testbed.Consistently(t, quietPeriod, sameLeaders)
	})
}

func TestAPausedLeaderWithNoStandbyGoesOnInItsTerm(t *testing.T) {
	forEachLeader(t, func(t *testing.T, f *fixture, _ string, leader *process.Process) {
		sameLeaders := f.sameLeaders()
		leader.Pause()
		edited := f.edit("during", doWrite)
		testbed.Consistently(t, 3*time.Second, sameLeaders)
		leader.Resume()
		f.awaitDone(edited)
		testbed.Must(t, sameLeaders())
	})
}

func TestLeadersKeepTheirTermsWhileNATSIsAway(t *testing.T) {
	f := newFixture(t, 0)
	f.runOperator(operator{})
	f.startLeadersAndStandbys()
	f.awaitDone(f.edit("before", doWrite))
	sameLeaders := f.sameLeaders()

	f.NATS.Stop()
	testbed.Consistently(t, 4*time.Second, sameLeaders)
	testbed.Mentions(t, f.crdbus("status"), "the dispatcher cannot reach NATS")
	f.NATS.Start(t)
	f.awaitDone(f.edit("after", doWrite))
	testbed.Consistently(t, 2*quietPeriod, sameLeaders)
}

func TestStatusTellsThatALeaderIsGoneBeforeItsLeaseRunsOut(t *testing.T) {
	f := newFixture(t, 0)
	leader := f.SpawnDispatcher(t, "--leader-elect-lease-duration=1h", "--leader-elect-retry-period=500ms")
	f.awaitProbedLeader("dispatcher")
	leader.Kill()
	testbed.Eventually(t, func() error {
		if status := f.crdbus("status"); !strings.Contains(status, "crdbus is down") || !strings.Contains(status, "waits for its Lease to run out") {
			return errors.New(status)
		}
		return nil
	})
}

func TestAKilledStandaloneProcessIsReplacedWithoutWaitingForItsLease(t *testing.T) {
	f := newFixture(t, 0)
	args := slices.Concat([]string{"run", "--hooks=false", "--store-dir", t.TempDir()}, endlessLease)
	run := func() *process.Process {
		env := []string{"KUBECONFIG=" + f.Kubeconfig, "CRDBUS_NAMESPACE=" + f.Namespace}
		return testbed.Spawn(t, testbed.Command(testbed.Crdbus(t), env, args...))
	}
	first := run()
	epoch := f.epochOf("dispatcher")
	first.Kill()
	run()
	f.awaitSuccessor("dispatcher", epoch)
}

func TestWithoutTheElectionsSubjectsTheLeaseDecides(t *testing.T) {
	t.Parallel()
	cluster := testbed.Shared(t)
	denied := &server.SubjectPermission{Deny: []string{"crdbus.election.>"}}
	closed := testbed.NewNATS(t, func(options *server.Options) {
		options.Users = []*server.User{{Username: bus.UserName("all"), Permissions: &server.Permissions{Publish: denied, Subscribe: denied}}}
		options.NoAuthUser = options.Users[0].Username
	})
	f := newFixtureOn(t, cluster, testbed.NewPipelineOn(t, cluster, closed), 0)
	leader := f.SpawnDispatcher(t, "--leader-elect-lease-duration=7s", "--leader-elect-renew-deadline=5s", "--leader-elect-retry-period=1s")
	f.awaitLogged(leader, "allow this role to publish and subscribe to crdbus.election.dispatcher.>")
	f.epochOf("dispatcher")
	f.Start(t)
	f.runOperator(operator{})
	f.awaitDone(f.edit("before", doWrite))
	testbed.Consistently(t, 2*quietPeriod, f.sameLeaders())

	leader.Kill()
	f.awaitDone(f.edit("after", doWrite))
}

func TestElectionDurationsThatAreUnsafeAreRefused(t *testing.T) {
	t.Parallel()
	cli := testbed.CrdbusCLI(t, testbed.Shared(t).Access)
	for _, command := range append([]string{"run"}, electedRoles...) {
		tooShort := fmt.Sprint("--leader-elect-lease-duration=", election.DefaultDurations.RenewDeadline)
		testbed.Mentions(t, cli.Fails(t, command, tooShort), "must be longer than its renew deadline")
		testbed.Mentions(t, cli.Fails(t, command, "--leader-elect-retry-period=0"), "must be positive")
	}
}
