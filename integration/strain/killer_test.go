package strain_test

import (
	"slices"
	"testing"

	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
)

func TestAKeyThatKillsItsProcessIsFoundWithinThreeDeaths(t *testing.T) {
	f := newFixture(t, 0)
	f.Start(t)
	var replicas []*process.Process
	for range 4 {
		replicas = append(replicas, f.spawnOperator(operator{}))
	}
	f.awaitStatus(func(c protocol.ControllerStatus) bool { return c.Workers == len(replicas) })
	// Every replica runs a bystander, so each death has more than one suspect.
	for i := range replicas {
		f.awaitStarted(f.edit(numbered(i), doHold))
	}

	f.edit("deadly", doExit)
	f.awaitStatus(func(c protocol.ControllerStatus) bool {
		return slices.ContainsFunc(c.Problems, func(p protocol.Problem) bool { return p.Reason == "KillsWorkers" }) || c.Keys.Queued > 0 && c.Workers == 2
	})
	f.release()
	status := f.awaitStatus(func(c protocol.ControllerStatus) bool {
		return c.Keys == protocol.KeyCounts{Retrying: 1} && c.Workers == 1
	})
	if len(status.Failures) != 1 || status.Failures[0].Key.Name != "deadly" || status.Failures[0].Deaths != 3 {
		t.Fatalf("the failures are %+v", status.Failures)
	}
	f.awaitDone(f.edit("healthy", doWrite))
	if survivors := slices.DeleteFunc(replicas, (*process.Process).Exited); len(survivors) != 1 || len(f.startsOf("deadly")) != 3 {
		t.Fatalf("%d replicas survive, and the key ran %d times", len(survivors), len(f.startsOf("deadly")))
	}

	testbed.AwaitStatus(t, f.Access, f.Namespace, func(report testbed.StatusReport) bool {
		return len(report.Controllers) == 1 && slices.ContainsFunc(report.Controllers[0].Remedies, func(r testbed.Remedy) bool { return r.Reason == "KillsWorkers" })
	})
	testbed.Mentions(t, f.crdbus("status"), "KillsWorkers", f.namespace+"/deadly")
	testbed.Mentions(t, f.crdbus("why", f.widgets.Name, "deadly", "-n", f.namespace), "it kills its worker")

	f.awaitDone(f.edit("deadly", doWrite))
	f.awaitStatus(func(c protocol.ControllerStatus) bool { return len(c.Problems) == 0 })
}
