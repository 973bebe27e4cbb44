package core_test

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/crdbus/crdbus/internal/protocol"
)

const actionsPerTrial = 150

// Two controllers share a kind by claims. One is gated, and has an old and a new build, of which the
// new claims more and routes in Go code. Meanwhile messages are lost and delayed, reconciles hang, workers
// pause, lose the bus and die, and both the dispatcher and the watcher are replaced. A deposed dispatcher
// goes on for a while beside its successor.
func TestPromisesHoldInAnyInterleaving(t *testing.T) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "300", "rapid.nofailfile": "true"} {
		if f := flag.Lookup(name); f.Value.String() == f.DefValue {
			if err := f.Value.Set(value); err != nil {
				t.Fatal(err)
			}
		}
	}
	rapid.Check(t, func(t *rapid.T) {
		trial := newTrial(rapid.Uint64().Draw(t, "seed"), "")
		if err := trial.run(); err != nil {
			for _, line := range trial.log {
				t.Log(line)
			}
			t.Fatal(err)
		}
	})
}

// fault is a way in which the world breaks its side of the protocol.
type fault string

const (
	slowWorkerClock       fault = "a worker's clock runs at half speed"
	pulseWithoutSequences fault = "the pulse does not show a lost last event"
	forgetfulHeld         fault = "HELD drops the count of attempts"
	fickleWorker          fault = "a worker takes grants from a deposed leader"
	checkpointWithoutKeys fault = "a checkpoint lacks the queued keys"
	noCheckpoints         fault = "HELD keeps no checkpoint"
	lastShareIsEmpty      fault = "the watcher leaves the changes of one share out"
	undeclaredClaim       fault = "the old build declares the new build's claim"
)

func TestTrialsCatchPlantedFaults(t *testing.T) {
	for planted, want := range map[fault]error{
		slowWorkerClock: errTwoAtOnce, forgetfulHeld: errLostWait, undeclaredClaim: errWrongBuild,
		fickleWorker: errTwoAtOnce,
	} {
		caught := false
		for seed := uint64(0); seed < 300 && !caught; seed++ {
			caught = errors.Is(newTrial(seed, planted).run(), want)
		}
		if !caught {
			t.Errorf("no trial noticed that %s", planted)
		}
	}
}

// The first sites move between red and blue. The green ones stay green, which only the new build of
// red claims, and carry red's finalizer.
var (
	movingSites = []string{"a", "b", "c", "d"}
	greenSites  = []string{"g", "h"}
	claimantOf  = map[string]string{"red": "red", "green": "red", "blue": "blue"}
)

// trial is one random history.
type trial struct {
	*world
	random *rand.Rand
	// live has the current worker of each place. A restart puts a new one there.
	live        []*simWorker
	everDeleted map[string]bool
	err         error
}

func newTrial(seed uint64, planted fault) *trial {
	t := &trial{world: newWorld(), random: rand.New(rand.NewPCG(seed, 0)), everDeleted: map[string]bool{}}
	t.lossy, t.planted = true, planted
	t.onGrant = func(worker *simWorker, task protocol.Task) {
		// A leader may not know the value of an object that was deleted under an earlier one.
		if slices.Contains(greenSites, task.Key.Name) && !t.everDeleted[task.Key.Name] {
			t.fail(checkRightBuild(worker, "green", t.live, t.now))
		}
	}
	for _, kind := range []string{"Site", "Page", "Theme", "Route"} {
		t.setKind(kind, protocol.Established)
	}
	red := options{"for": "Site", "owns": "Page", "requires": "Route", "claims": "red", "declares": "red", "slots": "2"}
	newRed := maps.Clone(red)
	newRed["claims"], newRed["routed"], newRed["watches"] = "red,green", "", "Theme"
	blue := options{"for": "Site", "owns": "Page", "watches": "Theme", "claims": "blue", "slots": "2"}
	for _, spec := range []protocol.Controller{specOf("red", red), specOf("red", red), specOf("red", newRed), specOf("blue", blue), specOf("blue", blue)} {
		t.live = append(t.live, t.addWorker(fmt.Sprint(spec.Name, len(t.workers)), spec))
	}
	return t
}

func (t *trial) fail(err error) { t.err = cmp.Or(t.err, err) }

func (t *trial) oneIn(n int) bool { return t.random.IntN(n) == 0 }
func (t *trial) lost() bool       { return t.oneIn(5) }

func pick[T any](t *trial, from ...T) T { return from[t.random.IntN(len(from))] }

