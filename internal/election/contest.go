package election

import "k8s.io/apimachinery/pkg/util/sets"

// contest decides whether a standby may replace a dispatcher that it cannot reach, and that may be at
// work on the other side of a split bus. What lets one side take over keeps the other from taking back.
type contest struct {
	// roster has the workers that the leader last knew to be at work.
	roster sets.Set[string]
	// electedElsewhere says that the standby saw the term begin, and has never heard from its leader.
	electedElsewhere bool
	// rosterMayGrow says that this was so recently that the roster may still lack that side's workers.
	rosterMayGrow bool

	// These count the workers that have answered the standby.
	reached, reachedOnRoster int
}

// Count takes note of a worker that the standby reaches.
func (c *contest) Count(worker string) {
	c.reached++
	if c.roster.Has(worker) {
		c.reachedOnRoster++
	}
}

// Enough reports whether the workers here outnumber those that the leader can have.
func (c *contest) Enough() bool {
	switch {
	case c.rosterMayGrow:
		return false
	case len(c.roster) == 0 && !c.electedElsewhere:
		return true
	}
	return c.reached > len(c.roster)-c.reachedOnRoster
}
