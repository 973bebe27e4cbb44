package protocol

import (
	"slices"
	"time"
)

// RosterEntry is what the dispatchers' Lease says of one worker, so that a new leader can tell which
// keys the worker may hold. A dispatcher grants and renews only what a stored entry allows.
type RosterEntry struct {
	Worker string `json:"worker"`
	// Controllers names, in order, those whose keys the worker may hold. It is empty if they are too
	// many to name, and then stands for all.
	Controllers []string `json:"controllers,omitempty"`
	// Lease is the longest of their leases.
	Lease time.Duration `json:"lease"`
	// Sealed says that the worker holds at most Leases, and that nobody renews them. A leader seals the
	// entry of a worker that has gone silent, and every entry when it steps down.
	Sealed bool        `json:"sealed,omitempty"`
	Leases []HeldLease `json:"leases,omitempty"`
}

// Covers reports whether the worker may hold keys of a controller.
func (e *RosterEntry) Covers(controller string) bool {
	_, named := slices.BinarySearch(e.Controllers, controller)
	return named || len(e.Controllers) == 0
}

// DecodeRoster reads the entries of a roster, each of which Encode wrote.
func DecodeRoster(roster []string) ([]RosterEntry, error) {
	entries := make([]RosterEntry, len(roster))
	for i, text := range roster {
		var err error
		if entries[i], err = Decode[RosterEntry]([]byte(text)); err != nil {
			return nil, err
		}
	}
	return entries, nil
}

// RosterWorkers gives the workers that were at work as far as a roster's leader knew. It gives none if
// the roster cannot be read.
func RosterWorkers(roster []string) (workers []string) {
	entries, _ := DecodeRoster(roster)
	for _, entry := range entries {
		if !entry.Sealed {
			workers = append(workers, entry.Worker)
		}
	}
	return workers
}
