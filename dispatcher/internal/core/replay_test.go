package core_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/crdbus/crdbus/dispatcher/internal/core"
	"github.com/crdbus/crdbus/internal/protocol"
)

var (
	errNeedlessRun  = errors.New("a key ran although nothing had changed")
	errLostDeletion = errors.New("a deletion was never reconciled")
	errLostFailure  = errors.New("a terminal failure was forgotten")
)

// checkNoRunOf takes the runs that began after the last change that concerns a key.
func checkNoRunOf(runs []*run, key protocol.Key) error {
	if i := slices.IndexFunc(runs, func(r *run) bool { return r.Key == key }); i >= 0 {
		return fmt.Errorf("%w: %s got %s at %s", errNeedlessRun, runs[i].worker, keyText(key), runs[i].began.Sub(start))
	}
	return nil
}

// checkRanAfter is P2 for a deletion: the controller has reconciled the key since.
func checkRanAfter(runs []*run, controller string, deletion protocol.Event) error {
	if slices.ContainsFunc(runs, func(r *run) bool {
		return r.Controller == controller && r.Key == deletion.Object.Key && r.succeeded && r.version >= deletion.Through
	}) {
		return nil
	}
	return fmt.Errorf("%w: that of %s, by %s", errLostDeletion, deletion.Object.Key, controller)
}

// These trials have every fault after which a replay is possible, and no other: HELD and the watcher's
// history are never lost, no kind arrives, and no build changes.
func TestAReplayLosesNothingAndRunsNothingElse(t *testing.T) {
	for seed := range uint64(150) {
		trial := newReplayTrial(seed, "")
		if err := trial.runReplays(); err != nil {
			t.Fatalf("seed %d: %v\n%s", seed, err, strings.Join(trial.log, "\n"))
		}
	}
}

func TestReplayTrialsCatchPlantedFaults(t *testing.T) {
	for planted, want := range map[fault]error{
		checkpointWithoutKeys: errLostDeletion, noCheckpoints: errNeedlessRun, pulseWithoutSequences: errLostWakeUp,
	} {
		caught := false
		for seed := uint64(0); seed < 300 && !caught; seed++ {
			caught = errors.Is(newReplayTrial(seed, planted).runReplays(), want)
		}
		if !caught {
			t.Errorf("no trial noticed that %s", planted)
		}
	}
}

// Nothing concerns the resting sites once they exist. The last fails for good, and the one before it
// follows a theme that never changes. The follower follows one that does.
var (
	restingSites = []string{"q", "r", "s", "t"}
	follower     = protocol.Key{Name: "f"}
)

var replayedRed = options{"for": "Site", "owns": "Page", "watches": "Theme", "requires": "Route", "claims": "red,green", "routed": "", "slots": "2"}

func newReplayTrial(seed uint64, planted fault) *trial {
	t := &trial{world: newWorld(), random: rand.New(rand.NewPCG(seed, 1)), everDeleted: map[string]bool{}}
	t.planted = planted
	t.onFinish = func(r *run, report *protocol.Report) {
		switch r.Key.Name {
		case "s", follower.Name:
			report.Interests = []protocol.Interest{{Ref: refTo("Theme"), Names: []string{"for-" + r.Key.Name}}}
		case "t":
			report.Outcome, report.Error = protocol.Terminal, "oops"
		}
	}
	for _, kind := range []string{"Site", "Page", "Theme", "Route"} {
		t.setKind(kind, protocol.Established)
	}
	// A watcher may lag by two changes, whose keys may then run again. So the resting sites are not the last.
	for i, name := range slices.Concat([]string{follower.Name}, restingSites, movingSites[:2]) {
		t.change("Site", name, func(o *protocol.Object) { editObject(o, options{"provider": []string{"red", "blue"}[i%2]}) }, false)
	}
	blue := options{"for": "Site", "owns": "Page", "watches": "Theme", "claims": "blue", "slots": "2"}
	for _, spec := range []protocol.Controller{specOf("red", replayedRed), specOf("red", replayedRed), specOf("blue", blue)} {
		t.live = append(t.live, t.addWorker(fmt.Sprint(spec.Name, len(t.workers)), spec))
	}
	return t
}

