package core_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

var (
	errCancelled     = errors.New("a reconcile was cancelled needlessly")
	errRunsTwoPlaces = errors.New("a key ran in two places at once")
)

// checkNeverCancelled takes the runs of a history in which nothing was silent for longer than the patience.
func checkNeverCancelled(runs []*run) error {
	for _, r := range runs {
		if !r.began.IsZero() && r.lease.Err() != nil && (r.report == nil || r.report.Error == "cancelled") {
			return fmt.Errorf("%w: %s on %s: %w", errCancelled, keyText(r.Key), r.worker, r.lease.Err())
		}
	}
	return nil
}

// checkOnePlace is stricter than checkOneAtATime: the runs of a key do not overlap, whether or not they could write.
func checkOnePlace(runs []*run) error {
	endsAfter := func(r *run, moment time.Time) bool { return r.ended.IsZero() || r.ended.After(moment) }
	for i, first := range runs {
		for _, second := range runs[i+1:] {
			sameKey := first.Key == second.Key && (first.Key.Name != "" || first.Controller == second.Controller)
			if sameKey && !first.began.IsZero() && !second.began.IsZero() && endsAfter(first, second.began) && endsAfter(second, first.began) {
				return fmt.Errorf("%w: %s on %s and %s, at %s", errRunsTwoPlaces, keyText(first.Key), first.worker, second.worker, second.began.Sub(start))
			}
		}
	}
	return nil
}

// runPatiently is a trial whose faults come one at a time: pauses of up to longest, and changes of leader,
// which may fall within a worker's pause.
func (t *trial) runPatiently(longest time.Duration) error {
	pause := func() time.Duration { return step * time.Duration(1+t.random.Int64N(int64(longest/step))) }
	changeLeader := func() {
		how := pick(t, "hands-over", "crashes", "is-deposed")
		t.say("the leader %s", how)
		t.saveHeld()
		t.changeLeaderBy(how)
	}
	faults := []func(){
		changeLeader,
		func() { t.standStill(pause(), false) },
		func() {
			worker, length := pick(t, t.live...), pause()
			t.say("%s pauses for %s", worker.id, length)
			worker.silent = true
			t.pass(length/2, t.deliverAll)
			if t.oneIn(2) {
				changeLeader()
			}
			t.pass(length/2, t.deliverAll)
			worker.silent = false
		},
	}
	for range 10 {
		for range 8 {
			pick(t, t.editSite, t.editOther, t.finishSome)()
			t.pass(step, t.deliverAll)
		}
		pick(t, faults...)()
		t.pass(2*heartbeatEvery, t.deliverAll)
	}
	return errors.Join(checkNeverCancelled(t.runs), checkOnePlace(t.runs), checkOneAtATime(t.runs))
}

// deliverAll leaves in transit only the grants to paused workers.
func (t *trial) deliverAll() {
	transit := t.transit
	t.transit = nil
	for _, delivery := range transit {
		if t.worker(delivery.Worker).silent {
			t.transit = append(t.transit, delivery)
		} else {
			t.deliver(delivery)
		}
	}
}

func TestPausesAndChangesOfLeaderCancelNothing(t *testing.T) {
	for seed := range uint64(100) {
		trial := newTrial(seed, "")
		if err := trial.runPatiently(8 * time.Second); err != nil {
			t.Fatalf("seed %d: %v\n%s", seed, err, strings.Join(trial.log, "\n"))
		}
	}
}

func TestPausesBeyondThePatienceAreNoticed(t *testing.T) {
	for _, want := range []error{errCancelled, errRunsTwoPlaces} {
		caught := false
		for seed := uint64(0); seed < 100 && !caught; seed++ {
			caught = errors.Is(newTrial(seed, "").runPatiently(2*protocol.Patience), want)
		}
		if !caught {
			t.Errorf("no trial noticed that %v", want)
		}
	}
}

// Neither lease names an object, but only one of them is on the empty key.
func TestARoutingLeaseIsNotAdoptedAsTheEmptyKey(t *testing.T) {
	w := newWorld()
	w.setKind("Site", protocol.Established)
	w.setKind("Theme", protocol.Established)
	worker := w.addWorker("w1", specOf("sites", options{"for": "Site", "watches": "Theme"}))
	w.lossy = true
	w.settle()
	w.storeRoster()
	w.deliver(w.transit[0])
	task := worker.runs[0]
	if task.Route == nil {
		t.Fatalf("want a routing task, got %+v", task.Task)
	}

	w.changeLeaderBy("crashes")
	w.greet()
	if task.lease.Err() == nil {
		t.Error("the new leader did not refuse its predecessor's routing task")
	}
	if empty := w.explain(`""`)[0]; empty.State != protocol.KeyIdle {
		t.Errorf("the empty key is %s", empty.State)
	}
}
