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

// Stored is the content of HELD, or a change to it. In a change, a key whose record is Blank is removed,
// and so is every record of a forgotten controller. Its checkpoints are written last.
type Stored struct {
	Forgotten   []string
	Controllers []ControllerRecord
	Keys        []KeyRecord
	Checkpoints []Checkpoint
}

// Empty reports whether there is nothing in s.
func (s Stored) Empty() bool {
	return len(s.Forgotten)+len(s.Controllers)+len(s.Keys)+len(s.Checkpoints) == 0
}

// Blank reports whether the key neither waits for anything nor follows any object.
func (r *KeyRecord) Blank() bool { return r.State == KeyIdle && len(r.Interests) == 0 }
