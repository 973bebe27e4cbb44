package chaos

import (
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/crdbus/crdbus/integration/chaos/check"
	"github.com/crdbus/crdbus/integration/chaos/history"
	"github.com/crdbus/crdbus/integration/chaos/rig"
)

const (
	faultsPerRound = 50
	maxGap         = 700 * time.Millisecond
	// lull comes between the main faults of a calm round.
	lull = check.Lull + 200*time.Millisecond

	// Of every spareCycle rounds, those from spareFrom on spare a replica of each role, to watch it age.
	spareCycle, spareFrom = 22, 14
)

// Plan is all that a seed decides.
type Plan struct{ Rounds []Round }

// Round is some faults under traffic. Its two lists of steps are played side by side.
type Round struct {
	Theme       string
	TrafficSeed uint64
	// Calm says that the main faults come one at a time. Otherwise they all overlap.
	Calm bool
	// Spare keeps each role's first replica from being replaced.
	Spare       bool
	Main, Brief []Step
}

// Step is a fault, and the time that passes before it.
type Step struct {
	Gap time.Duration
	rig.Shot
}

// urn has the weight of each kind of fault.
type urn map[history.Fault]int

// theme is a choice of faults. Those of a calm theme are ridden out in any combination, so the
// checkers of calm excuse next to nothing in its rounds.
type theme struct {
	name string
	calm bool
	// A round has mainCount faults from main, up to one from rollouts, and the rest from brief.
	mainCount             int
	main, rollouts, brief urn
}

var (
	apiTrouble      = urn{"api-429": 3, "api-500": 3, rig.APILag: 1, "worker-api-reset": 3, "dispatcher-api-reset": 2, "watcher-api-reset": 2}
	watcherRestarts = urn{"watcher-kill": 2, "watcher-sigterm": 1, "watcher-nats-reset": 2}
	workerRestarts  = urn{"worker-kill": 1, "worker-sigterm": 1}
	rollouts        = urn{"worker-rollout": 1, "worker-rollback": 1}

	delays = theme{
		name: "delays", calm: true, mainCount: 3, rollouts: rollouts,
		main:  urn{"worker-pause": 2, "dispatcher-pause": 2, "api-slow": 2, "api-stall": 1},
		brief: merge(apiTrouble, urn{"watch-compaction": 3, "watcher-pause": 1, "watcher-nats-reset": 2}),
	}
	restarts = theme{
		name: "restarts", calm: true, mainCount: 6, rollouts: rollouts,
		main:  urn{"dispatcher-kill": 3, "dispatcher-sigterm": 2, "dispatcher-nats-reset": 1},
		brief: merge(apiTrouble, watcherRestarts, workerRestarts),
	}
	busTrouble = theme{
		name: "bus", calm: true, mainCount: 4,
		main:  urn{"nats-outage": 2, "nats-restart": 2, "nats-leader-kill": 1, "worker-nats-outage": 1, "worker-nats-reset": 1},
		brief: merge(apiTrouble, watcherRestarts),
	}
	// The outages come in one burst. Were they spread out, no work would run between them, and what
	// they make crdbus do again would hide what the other faults had lost.
	storm = theme{
		name: "storm", mainCount: 6,
		main: urn{
			"worker-long-pause": 3, "worker-nats-partition": 2, "worker-api-partition": 1,
			"dispatcher-long-pause": 2, "dispatcher-nats-partition": 1, "dispatcher-api-partition": 1,
			"watcher-long-pause": 2, "watcher-nats-partition": 1, "watcher-api-partition": 1,
			"nats-nats-partition": 2, "api-restart": 1, "rolling-update": 2,
			history.NATSWiped: 1, history.NATSDiskFull: 1, history.EtcdRestored: 1,
		},
		brief: merge(apiTrouble, watcherRestarts, restarts.main, urn{
			"worker-kill": 3, "worker-sigterm": 2, "worker-nats-reset": 3, "worker-nats-outage": 1,
			"watch-compaction": 3, "nats-leader-kill": 1, "nats-restart": 1,
		}),
	}

	// The bus's turn follows a round that stops few workers, so that it meets reconciles of some age.
	themes = []theme{restarts, delays, busTrouble, storm}
)