func (t *trial) run() error {
	actions := []func(){
		t.editSite, t.editSite, t.editOther, t.deleteSite, t.toggleRequiredKind, t.changeWatcher, t.changeLeader, t.saveHeld, t.answerScans,
		t.deliverSome, t.deliverSome, t.deliverSome, t.finishSome, t.finishSome, t.disturbWorker, t.disturbWorker, t.passTime,
		t.storeRoster, t.disturbLeaders, t.storm,
	}
	for range actionsPerTrial {
		pick(t, actions...)()
		t.settle()
	}
	timers := t.heal()
	t.fail(checkOneAtATime(t.runs))
	t.checkEverythingWasSeen()
	for _, timer := range timers {
		t.fail(checkTimerFired(t.runs, timer))
	}
	if len(t.heldKeys) > 0 {
		t.fail(fmt.Errorf("HELD is not empty at rest: %+v", t.heldKeys))
	}
	return t.err
}

func (t *trial) checkEverythingWasSeen() {
	kinds := t.watcher.kinds
	for name, site := range kinds["Site"].objects {
		claimant := claimantOf[site.Fields[claimPath]]
		t.fail(checkNoLostWakeUp(t.runs, claimant, site.Key, "Site", site))
		for _, kind := range []string{"Page", "Theme"} {
			if related, ok := kinds[kind].objects[name]; ok {
				t.fail(checkNoLostWakeUp(t.runs, claimant, site.Key, kind, related))
			}
		}
	}
	if theme, ok := kinds["Theme"].objects["shared"]; ok {
		t.fail(checkNoLostWakeUp(t.runs, "red", protocol.Key{}, "Theme", theme))
		t.fail(checkNoLostWakeUp(t.runs, "blue", protocol.Key{}, "Theme", theme))
	}
}

func (t *trial) anySite() string { return pick(t, slices.Concat(movingSites, greenSites)...) }

func (t *trial) edit(kind, name string, opts options) {
	lost := t.lost()
	t.say("edit %s %s %v, lost: %v", kind, name, opts, lost)
	t.change(kind, name, func(o *protocol.Object) { editObject(o, opts) }, lost)
}

func (t *trial) editSite() {
	name := t.anySite()
	if slices.Contains(greenSites, name) {
		t.edit("Site", name, options{"provider": "green", "finalizer": "red"})
	} else {
		t.edit("Site", name, options{"provider": pick(t, "red", "red", "blue")})
	}
}

// editOther edits the page or the theme of a site, which has the site's name, or the theme that maps to the empty key.
func (t *trial) editOther() {
	switch name := t.anySite(); t.random.IntN(3) {
	case 0:
		t.edit("Page", name, options{"owner": "Site/" + name})
	case 1:
		t.edit("Theme", name, options{targetLabel: name})
	default:
		t.edit("Theme", "shared", options{targetLabel: `""`})
	}
}

func (t *trial) deleteSite() {
	if name := t.anySite(); t.watcher.kinds["Site"].objects[name].UID != "" && t.oneIn(3) {
		t.say("delete %s", name)
		t.everDeleted[name] = true
		t.change("Site", name, nil, t.lost())
	}
}

func (t *trial) toggleRequiredKind() {
	if t.watcher.kinds["Route"] == nil {
		t.say("Route arrives")
		t.setKind("Route", protocol.Established)
	} else if t.oneIn(5) {
		t.say("Route goes")
		t.setKind("Route", protocol.Absent)
	}
}

func (t *trial) changeWatcher() { t.changeWatcherTo(pick(t, warm, lagging, listed, blank)) }

func (t *trial) changeWatcherTo(how watchStart) {
	switch t.random.IntN(8) {
	case 2, 3:
		t.say("the watcher catches up")
		t.catchUp()
	case 0:
		t.say("new watcher, %s", how)
		t.watcher.replace(how)
	case 1:
		kind := pick(t, "Site", "Page", "Theme")
		t.say("new watch of %s, %s", kind, how)
		t.watcher.watchAgain(t.watcher.kinds[kind], how)
		t.setKind(kind, protocol.Established)
	}
}

func (t *trial) changeLeader() {
	if !t.oneIn(3) {
		return
	}
	var waiting []protocol.KeyRecord
	how := pick(t, "hands over", "crashes", "crashes unsaved", "is wiped", "is deposed", "leaves no roster")
	t.say("the leader %s", how)
	switch how {
	case "is wiped":
		t.wipeHeld()
	case "hands over", "crashes":
		t.saveHeld()
		for _, name := range slices.Concat(movingSites, greenSites, []string{`""`}) {
			waiting = append(waiting, t.explain(name)...)
		}
	}
	t.changeLeaderBy(strings.ReplaceAll(how, " ", "-"))
	for _, worker := range t.live {
		worker.stranded = t.deposed != nil && t.oneIn(3)
	}
	for _, before := range waiting {
		t.fail(checkStillWaiting(before, t.explain(keyText(before.Key))))
	}
}

