package protocol

import "fmt"

// KeysRequest asks for the next page of a watch's objects, without bodies or labels.
type KeysRequest struct {
	Watch WatchID `json:"watch"`
	After string  `json:"after,omitempty"`
	// Keys, if set, asks for just those of these objects that exist, as one page.
	Keys []Key `json:"keys,omitempty"`
}

// KeysPage answers a KeysRequest.
type KeysPage struct {
	Refused bool     `json:"refused,omitempty"`
	Objects []Object `json:"objects,omitempty"`
	Next    string   `json:"next,omitempty"`
}

// Checksum stands for the keys and resourceVersions of all of a kind's objects, and is the same in every
// process. It goes with each position, because a restore of etcd gives old resourceVersions a new meaning.
// It is the sum of a hash of each object, so it follows a change at no cost.
type Checksum uint32

// HistoryRequest asks for the changes of a watch that follow both a sequence and a resourceVersion.
//
// To fill a gap in the events, give the last sequence and no version. To go on from a position that
// was reached with another watch, give it as AfterVersion and AfterChecksum, until a page has a Version.
type HistoryRequest struct {
	Watch         WatchID  `json:"watch"`
	AfterSequence uint64   `json:"afterSequence,omitempty"`
	AfterVersion  uint64   `json:"afterVersion,omitempty"`
	AfterChecksum Checksum `json:"afterChecksum,omitempty"`
}

// History answers a HistoryRequest with a page of events, in order.
type History struct {
	// Refused says that the watcher cannot tell yet what follows the position, as when it lags behind the
	// watcher that gave it. The request must be repeated, so a Watcher gives an error for such a page.
	Refused bool `json:"refused,omitempty"`
	// Expired says that only a resync can tell what changed: the history does not reach back so far,
	// the kind's resourceVersions are not numbers, or etcd was restored. The asker goes on from
	// Sequence and Version, even if that is below its position. What follows may still tell of deletions.
	Expired bool `json:"expired,omitempty"`
	// DeletionsMissed says that the watch did not see the kind as it was at AfterVersion. The events
	// name every existing object that has changed since, but may lack deletions, and former owners and labels.
	DeletionsMissed bool    `json:"deletionsMissed,omitempty"`
	Events          []Event `json:"events,omitempty"`
	// Sequence is the AfterSequence of the next request. Every change up to Version, unless that is
	// zero, has a sequence no higher. Checksum is the kind's at Version.
	Sequence uint64   `json:"sequence"`
	Version  uint64   `json:"version,omitempty"`
	Checksum Checksum `json:"checksum,omitempty"`
	// More says that the watch has come further than Sequence.
	More bool `json:"more,omitempty"`
}

// ChangesRequest asks for the same changes as a HistoryRequest, with their bodies.
type ChangesRequest struct {
	Watch WatchID `json:"watch"`
	// After is a sequence.
	After         uint64   `json:"after"`
	AfterVersion  uint64   `json:"afterVersion,omitempty"`
	AfterChecksum Checksum `json:"afterChecksum,omitempty"`
	Share         Share    `json:"share,omitzero"`
}

// Changes is the first part of the reply to a ChangesRequest. Two bodies follow it for each change,
// the old and the new. The old is empty for a creation, and the new for a deletion.
//
// Bodies are kept for less long than events. A change that has lost them is given as the creation of
// the object as it is now. A deletion, or an old state that was routed differently, is then given as an
// outline: the object's identity, labels, owner, finalizers and claimed fields, and nothing else.
type Changes struct {
	// These are as in History.
	Refused         bool     `json:"refused,omitempty"`
	Expired         bool     `json:"expired,omitempty"`
	DeletionsMissed bool     `json:"deletionsMissed,omitempty"`
	Version         uint64   `json:"version,omitempty"`
	Checksum        Checksum `json:"checksum,omitempty"`
	// Outlines has the index of each change whose old body is an outline.
	Outlines []int `json:"outlines,omitempty"`
	// Repeats has, for each body that Pack left out, its index and that of the earlier one that it equals.
	Repeats [][2]int `json:"repeats,omitempty"`
	// Through is the sequence up to which the reply has every change of the share.
	Through uint64 `json:"through"`
	// Traces has the trace context of each change.
	Traces []string `json:"traceparents,omitempty"`
}

// Pack empties each old body that is an earlier change's new one, so that it is sent once.
func (c *Changes) Pack(bodies []string) {
	newBodies := map[string]int{}
	for old := 0; old+1 < len(bodies); old += 2 {
		if earlier, found := newBodies[bodies[old]]; found && bodies[old] != "" {
			bodies[old] = ""
			c.Repeats = append(c.Repeats, [2]int{old, earlier})
		}
		newBodies[bodies[old+1]] = old + 1
	}
}

// Unpack undoes Pack, and checks that each change has its two bodies.
func (c *Changes) Unpack(bodies []string) error {
	if len(bodies) != 2*len(c.Traces) {
		return fmt.Errorf("%w: changes and their bodies do not pair up", ErrMalformed)
	}
	for _, repeat := range c.Repeats {
		old, earlier := repeat[0], repeat[1]
		if earlier < 0 || earlier >= old || old >= len(bodies) {
			return fmt.Errorf("%w: body %d cannot repeat body %d", ErrMalformed, old, earlier)
		}
		bodies[old] = bodies[earlier]
	}
	return nil
}