func (t *trial) runReplays(moreActions ...func()) error {
	t.pass(lease, t.finishAll)
	warmUp := len(t.runs)
	t.lossy = true
	actions := []func(){
		t.editSite, t.editSite, t.editOther, t.deleteSite, t.deleteSite, t.saveHeld, t.answerScans, t.storeRoster, t.replaceLeader,
		t.deliverSome, t.deliverSome, t.finishSome, t.finishSome, t.disturbWorker,
		func() {
			t.passTime()
			t.loadKeys() // HELD may be slow, but not beyond a leader's patience.
		},
		func() { t.edit("Theme", "for-"+follower.Name, nil) },
		func() { t.changeWatcherTo(pick(t, warm, lagging)) },
	}
	actions = append(actions, moreActions...)
	for range actionsPerTrial {
		pick(t, actions...)()
		t.settle()
	}
	t.heal()

	for _, name := range restingSites {
		t.fail(checkNoRunOf(t.runs[warmUp:], keyOf(name)))
	}
	for _, change := range t.watcher.kinds["Site"].changes {
		if change.Type == protocol.Deleted {
			t.fail(checkRanAfter(t.runs, claimantOf[change.Object.Fields[claimPath]], change))
		}
	}
	if theme, ok := t.watcher.kinds["Theme"].objects["for-"+follower.Name]; ok {
		t.fail(checkNoLostWakeUp(t.runs, "red", follower, "Theme", theme))
	}
	if records := t.explain("t"); !slices.ContainsFunc(records, func(r protocol.KeyRecord) bool { return r.State == protocol.KeyFailed }) {
		t.fail(fmt.Errorf("%w: the key is %+v", errLostFailure, records))
	}
	delete(t.watcher.kinds["Site"].objects, "t") // It never succeeds.
	t.checkEverythingWasSeen()
	t.fail(checkOneAtATime(t.runs))
	return t.err
}

// replaceLeader lets the new leader start work before it has the keys' records, or after.
func (t *trial) replaceLeader() {
	if !t.oneIn(2) {
		return
	}
	how := pick(t, "hands-over", "crashes", "crashes")
	if how == "hands-over" {
		t.saveHeld()
	}
	t.slowHeld = t.oneIn(2)
	t.say("the leader %s, and HELD is slow: %v", how, t.slowHeld)
	t.changeLeaderBy(how)
}

// leadWithoutHeld replaces the leader of two reconciled sites, of which one is deleted unheard. The new
// leader cannot read HELD.
func leadWithoutHeld(t *testing.T) *world {
	w := newWorld()
	for _, line := range []string{"kind Site Established", "worker w1 sites for=Site slots=4", "edit Site a,b", "done w1 a", "done w1 b", "delete Site b lost"} {
		words := strings.Fields(line)
		w.command(t, words[0], words[1:])
		w.settle()
		w.saveHeld()
	}
	w.runs = nil
	w.core = core.New(w.nextTerm(w.now), w.now)
	w.epoch++
	w.core.Catalog(w.watcher.catalog())
	w.greet()
	w.pass(3*time.Second, func() {})
	return w
}

func (w *world) expectRuns(t *testing.T, want ...string) {
	t.Helper()
	w.settle()
	var got []string
	for _, r := range w.runs {
		got = append(got, r.Key.Name)
	}
	if !slices.Equal(got, want) {
		t.Fatalf("the keys %q have run, want %q", got, want)
	}
}

func TestEditsDoNotWaitForASlowStoreAndALateCheckpointSparesTheResync(t *testing.T) {
	w := leadWithoutHeld(t)
	if problems := w.core.Status().Controllers[0].Problems; len(problems) != 1 || problems[0].Reason != "AwaitingStore" {
		t.Errorf("the status has the problems %+v", problems)
	}
	w.change("Site", "c", func(*protocol.Object) {}, false)
	w.expectRuns(t, "c")

	w.core.Restore(protocol.Stored{Controllers: []protocol.ControllerRecord{w.heldControllers["sites"]}, Checkpoints: []protocol.Checkpoint{w.checkpoints["sites"]}})
	w.core.KeysRestored()
	w.pass(time.Minute, func() {})
	w.expectRuns(t, "c", "b")
}

func TestAStoreThatNeverAnswersCostsAResync(t *testing.T) {
	w := leadWithoutHeld(t)
	w.expectRuns(t)
	w.pass(8*time.Second, func() {})
	w.expectRuns(t, "a")
}
