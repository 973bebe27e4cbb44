package election

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
)

// quickTakeover is the longest that a standby needs to be sure that a leader has left the bus.
const quickTakeover = disconnectedProbes * checkInterval

// pair starts a leader and a standby beside three workers, and lets them settle.
func (c *cluster) pair() (leader, standby candidate, term *Term) {
	c.network.placeWorkers(map[string]int{"x": 0, "y": 0, "z": 0})
	leader, standby = c.join("a", faults{}, wiring{}), c.join("b", faults{}, wiring{})
	time.Sleep(time.Minute + time.Millisecond)
	return leader, standby, c.wantTerms(1)
}

func TestAKilledLeaderIsReplacedAtOnce(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		leader, standby, _ := c.pair()
		leader.kill()
		time.Sleep(quickTakeover)
		second := c.wantTerms(2)
		if time.Until(second.PreviousEnds) < validity || len(second.Roster) != 3 {
			t.Errorf("earlier terms end in %v, and the roster is %q", time.Until(second.PreviousEnds), second.Roster)
		}

		standby.kill()
		c.join("its replacement", faults{}, wiring{})
		time.Sleep(quickTakeover)
		c.wantTerms(3)
	})
}

func TestAKilledLeaderIsReplacedAtOnceBehindALaggingWatch(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		leader, standby, term := c.pair()
		standby.client.setFaults(faults{watchLag: 30 * time.Second})
		c.staysCalm(time.Minute+3*time.Second, term)
		leader.kill()
		time.Sleep(quickTakeover)
		c.staysCalm(2*time.Minute, c.wantTerms(2))
	})
}

func TestAReleasedLeaseStillTellsOfATermThatWasCutShort(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		leader, standby, _ := c.pair()
		leader.kill()
		time.Sleep(quickTakeover)
		second := c.wantTerms(2)
		_ = standby.stop()
		c.join("c", faults{}, wiring{})
		if third := c.wantTerms(3); third.PreviousEnds.Before(second.PreviousEnds) {
			t.Errorf("the first term is said to end %v early", second.PreviousEnds.Sub(third.PreviousEnds))
		}
	})
}

func TestASilentLeaderIsReplacedAfterTwoSecondsAndHearsOfIt(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		leader, _, first := c.pair()
		leader.client.setFaults(faults{requestDelay: time.Hour, watchLag: time.Hour})
		leader.port.rewire(wiring{silent: true})
		time.Sleep(2 * time.Second)
		c.wantTerms(1)
		time.Sleep(3 * checkInterval)
		c.wantTerms(2)

		leader.port.rewire(wiring{})
		time.Sleep(announceInterval)
		if c.wantTerms(2); !first.ended() {
			t.Error("the leader has not heard of its successor")
		}
	})
}

func TestALeaderWithoutTheBusKeepsItsTermUnlessAStandbyHasIt(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		leader, standby, term := c.pair()
		leader.port.rewire(wiring{down: true})
		c.staysCalm(1800*time.Millisecond, term) // It moves to another node.
		leader.port.rewire(wiring{})
		c.staysCalm(time.Minute, term)

		leader.port.rewire(wiring{down: true})
		standby.port.rewire(wiring{down: true})
		c.staysCalm(time.Minute, term)
		if got, err := Inspect(t.Context(), leader.client, leaseName); err != nil || !got.Alive || !got.NoBus {
			t.Errorf("an onlooker gets %+v, %v", got, err)
		}
		standby.port.rewire(wiring{})
		c.staysCalm(3*time.Second, term)
		leader.port.rewire(wiring{})
		c.staysCalm(time.Minute, term)

		leader.port.rewire(wiring{down: true})
		time.Sleep(3 * time.Second)
		if c.wantTerms(2); !term.ended() {
			t.Error("the Lease did not tell the leader of its successor")
		}
	})
}

func TestAStandbyBlamesNobodyForItsOwnConnection(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		_, standby, term := c.pair()
		for _, w := range []wiring{{silent: true}, {}, {down: true}, {}, {side: 1}, {}} {
			standby.port.rewire(w)
			c.staysCalm(time.Minute, term)
		}
	})
}

func TestALeaderThatCannotBeProbedKeepsItsLeaseUntilItRunsOut(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		leader := c.join("a", faults{}, wiring{refused: true})
		c.join("b", faults{}, wiring{})
		c.staysCalm(time.Minute, c.wantTerms(1))
		leader.kill()
		time.Sleep(validity)
		c.wantTerms(1)
		time.Sleep(leaseDuration - validity + checkInterval)
		c.wantTerms(2)
	})
}

func TestARecordThatAnEarlierReleaseLeftInTheLeaseIsIgnored(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		leader, _, first := c.pair()
		lease := c.server.get()
		lease.Spec.HolderIdentity, lease.Annotations[epochAnnotation] = new("earlier release"), fmt.Sprint(first.Epoch+1)
		c.put(lease)
		leader.kill()
		time.Sleep(validity)
		c.wantTerms(1)
		time.Sleep(leaseDuration - validity + checkInterval)
		if c.wantTerms(2).RosterKnown {
			t.Error("the roster of the term before last counts as known")
		}
	})
}

func TestALeaderThatDiesWithMostWorkersIsReplacedOnceItsRenewalsAreOverdue(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		leader, _, _ := c.pair()
		c.network.placeWorkers(map[string]int{"x": 0})
		leader.kill()
		time.Sleep(overdueAfter(retryPeriod, 0) + checkInterval)
		c.wantTerms(2)
	})
}

