package queue

import (
	"fmt"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
)

// A worker's death counts against every key that it was running, since any of them may be the cause.
const (
	// suspectDeaths makes a key a suspect. One death does not: workers are killed for many reasons, and
	// their keys should resume together.
	suspectDeaths = 2
	// killerDeaths shows that the key is the cause, because its last run had no other suspect beside it.
	killerDeaths = 3
	// Each further try of such a key costs a worker, so its back-off is far longer than a failure's.
	minKillerBackoff = 2 * time.Minute
	maxKillerBackoff = time.Hour
)

func (e *entry) kills() bool { return e.deaths >= killerDeaths }

// Suspect reports whether a key must not share a worker with another suspect.
func (q *Queue) Suspect(key protocol.Key) bool {
	e := q.entries[key]
	return e != nil && e.deaths >= suspectDeaths
}

// countDeath follows the back-off of a run whose worker died.
func (e *entry) countDeath(now time.Time) {
	e.deaths++
	if !e.kills() {
		return
	}
	e.lastError = fmt.Sprintf("it kills its worker: %d have died while running it", e.deaths)
	if !e.run.edited {
		e.dirty, e.timerAt = false, time.Time{}
		e.retryAt = now.Add(retry.Doubling(minKillerBackoff, maxKillerBackoff, e.deaths-killerDeaths+1))
	}
}

// keptBack reports whether a wake-up must leave a key in its back-off, because another run would
// probably cost another worker. Only an edit or a deletion is worth that risk. If the kind has no
// generation, any change to the object may be an edit.
func (e *entry) keptBack(wake protocol.Wake) bool {
	mayBeEdit := wake.UID != "" && wake.Generation == 0 && !wake.Resync
	return e.kills() && !e.retryAt.IsZero() && !e.run.edited && !mayBeEdit
}

// Killers lists, in order, the keys that have been found to kill their workers.
func (q *Queue) Killers() (keys []protocol.Key) {
	killers := entrySet{}
	for e := range q.failing {
		if e.kills() {
			killers[e] = struct{}{}
		}
	}
	for _, e := range killers.inKeyOrder() {
		keys = append(keys, e.key)
	}
	return keys
}