func (t *trial) deliverSome() {
	for len(t.transit) > 0 && !t.lost() {
		i := t.random.IntN(len(t.transit))
		if delivery := t.transit[i]; !t.lost() && !t.worker(delivery.Worker).dead {
			t.deliver(delivery)
		}
		t.transit = slices.Delete(t.transit, i, i+1)
	}
}

func (t *trial) finishSome() {
	for _, worker := range t.live {
		for _, r := range worker.runs {
			switch {
			case !r.underWay() || t.oneIn(3):
			case r.Route == nil && t.oneIn(10):
				r.hangs = true
			case r.Route != nil:
				t.finish(r, t.route(worker, r.Route))
			default:
				t.finish(r, pick(t, protocol.Report{}, protocol.Report{After: 30 * time.Second}, protocol.Report{Outcome: protocol.Failed, Error: "oops"}))
				t.say("%s ends %s: %q %s", worker.id, keyText(r.Key), r.report.Outcome, r.report.After)
			}
		}
		if !worker.silent {
			t.sendReports(worker, t.lost())
		}
	}
}

func (t *trial) disturbWorker() {
	place := t.random.IntN(len(t.live))
	worker := t.live[place]
	switch what := pick(t, "pauses", "resumes", "resumes", "reconnects", "is heard", "is heard", "loses the bus", "has the bus", "restarts", "is killed"); {
	case worker.dead:
		t.restart(place)
	case what == "pauses" || what == "resumes":
		worker.silent = what == "pauses"
		t.say("%s %s", worker.id, what)
	case what == "reconnects":
		worker.reconnected = true
	case what == "is heard":
		t.heartbeat(worker, t.lost())
	case what == "loses the bus" || what == "has the bus":
		worker.cutOff, worker.reconnected = what == "loses the bus", true
		t.say("%s %s", worker.id, what)
	case what == "is killed" && t.oneIn(2):
		t.say("%s is killed", worker.id)
		t.kill(worker)
	default:
		t.say("%s leaves", worker.id)
		t.leave(worker)
	}
}

func (t *trial) restart(place int) {
	spec := t.live[place].spec
	spec.Digest = ""
	t.live[place] = t.addWorker(fmt.Sprint(spec.Name, len(t.workers)), spec)
	t.say("%s starts, claiming %v", t.live[place].id, spec.Claim.Values)
}

// disturbLeaders gives a deposed leader and its successor the same keys to grant, or else may pause the real one.
func (t *trial) disturbLeaders() {
	switch {
	case t.deposed != nil:
		wakes := protocol.Wakes{Controller: pick(t, "red", "blue"), Wakes: []protocol.Wake{{Key: keyOf(t.anySite())}, {}}}
		t.greet()
		t.deposed.Wake(wakes)
		t.core.Wake(wakes)
		t.runDeposed()
		t.settle()
		t.deliverSome()
	case t.oneIn(5):
		length, busAway := step*time.Duration(10+t.random.IntN(200)), t.oneIn(2)
		t.say("the leader stands still for %s, without the bus: %v", length, busAway)
		t.standStill(length, busAway)
	}
}

func (t *trial) passTime() { t.pass(step*time.Duration(1+t.random.IntN(60)), func() {}) }

// heal ends the faults and lets all work succeed. It returns the timers that were still far off.
func (t *trial) heal() (timers []protocol.KeyRecord) {
	t.say("the faults end")
	t.catchUp()
	t.lossy, t.transit, t.deposed = false, nil, nil
	if t.watcher.kinds["Route"] == nil {
		t.setKind("Route", protocol.Established)
	}
	for place, worker := range t.live {
		if worker.dead {
			t.restart(place)
		} else {
			worker.silent, worker.cutOff, worker.stranded = false, false, false
		}
	}
	t.pass(protocol.Patience+4*lease, t.finishAll)
	for _, record := range t.heldKeys {
		if record.TimerAt.After(t.now) {
			timers = append(timers, record)
		}
	}
	t.pass(time.Minute+2*lease, t.finishAll)
	for t.planted == "" && t.anyKeyWaits() && t.now.Sub(start) < 2*time.Hour {
		t.pass(time.Minute, t.finishAll) // A key that was running at several kills has a long back-off.
	}
	return timers
}

// finishAll lets every task that is under way succeed.
func (t *trial) finishAll() {
	for _, worker := range t.live {
		for _, r := range worker.runs {
			if r.underWay() && r.Route != nil {
				t.finish(r, t.route(worker, r.Route))
			} else if r.underWay() {
				t.finish(r, protocol.Report{})
			}
		}
		t.sendReports(worker, false)
	}
	t.saveHeld()
}

func (t *trial) anyKeyWaits() bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(t.heldKeys)), func(r protocol.KeyRecord) bool {
		return r.State != protocol.KeyIdle && r.State != protocol.KeyFailed
	})
}
