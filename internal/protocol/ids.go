package protocol

import "cmp"

// serial numbers something that a leader issues. Count rises within a term, and the epoch from one
// term to the next, so serials stay ordered through a change of leader.
type serial struct {
	Epoch uint64 `json:"epoch"`
	Count uint64 `json:"count"`
}

func (s serial) compare(other serial) int {
	return cmp.Or(cmp.Compare(s.Epoch, other.Epoch), cmp.Compare(s.Count, other.Count))
}

// Token names one lease. The dispatcher issues it.
type Token serial

// Compare orders tokens by when they were issued.
func (t Token) Compare(other Token) int { return serial(t).compare(serial(other)) }

// Fence stands for every write that was made before the dispatcher issued it. It covers the writes
// that left no Mark: before the watcher answers a read that carries a fence, it checks its copy of
// the kind against the API server.
type Fence serial

// Compare orders fences by when they were issued. A later fence covers all earlier ones.
func (f Fence) Compare(other Fence) int { return serial(f).compare(serial(other)) }

// Later gives the fence that covers both.
func (f Fence) Later(other Fence) Fence {
	if other.Compare(f) > 0 {
		return other
	}
	return f
}

// WatchID names one watch of one kind. The watcher issues it, and numbers that watch's events.
type WatchID serial

// Compare orders watches by when they were started.
func (w WatchID) Compare(other WatchID) int { return serial(w).compare(serial(other)) }

// CatalogRevision says how far a copy of the catalog has come: a watcher's epoch, and the count of changes within it.
type CatalogRevision serial

// Compare orders revisions from old to new.
func (r CatalogRevision) Compare(other CatalogRevision) int { return serial(r).compare(serial(other)) }

// DemandID names one Demand. The dispatcher issues it.
type DemandID serial

// Compare orders demands from old to new.
func (d DemandID) Compare(other DemandID) int { return serial(d).compare(serial(other)) }
