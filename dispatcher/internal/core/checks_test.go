package core_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Each check fails with an error of its own.
var (
	errTwoAtOnce   = errors.New("two runs of one key could write at once")
	errLostWakeUp  = errors.New("a wake-up was lost")
	errLostWait    = errors.New("a new leader forgot what a key waits for")
	errMissedTimer = errors.New("a timer did not fire")
	errWrongBuild  = errors.New("a key went to a build that does not claim it")
)

// checkOneAtATime is P3: no two runs of one object could write at the same moment. A key with no
// name stands for no object, so each controller has its own.
func checkOneAtATime(runs []*run) error {
	for i, first := range runs {
		for _, second := range runs[i+1:] {
			if first.Key != second.Key || (first.Key.Name == "" && first.Controller != second.Controller) {
				continue
			}
			for _, a := range first.writable {
				for _, b := range second.writable {
					if a.from.Before(a.to) && b.from.Before(b.to) && a.from.Before(b.to) && b.from.Before(a.to) {
						return fmt.Errorf("%w: %s and %s had %s at %s", errTwoAtOnce, first.worker, second.worker, keyText(first.Key), b.from.Sub(start))
					}
				}
			}
		}
	}
	return nil
}

// checkNoLostWakeUp is P2: the controller has reconciled the key with the object, of the given kind, as it is now.
func checkNoLostWakeUp(runs []*run, controller string, key protocol.Key, kind string, object protocol.Object) error {
	if slices.ContainsFunc(runs, func(r *run) bool {
		saw := r.saw[kind][object.String()]
		return r.Controller == controller && r.Key == key && r.succeeded && saw.UID == object.UID && saw.Generation == object.Generation
	}) {
		return nil
	}
	return fmt.Errorf("%w: %s never reconciled %s with generation %d of %s %s", errLostWakeUp, controller, keyText(key), object.Generation, kind, object.Key)
}

// checkStillWaiting is P5: a new leader has a waiting key's attempts, back-off and timer.
func checkStillWaiting(before protocol.KeyRecord, after []protocol.KeyRecord) error {
	if before.State != protocol.KeyRetrying && before.State != protocol.KeyTimed {
		return nil
	}
	if slices.ContainsFunc(after, func(r protocol.KeyRecord) bool {
		return r.Controller == before.Controller && r.Attempts == before.Attempts && r.RetryAt.Equal(before.RetryAt) && r.TimerAt.Equal(before.TimerAt)
	}) {
		return nil
	}
	return fmt.Errorf("%w: %+v became %+v", errLostWait, before, after)
}

// checkTimerFired is P5 too: a run began soon after a timer was due.
func checkTimerFired(runs []*run, timer protocol.KeyRecord) error {
	if slices.ContainsFunc(runs, func(r *run) bool {
		return r.Controller == timer.Controller && r.Key == timer.Key && !r.began.Before(timer.TimerAt) && r.began.Before(timer.TimerAt.Add(time.Second))
	}) {
		return nil
	}
	return fmt.Errorf("%w: that of %s, due at %s", errMissedTimer, keyText(timer.Key), timer.TimerAt.Sub(start))
}

// checkRightBuild takes the grant of an object that has always had the same value. Another build may
// be asked to clean up after it only once every worker that claims the value has gone silent.
func checkRightBuild(granted *simWorker, value string, workers []*simWorker, now time.Time) error {
	if slices.Contains(granted.spec.Claim.Values, value) {
		return nil
	}
	for _, other := range workers {
		if slices.Contains(other.spec.Claim.Values, value) && !other.silent && now.Sub(other.heardAt) <= heartbeatEvery {
			return fmt.Errorf("%w: %s got a %s object at %s, while %s was alive", errWrongBuild, granted.id, value, now.Sub(start), other.id)
		}
	}
	return nil
}

func TestCheckersRejectBadHistories(t *testing.T) {
	at := func(seconds int) time.Time { return start.Add(time.Duration(seconds) * time.Second) }
	key := protocol.Key{Name: "a"}
	ran := func(from, to int) *run {
		return &run{
			Task: protocol.Task{Lease: protocol.Lease{Controller: "c", Key: key}}, began: at(from), succeeded: true,
			saw: map[string]map[string]protocol.Object{"Site": {"a": {UID: "1", Generation: 1}}}, writable: []span{{at(from), at(to)}},
		}
	}
	claimant := func(value string) *simWorker {
		return &simWorker{spec: specOf("c", options{"claims": value}), heardAt: start}
	}
	waiting := protocol.KeyRecord{Controller: "c", Key: key, State: protocol.KeyRetrying, Attempts: 3, TimerAt: at(5)}
	for want, got := range map[error]error{
		errTwoAtOnce:   checkOneAtATime([]*run{ran(0, 2), ran(1, 3)}),
		errLostWakeUp:  checkNoLostWakeUp([]*run{ran(0, 1)}, "c", key, "Site", protocol.Object{Key: key, UID: "1", Generation: 2}),
		errLostWait:    checkStillWaiting(waiting, []protocol.KeyRecord{{Controller: "c", TimerAt: at(5)}}),
		errMissedTimer: checkTimerFired([]*run{ran(4, 5), ran(9, 10)}, waiting),
		errWrongBuild:  checkRightBuild(claimant("red"), "green", []*simWorker{claimant("green")}, start),
	} {
		if !errors.Is(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	}
}
