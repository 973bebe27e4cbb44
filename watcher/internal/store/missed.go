package store

import (
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

// Missed takes an object that the kind had at a version in a gap. It reports whether the object came and
// went in that gap, unseen. It leaves out one whose name is in use again, since a deletion that followed
// the new object's creation would be taken for that one's.
func (s *Store) Missed(version uint64, object protocol.Object) bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.missed(version, object)
}

// AnnounceIfMissed announces the deletion of an object that is Missed, once. It keeps none of doc's memory.
func (s *Store) AnnounceIfMissed(version uint64, doc document.Document) {
	if !s.Missed(version, doc.Summary()) {
		return
	}
	last := parse(document.Document(strings.Clone(string(doc))))
	s.update(func() {
		if s.missed(version, last.Object) {
			s.deletions.add(last.UID)
			// The store's version may have been published as a position, and this change must follow that.
			s.record(last, parsed{}, s.objects.checksum, origin{version: s.version + 1})
		}
	})
}

// missed needs the lock.
func (s *Store) missed(version uint64, object protocol.Object) bool {
	jumped, found := s.history.gapAround(version)
	return found && !s.broken && object.Version() > jumped.from &&
		s.objects.get(object.String()) == nil && !s.deletions.hasAll([]types.UID{object.UID})
}
