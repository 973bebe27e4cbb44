package main

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/bench/system"
	"github.com/crdbus/crdbus/integration/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestEachSignAloneFailsARun(t *testing.T) {
	t.Parallel()
	testbed.Must(t, counts{edits: 100, longEdits: 2, longestWait: time.Second}.verdict())
	for sign, bad := range map[string]counts{
		"changes of leader": {leaderChanges: 1}, "lost leases": {lostLeases: 1}, "cancelled reconciles": {cancelled: 1},
		"resyncs": {resyncs: 1}, "unchanged objects": {needless: 1}, "missed edits": {missed: 1}, "processes that ended": {crashes: 1},
	} {
		if err := bad.verdict(); err == nil || !strings.Contains(err.Error(), sign) {
			t.Errorf("%s: the verdict is %v", sign, err)
		}
	}
}

// Each sign is brought about in real processes, so that a count which can never rise is found out.
func TestABadRunIsRejected(t *testing.T) {
	t.Parallel()
	r := start(t, testbed.Shared(t))
	await := func(counts ...*int) {
		t.Helper()
		testbed.Eventually(t, func() error {
			r.sample()
			for _, count := range counts {
				if *count == 0 {
					return errors.New("so far only " + r.counts.upsets())
				}
			}
			return nil
		})
	}
	killAll := func(role system.Role) {
		for _, replica := range r.Replicas(role) {
			replica.Kill()
		}
	}

	r.period.AwaitRunning(r.Edit("interrupted", load.Edit{Takes: time.Hour}))
	r.Build += "-next"
	killAll(system.Worker)
	await(&r.counts.crashes, &r.counts.lostLeases, &r.counts.resyncs, &r.counts.needless)

	r.Leader(system.Watcher).Kill()
	await(&r.counts.leaderChanges)

	r.period.AwaitRunning(r.Edit("young", load.Edit{Takes: time.Hour}))
	killAll(system.NATS)
	testbed.Eventually(t, func() error {
		if r.period.Runs().Count(load.Cancelled) == 0 {
			return errors.New("nothing has been cancelled")
		}
		return nil
	})

	counts := r.tally(r.stopEdits(), r.stopLongEdits())
	if counts.verdict() == nil {
		t.Fatalf("a bad run passed:\n%s", counts)
	}
	for _, sign := range counts.signs() {
		if sign.n == 0 {
			t.Errorf("the run has no %s", sign.of)
		}
	}
}
