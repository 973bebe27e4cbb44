package core_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/crdbus/crdbus/internal/protocol"
)

var (
	errChangeSkipped = errors.New("a change was routed before the one that it follows, or never")
	errRoutedAtOnce  = errors.New("one worker was given two shares at once")
)

// routedChange names a change that one of a controller's sources has had.
type routedChange struct {
	controller string
	source     int
	version    uint64
}

// storm makes enough changes for their routing to be divided.
func (t *trial) storm() {
	if edit := pick(t, t.editSite, t.editOther); t.oneIn(3) {
		for range 20 {
			edit()
		}
	}
}

// shareOf takes the changes of a task's share from a page, as the watcher does.
func (w *world) shareOf(history *protocol.History, share protocol.Share) {
	if i := slices.IndexFunc(history.Events, func(e protocol.Event) bool { return share.EndsBy(e.Sequence) }); i >= 0 {
		history.Events, history.Sequence, history.Version = history.Events[:i+1], history.Events[i].Sequence, history.Events[i].Through
		history.Checksum = history.Events[i].Checksum
	}
	if w.planted == lastShareIsEmpty && share.Index+1 == share.Of {
		history.Events = nil
	}
	history.Events = slices.DeleteFunc(history.Events, func(e protocol.Event) bool { return !share.Has(e.Object.Key) })
}

// runShares checks the changes of Themes, all of which come after the controllers have begun to follow them.
func (t *trial) runShares() (divided int, _ error) {
	routed := map[routedChange]bool{}
	t.onRoute = func(worker *simWorker, task *protocol.RoutingTask, event protocol.Event) {
		if task.Kind.Kind != "Theme" {
			return
		}
		if !task.Share.Whole() {
			divided++
		}
		for _, earlier := range t.watcher.kinds["Theme"].changes {
			if earlier.Object.Key == event.Object.Key && earlier.Through < event.Through && !routed[routedChange{worker.spec.Name, task.Source, earlier.Through}] {
				t.fail(fmt.Errorf("%w: version %d of %s", errChangeSkipped, earlier.Through, event.Object.Key))
			}
		}
		routed[routedChange{worker.spec.Name, task.Source, event.Through}] = true
	}
	t.onGrant = func(worker *simWorker, task protocol.Task) {
		if task.Route != nil && !task.Route.Share.Whole() && slices.ContainsFunc(worker.runs, func(r *run) bool {
			return r.Route != nil && r.underWay() && r.lease.Deadline().After(t.now) && r.Token.Epoch == task.Token.Epoch && r.Route.Watch == task.Route.Watch &&
				r.Route.Source == task.Route.Source && r.Route.Share.Until == task.Route.Share.Until && r.Route.Share.Index != task.Route.Share.Index
		}) {
			t.fail(fmt.Errorf("%w: %s", errRoutedAtOnce, worker.id))
		}
	}
	t.live = append(t.live, t.addWorker("red-third", specOf("red", replayedRed)))
	t.fail(t.runReplays(t.storm, t.storm, t.deliverSome, t.finishSome))
	source := slices.IndexFunc(t.live[0].spec.Sources, func(s protocol.Source) bool { return s.Role == protocol.Watches })
	for _, change := range t.watcher.kinds["Theme"].changes {
		if !routed[routedChange{"red", source, change.Through}] {
			t.fail(fmt.Errorf("%w: version %d of %s", errChangeSkipped, change.Through, change.Object.Key))
		}
	}
	return divided, t.err
}

// Three replicas route storms of changes, through all the faults of the replay trials.
func TestSharesLoseNoChangeAndKeepEachObjectsOrder(t *testing.T) {
	total := 0
	for seed := range uint64(100) {
		trial := newReplayTrial(seed, "")
		divided, err := trial.runShares()
		if err != nil {
			t.Fatalf("seed %d: %v\n%s", seed, err, strings.Join(trial.log, "\n"))
		}
		total += divided
	}
	if total < 500 {
		t.Errorf("only %d changes were routed in shares", total)
	}
}

func TestShareTrialsCatchASkippedShare(t *testing.T) {
	for seed := range uint64(100) {
		if _, err := newReplayTrial(seed, lastShareIsEmpty).runShares(); errors.Is(err, errChangeSkipped) {
			return
		}
	}
	t.Errorf("no trial noticed that %s", lastShareIsEmpty)
}
