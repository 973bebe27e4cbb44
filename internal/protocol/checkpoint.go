package protocol

import (
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// Checkpoint is what lets a new dispatcher carry on with a controller without a resync. Every key that
// a change up to the positions woke has been reconciled, is in Owed, or has a KeyRecord.
type Checkpoint struct {
	Controller string `json:"controller"`
	// Builds has the digests of the controller's builds, oldest first.
	Builds []string `json:"builds"`
	// DeclaredAt has each build's earliest declaration, by digest. The worker that made it may have left.
	DeclaredAt map[string]time.Time `json:"declaredAt,omitempty"`
	// Sources leaves out those whose kinds have not been served. Followed has the kinds that keys follow.
	Sources  []SourcePosition `json:"sources,omitempty"`
	Followed []KindPosition   `json:"followed,omitempty"`
	// ResyncedAt is when the last resync began.
	ResyncedAt time.Time `json:"resyncedAt,omitzero"`
	// Singleton names the replica that has been shown every object, if the controller is a singleton.
	Singleton string `json:"singleton,omitempty"`
	// Owed is stored compressed, and in messages of its own if it is large.
	Owed []OwedKey `json:"-"`
}

// Repeats reports whether a checkpoint says the same as another, apart from its owed keys. With
// anyVersion set, a position's version counts only in whether it is known.
func (c *Checkpoint) Repeats(other *Checkpoint, anyVersion bool) bool {
	sameKind := func(p, q KindPosition) bool {
		if anyVersion {
			p.Version, q.Version = min(p.Version, 1), min(q.Version, 1)
			p.Checksum, q.Checksum = 0, 0
		}
		return p == q
	}
	sameSource := func(p, q SourcePosition) bool {
		return sameKind(p.KindPosition, q.KindPosition) && p.SourceState == q.SourceState && slices.Equal(p.Missing, q.Missing)
	}
	return slices.Equal(c.Builds, other.Builds) && maps.EqualFunc(c.DeclaredAt, other.DeclaredAt, time.Time.Equal) &&
		c.ResyncedAt.Equal(other.ResyncedAt) && c.Singleton == other.Singleton &&
		slices.EqualFunc(c.Sources, other.Sources, sameSource) && slices.EqualFunc(c.Followed, other.Followed, sameKind)
}

// KindPosition says how far a kind's changes have been turned into keys.
type KindPosition struct {
	Ref Ref `json:"ref"`
	// UID is that of the kind's CRD.
	UID types.UID `json:"uid,omitempty"`
	// Version is a resourceVersion, or zero if none is known. Checksum is the kind's at that version.
	Version  uint64   `json:"version,omitempty"`
	Checksum Checksum `json:"checksum,omitempty"`
}

// SourcePosition is the position of one source of one build.
type SourcePosition struct {
	KindPosition
	SourceState
	// Missing lists the absent kinds that the source's Go code has tried to read.
	Missing []Ref `json:"missing,omitempty"`
}

// SourceState names a source, and says which scans it needs.
type SourceState struct {
	Digest string `json:"digest"`
	// Route is the source's place among those that the dispatcher keeps for the build.
	Route int  `json:"route"`
	Role  Role `json:"role"`
	// ClaimPath is the field that the changes since Version are known to carry.
	ClaimPath string `json:"claimPath,omitempty"`
	// Resync says that the source has yet to finish its part of a resync, and Sweep that it has yet to
	// look for objects that went unnoticed.
	Resync bool `json:"resync,omitempty"`
	Sweep  bool `json:"sweep,omitempty"`
	// Yields says that the source's Go code has asked for a key.
	Yields bool `json:"yields,omitempty"`
}

// OwedKey is a key that was queued or running, or whose record was yet to be written.
type OwedKey struct {
	Key
	Urgent  bool     `json:"urgent,omitempty"`
	Gone    bool     `json:"gone,omitempty"`
	Claimed *Claimed `json:"claimed,omitempty"`
	// UID is set if the key's record is about an earlier object of the same name.
	UID types.UID `json:"uid,omitempty"`
	// Run is set if the key is owed nothing but the end of the run that has this lease.
	Run *Token `json:"run,omitempty"`
}
