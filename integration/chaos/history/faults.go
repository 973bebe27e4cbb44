package history

// Fault names a kind of fault.
type Fault string

// The faults after which a promise starts afresh.
const (
	NATSWiped    Fault = "nats-wipe"
	NATSDiskFull Fault = "nats-disk-full"
	EtcdRestored Fault = "etcd-restore"
)

// Effects is the set of things that a fault can do to crdbus. The checkers of calm excuse nothing
// for a fault that has none.
type Effects uint

const (
	// Silences keeps leases from being renewed while it lasts.
	Silences Effects = 1 << iota
	// Slows delays the API server's answers. That silences nobody, but it prolongs another fault's silence.
	Slows
	// Disconnects takes workers off NATS.
	Disconnects
	// StopsBus takes everyone off NATS.
	StopsBus
	// Deposes can give the dispatcher's term to another process.
	Deposes
	// StopsStorage makes JetStream unavailable for a while.
	StopsStorage
	// Forgets destroys what the streams or etcd had stored.
	Forgets
	// ExpiresWatches makes the API server refuse to go on from where a watch was.
	ExpiresWatches
)

// Any reports whether e has any of the given effects.
func (e Effects) Any(of Effects) bool { return e&of != 0 }
