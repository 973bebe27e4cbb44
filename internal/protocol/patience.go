package protocol

import "time"

// These say when a dispatcher gives a silent worker's keys to another. Workers follow the same rules,
// to cancel their reconciles before that.
const (
	// Patience is how long a worker that is still connected may be silent. It is as long as a
	// controller-runtime standby waits for a silent leader.
	Patience = 15 * time.Second
	// longestDisconnection leaves a second of Patience for starting the key elsewhere.
	longestDisconnection = 14 * time.Second
)

// KeptIfSilent is how long after its last heartbeat a worker keeps a lease of this length, while it is
// connected to NATS.
func KeptIfSilent(length time.Duration) time.Duration { return max(length, Patience) }

// KeptIfDisconnected is the same for a worker whose connection has closed. It has probably died, but
// may only be cut off, and the longer a reconcile has run the more is lost by cancelling it. So the
// lease is kept for as long again as the age that the last heartbeat gave it.
func KeptIfDisconnected(length, age time.Duration) time.Duration {
	return max(length, min(age, longestDisconnection))
}