func merge(urns ...urn) urn {
	all := urn{}
	for _, u := range urns {
		maps.Copy(all, u)
	}
	return all
}

// planner makes the rounds of one seed.
type planner struct{ random *rand.Rand }

// NewPlan plans a number of faults. It starts with one of each kind, and a longer plan starts as a
// shorter one of the same seed does.
func NewPlan(seed uint64, faults int) (plan Plan) {
	p := planner{rand.New(rand.NewPCG(seed, 0))}
	for tour := p.tour(); faults > 0; {
		var round Round
		if i := len(plan.Rounds); i < len(tour) {
			round = tour[i]
		} else {
			round = p.draw(themes[(i-len(tour))%len(themes)], i%spareCycle >= spareFrom)
		}
		round.Main = round.Main[:min(len(round.Main), faults)]
		round.Brief = round.Brief[:min(len(round.Brief), faults-len(round.Main))]
		plan.Rounds, faults = append(plan.Rounds, round), faults-len(round.Main)-len(round.Brief)
	}
	return plan
}

// tour has each kind of fault once and at its shortest, in the first theme that has it. The faults
// that may lose the timers come apart from the others, so that those are held to P5.
func (p planner) tour() (rounds []Round) {
	taken := map[history.Fault]bool{}
	once := func(u urn, keep func(history.Fault) bool) (steps []Step) {
		for _, name := range slices.Sorted(maps.Keys(u)) {
			if !taken[name] && keep(name) {
				step := p.step(name)
				step.Hold, step.AtLeader = step.Fault.MinHold, true
				steps, taken[name] = append(steps, step), true
			}
		}
		p.random.Shuffle(len(steps), func(i, j int) { steps[i], steps[j] = steps[j], steps[i] })
		return steps
	}
	keepsHeld := func(name history.Fault) bool { return !check.LosesHeld(name) }
	// The rollouts go to the delays, where no worker's death excuses a step back.
	for _, theme := range []theme{delays, restarts, busTrouble, storm} {
		rounds = append(rounds, p.round(theme, once(theme.main, keepsHeld), once(merge(theme.rollouts, theme.brief), keepsHeld)))
	}
	return append(rounds, p.round(storm, once(storm.main, check.LosesHeld), nil))
}

func (p planner) draw(theme theme, spare bool) Round {
	main := p.steps(theme.main, theme.mainCount)
	var brief []Step
	if theme.rollouts != nil && !spare {
		brief = p.steps(theme.rollouts, 1)
	}
	// A rollout comes in the first half, so that it does not prolong the round.
	others := p.steps(theme.brief, faultsPerRound-len(main)-len(brief))
	round := p.round(theme, main, slices.Insert(others, p.random.IntN(len(others)/2), brief...))
	round.Spare = spare
	return round
}

func (p planner) round(theme theme, main, brief []Step) Round {
	for i := 1; theme.calm && i < len(main); i++ {
		main[i].Gap = lull
	}
	return Round{Theme: theme.name, TrafficSeed: p.random.Uint64(), Calm: theme.calm, Main: main, Brief: brief}
}

func (p planner) steps(u urn, count int) (steps []Step) {
	var names []history.Fault
	for _, name := range slices.Sorted(maps.Keys(u)) {
		names = append(names, slices.Repeat([]history.Fault{name}, u[name])...)
	}
	for range count {
		steps = append(steps, p.step(names[p.random.IntN(len(names))]))
	}
	return steps
}

func (p planner) step(name history.Fault) Step {
	fault := rig.Faults[slices.IndexFunc(rig.Faults, func(f rig.Fault) bool { return f.Name == name })]
	return Step{between(p.random, 0, maxGap), rig.Shot{
		Fault: fault, Hold: between(p.random, fault.MinHold, fault.MaxHold), Pick: p.random.IntN(60), AtLeader: p.random.IntN(3) > 0,
	}}
}

func between(random *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(random.Int64N(int64(most-least)+1))
}
