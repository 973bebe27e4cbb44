package store

import (
	"slices"
	"strings"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

// objectsPerLock bounds the work that a list does at a time, so that reads go on meanwhile.
const objectsPerLock = 100

// List is one page of a list, all of whose pages show the kind at one resourceVersion.
type List struct {
	Objects []document.Document
	// Continued says that other pages came before this one, and More that others follow it.
	Continued, More bool
	// Version is zero if Unordered is set, which says that the list's resourceVersion is no number.
	Version   uint64
	Unordered bool
	// Since, unless zero, is a position that the first list was too late for. The objects that are
	// newer are announced.
	Since uint64
	// Fence was issued before the list started, so the list has every write that it stands for.
	Fence protocol.Fence
	// Schema is the number, as given to ExpectSchema, of the last schema change that had surely
	// taken effect when the list started, or zero.
	Schema uint64
}

// listProgress is what a store remembers of the pages that it has taken of one list.
type listProgress struct {
	keys map[string]struct{}
	// newest is the highest resourceVersion of their objects.
	newest uint64
}

// Replace makes the store equal to a list, page by page, and announces the differences. The store's
// version, fence and schema move only with the last page, so reads can be answered meanwhile. Once
// it has a page, the store must be given a whole list before it takes a watch's events again.
func (s *Store) Replace(page List) {
	s.update(func() {
		if !page.Continued {
			s.startList(page)
		}
	})
	for docs := range slices.Chunk(page.Objects, objectsPerLock) {
		s.update(func() {
			for _, doc := range docs {
				s.takeListed(doc, page)
			}
		})
	}
	if page.More {
		return
	}
	for objects := range slices.Chunk(s.unlisted(), objectsPerLock) {
		s.update(func() {
			for _, o := range objects {
				s.remove(o, o.doc, origin{version: page.Version, quiet: !s.announcing})
			}
		})
	}
	s.update(func() { s.finishList(page) })
}

// Intern returns a document that equals doc and shares no memory with it. If the object is stored
// unchanged, that is the stored one, so listing a kind again makes no second copy of it.
func (s *Store) Intern(doc document.Document) document.Document {
	if s.Len() > 0 {
		key := doc.Summary().String()
		s.mu.RLock()
		stored := s.objects.get(key)
		s.mu.RUnlock()
		if stored != nil && stored.doc == doc {
			return stored.doc
		}
	}
	return document.Document(strings.Clone(string(doc)))
}

// Restored says that etcd was restored from a backup, so that resourceVersions now mean something
// else. The store answers no read until it has been listed again. It announces that list's
// differences, and then skips a number.
func (s *Store) Restored() { s.update(s.restored) }

// unlisted finds the objects that the list did not have.
func (s *Store) unlisted() (gone []*object) {
	s.mu.Lock()
	objects, listed := s.objects.byKey.snapshot(), s.listed.keys
	s.mu.Unlock()
	for o := range objects.all() {
		if _, kept := listed[o.key]; !kept {
			gone = append(gone, o)
		}
	}
	return gone
}

// The functions below need the lock.

func (s *Store) startList(first List) {
	s.listed = listProgress{keys: make(map[string]struct{}, s.objects.len())}
	if first.Unordered {
		s.giveUpOrder()
	}
	if first.Version < s.version {
		s.restored()
	}
}

func (s *Store) takeListed(doc document.Document, page List) {
	summary := doc.Summary()
	version := s.versionOf(summary)
	s.listed.newest = max(s.listed.newest, version)
	key := summary.String()
	old := s.objects.get(key)
	sameVersion := old != nil && (old.doc == doc || isSameVersion(old.doc.Summary(), summary))

	// The text of a built-in object can differ between a list and a watch. That is a change only
	// if one resourceVersion may stand for two contents.
	if sameVersion && (old.doc == doc || (!s.custom && !s.broken && summary.ResourceVersion != "")) {
		s.listed.keys[old.key] = struct{}{}
		return
	}
	if !sameVersion && version != 0 && version <= s.version {
		// The store had every change up to that version, and this was not among them.
		s.restored()
	}
	from := origin{version: version, quiet: !s.announcing}
	if sameVersion {
		from.version = page.Version // A new schema has changed the content, at no version of its own.
	}
	if page.Since != 0 {
		from.quiet = version <= page.Since
	}
	if from.quiet {
		s.history.raiseFloor(version)
	}
	s.put(old, summary, doc, from)
	s.listed.keys[key] = struct{}{}
}

func isSameVersion(a, b protocol.Object) bool {
	return a.ResourceVersion == b.ResourceVersion && a.UID == b.UID
}

func (s *Store) finishList(last List) {
	if s.broken {
		s.broken = false
		s.history.addBreak(last.Version, s.objects.checksum, s.listed.newest)
	}
	s.history.addGap(gap{from: s.version, to: last.Version, checksumFrom: s.checksum, checksumTo: s.objects.checksum})
	s.checksum = s.objects.checksum
	if !s.unordered {
		s.version = last.Version
	}
	s.fence = s.fence.Later(last.Fence)
	s.listedSchema = max(s.listedSchema, last.Schema)
	s.announcing = true
	s.relisting = false
	s.unconfirmed = false
	s.listed = listProgress{}
}

// restored forgets all that rests on resourceVersions.
func (s *Store) restored() {
	if s.state == serving {
		s.state = filling
	}
	if !s.broken {
		s.history.restoredAfter = new(s.history.sequence())
	}
	s.broken = true
	s.version = 0
	s.deletions = deletions{}
}
