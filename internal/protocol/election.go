package protocol

import (
	"context"
	"errors"
)

// ErrProbesRefused says that the bus's permissions do not allow the subjects of an election.
var ErrProbesRefused = errors.New("NATS refuses the election's subjects")

// Presence is what the bus says of a candidate that was probed.
type Presence int

const (
	// Silent is a candidate that seems to be connected, and has not answered since the last probe.
	Silent Presence = iota
	// Answered is one that has.
	Answered
	// Disconnected is one for which NATS has no subscriber. It has died, is reconnecting, or is on the
	// other side of a split bus.
	Disconnected
)

// Announcement is what a candidate tells all the others of its role.
type Announcement struct {
	// Epoch is that of the sender's term. It is zero from a standby that is warm, that is, ready to lead.
	Epoch uint64 `json:"epoch,omitempty"`
}

// Tally counts the workers that answer a roll call, which ends as soon as they are enough.
type Tally interface {
	Count(worker string)
	Enough() bool
}

// Candidate is one watcher's or dispatcher's place on the bus during an election.
type Candidate interface {
	// Serve answers probes and passes on announcements until ctx ends, and then leaves the bus.
	Serve(_ context.Context, hear func(Announcement))
	Announce(Announcement)
	// Echo sends the candidate a message of its own, and returns once Serve has handled that and all that
	// came before. It fails with ErrBusDown or ErrProbesRefused.
	Echo(context.Context) error
	// Probe asks another candidate for a sign of life. It includes an Echo, so that a fault of the
	// asker's own connection is an error and never looks like the other's silence.
	Probe(_ context.Context, other string) (Presence, error)
	// ReachesWork reports whether a leader here would have someone to work with. A watcher needs the
	// leading dispatcher. A dispatcher needs the workers that answer to be enough.
	ReachesWork(_ context.Context, workers Tally) bool

	Connected() bool
	// Reconnects is zero until the connection has been found down.
	Reconnects() uint64
	// Changed is closed when the connection next goes up or down.
	Changed() <-chan struct{}
}
