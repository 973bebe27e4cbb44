package chaos

import (
	"math/rand/v2"
	"slices"
	"time"

	"github.com/crdbus/crdbus/integration/chaos/check"
	"github.com/crdbus/crdbus/integration/chaos/rig"
)

const (
	faultsPerRound = 50
	maxBurst       = 8
	maxGap         = 900 * time.Millisecond
)

// Plan is all that a seed decides.
type Plan struct{ Rounds []Round }

// Round is some faults under traffic.
type Round struct {
	TrafficSeed uint64
	Steps       []Step
}

// Step is a fault, and the time that passes before it.
type Step struct {
	Gap time.Duration
	rig.Shot
}

// NewPlan plans a number of faults. It starts with one of each kind, and a longer plan starts as a
// shorter one of the same seed does.
func NewPlan(seed uint64, faults int) (plan Plan) {
	random := rand.New(rand.NewPCG(seed, 0))
	add := func(kinds []rig.Fault) {
		round := Round{TrafficSeed: random.Uint64()}
		for _, fault := range kinds {
			round.Steps = append(round.Steps, Step{between(random, 0, maxGap), rig.Shot{
				Fault: fault, Hold: between(random, fault.MinHold, fault.MaxHold), Pick: random.IntN(60), AtLeader: random.IntN(3) > 0,
			}})
		}
		if round.Steps = round.Steps[:min(len(kinds), faults)]; faults > 0 {
			plan.Rounds, faults = append(plan.Rounds, round), faults-len(round.Steps)
		}
	}

	// Faults that may lose the timers come apart from the others, so that those are held to P5.
	var keeping, losing []rig.Fault
	for _, i := range random.Perm(len(rig.Faults)) {
		if fault := rig.Faults[i]; check.LosesHeld(fault.Name) {
			losing = append(losing, fault)
		} else {
			keeping = append(keeping, fault)
		}
	}
	add(keeping)
	add(losing)
	for faults > 0 {
		add(draw(random))
	}
	return plan
}

// draw gives a round its own half of the brief faults, and one burst of outages. Were outages spread
// out, no work would run between them, and their resyncs would hide what the other faults had lost.
func draw(random *rand.Rand) []rig.Fault {
	var brief, outages []rig.Fault
	for _, i := range random.Perm(len(rig.Faults)) {
		if fault := rig.Faults[i]; fault.Outage {
			outages = append(outages, fault)
		} else {
			brief = append(brief, fault)
		}
	}
	burst := drawByWeight(random, outages, random.IntN(maxBurst+1))
	drawn := drawByWeight(random, brief[:len(brief)/2+1], faultsPerRound-len(burst))
	return slices.Insert(drawn, random.IntN(len(drawn)+1), burst...)
}

func drawByWeight(random *rand.Rand, kinds []rig.Fault, count int) (drawn []rig.Fault) {
	var urn []rig.Fault
	for i := range kinds {
		urn = append(urn, slices.Repeat(kinds[i:i+1], kinds[i].Weight)...)
	}
	for range count {
		drawn = append(drawn, urn[random.IntN(len(urn))])
	}
	return drawn
}

func between(random *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(random.Int64N(int64(most-least)+1))
}