func TestAColdStandbyLetsAWarmOneGoFirst(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		warmth := func(warm bool) func(*Options) {
			return func(o *Options) { o.Warm = func() bool { return warm } }
		}
		leader := c.join("a", faults{}, wiring{})
		c.join("cold", faults{}, wiring{}, warmth(false))
		warm := c.join("warm", faults{requestDelay: 100 * time.Millisecond}, wiring{}, warmth(true))
		time.Sleep(time.Minute)
		_ = leader.stop()
		time.Sleep(time.Minute)
		if c.wantTerms(2); holder(c.server.get()) != "warm" {
			t.Errorf("%q leads", holder(c.server.get()))
		}
		_ = warm.stop()
		c.wantTerms(3)
	})
}

func TestOnASplitBusTheSideWithMostWorkersLeads(t *testing.T) {
	for name, split := range map[string]struct {
		workers map[string]int
		leader  string
	}{
		"the leader is alone":  {map[string]int{"x": 0, "y": 0, "z": 0}, "b"},
		"the leader has one":   {map[string]int{"x": 1, "y": 0, "z": 0}, "b"},
		"the leader has two":   {map[string]int{"x": 1, "y": 1, "z": 0}, "a"},
		"each side has one":    {map[string]int{"x": 1, "y": 0}, "a"},
		"only new workers run": {map[string]int{"new": 0}, "b"},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, c *cluster) {
				leader, _, _ := c.pair()
				c.network.placeWorkers(split.workers)
				leader.port.rewire(wiring{side: 1})
				time.Sleep(5 * time.Minute)
				if got := holder(c.server.get()); got != split.leader || c.countTerms() > 2 {
					t.Errorf("%q leads, after %d terms", got, c.countTerms())
				}
			})
		})
	}
}

// The cluster checks throughout that epochs grow, and that no term outlasts a later one's PreviousEnds.
func TestCandidatesSettleOnTheRightLeaderAfterRandomFaults(t *testing.T) {
	for seed := range uint64(20) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			inBubble(t, func(t *testing.T, c *cluster) {
				random := rand.New(rand.NewPCG(seed, 0))
				candidates := c.disturb(random)

				// The faults end, but the bus stays split and the API server may stay slow.
				workers, latency := randomWorkers(random), time.Duration(random.IntN(3))*2*time.Second
				c.network.placeWorkers(workers)
				for i, candidate := range candidates {
					candidate.port.rewire(wiring{side: i % 2})
					candidate.client.setFaults(faults{requestDelay: latency})
				}
				time.Sleep(6 * leaseDuration)
				leaders := sets.New[int]()
				for i, candidate := range candidates {
					if term := candidate.term.Load(); term != nil {
						leaders.Insert(i)
						c.staysCalm(3*leaseDuration, term, candidates...)
						if reached := len(candidate.port.workers()); 2*reached < len(workers) {
							t.Errorf("the leader reaches %d of %d workers", reached, len(workers))
						}
					}
				}
				if len(leaders) != 1 || c.countTerms() < 3 {
					t.Errorf("candidates %v lead, after %d terms", sets.List(leaders), c.countTerms())
				}
			})
		})
	}
}

// disturb puts three candidates through delays, failures, pauses, splits and restarts.
func (c *cluster) disturb(random *rand.Rand) []candidate {
	upTo := func(limit time.Duration) time.Duration { return time.Duration(random.Int64N(int64(limit))) }
	candidates := make([]candidate, 3)
	for i := range candidates {
		candidates[i] = c.join(fmt.Sprint("first-", i), faults{}, wiring{})
	}
	for step := range 80 {
		i := random.IntN(len(candidates))
		apiFaults := []faults{
			{}, {}, {requestErr: errNetwork}, {replyErr: errNetwork}, {watchLag: upTo(20 * time.Second)},
			{requestDelay: upTo(10 * time.Second)}, {replyDelay: upTo(10 * time.Second)},
		}
		wirings := []wiring{{}, {}, {side: 1}, {down: true}, {silent: true}}
		switch random.IntN(10) {
		case 0:
			if random.IntN(2) == 0 {
				candidates[i].kill()
			}
			_ = candidates[i].stop()
			durations := Durations{LeaseDuration: time.Duration(13+random.IntN(10)) * time.Second}
			candidates[i] = c.join(fmt.Sprint("later-", step), faults{}, wiring{}, func(o *Options) { o.Durations = durations })
		case 1: // To the others, this is a pause.
			candidates[i].client.setFaults(faults{requestDelay: time.Hour, watchLag: 20 * time.Second})
			candidates[i].port.rewire(wiring{silent: true})
		case 2:
			c.network.placeWorkers(randomWorkers(random))
		default:
			candidates[i].client.setFaults(apiFaults[random.IntN(len(apiFaults))])
			candidates[i].port.rewire(wirings[random.IntN(len(wirings))])
		}
		time.Sleep(upTo(6 * time.Second))
	}
	return candidates
}

func randomWorkers(random *rand.Rand) map[string]int {
	sides := map[string]int{}
	for i := range random.IntN(5) {
		sides[fmt.Sprint("worker-", i)] = random.IntN(2)
	}
	return sides
}
