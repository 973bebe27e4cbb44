package protocol

import "time"

// ControllerRecord is what HELD remembers of a controller.
type ControllerRecord struct {
	Controller
	// ClaimedSince decides between overlapping claims: the older one stands.
	ClaimedSince time.Time `json:"claimedSince,omitzero"`
	// Finalizers are those that were declared, and those that were learned from reports.
	Finalizers []string `json:"finalizers,omitempty"`
}

// Handover is every lease that a dispatcher held when it stepped down.
type Handover struct {
	Epoch  uint64        `json:"epoch"`
	Leases []HandedLease `json:"leases,omitempty"`
	// Singletons gives the worker that runs each singleton group.
	Singletons map[string]string `json:"singletons,omitempty"`
	// Sufficient says that Retrying has every key in back-off, so the successor can start work before it
	// has read HELD.
	Sufficient bool        `json:"sufficient,omitempty"`
	Retrying   []KeyRecord `json:"retrying,omitempty"`
}

// HandedLease is a lease with its holder.
type HandedLease struct {
	Lease
	Worker string        `json:"worker"`
	Length time.Duration `json:"length"`
}

// Stored is the content of HELD, or a change to it. In a change, an idle key is removed, and so is
// every record of a forgotten controller.
type Stored struct {
	Forgotten   []string
	Controllers []ControllerRecord
	Keys        []KeyRecord
}

// Empty reports whether there is nothing in s.
func (s Stored) Empty() bool { return len(s.Forgotten)+len(s.Controllers)+len(s.Keys) == 0 }
