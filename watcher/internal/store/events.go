package store

import (
	"maps"
	"slices"
	"strings"
	"time"
	"unique"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

// origin says how the store learned of a change.
type origin struct {
	// version and watched are as in a change.
	version uint64
	watched bool
	// quiet says that the change only fills the store, and makes no event.
	quiet bool
}

// The functions below need the lock.

// put stores doc in place of old, which is nil if the key is new.
func (s *Store) put(old *object, summary protocol.Object, doc document.Document, from origin) {
	summary.Labels = doc.Labels()
	before, after := parsed{}, parsed{doc, summary}
	if old != nil {
		before = parse(old.doc)
	}
	if old != nil && before.UID != after.UID {
		// Another object has taken the name, so the old one was deleted.
		s.remove(old, old.doc, origin{version: from.version, quiet: from.quiet})
		old, before = nil, parsed{}
	}
	checksumBefore := s.objects.checksum
	if old != nil {
		s.objects.vacate(old, before.tags(), after)
	}
	s.objects.add(after)
	s.record(before, after, checksumBefore, from)
}

func (s *Store) remove(o *object, lastDoc document.Document, from origin) {
	checksumBefore := s.objects.checksum
	s.objects.remove(o, parse(o.doc).tags())
	last := parse(lastDoc)
	s.deletions.add(last.UID)
	s.record(last, parsed{}, checksumBefore, from)
}

// record numbers a change, announces it and adds it to the history. The side of the change on
// which the object does not exist is empty.
func (s *Store) record(before, after parsed, checksumBefore protocol.Checksum, from origin) {
	if from.quiet {
		return
	}
	event := protocol.Event{KindID: s.kind, Sequence: s.history.sequence() + 1}
	if from.watched {
		event.Through, event.Checksum = from.version, s.objects.checksum
	}
	last := after
	switch {
	case before.doc == "":
		event.Type = protocol.Added
	case after.doc == "":
		event.Type = protocol.Deleted
		last = before
	default:
		event.Type = protocol.Modified
	}
	event.Object = last.withFields(s.outliner.Paths())
	entry := change{
		eventType: event.Type, at: time.Now(), version: from.version, watched: from.watched,
		checksumBefore: checksumBefore, checksum: s.objects.checksum,
		resourceVersion: strings.Clone(event.Object.ResourceVersion), generation: event.Object.Generation,
		outliner: s.outliner, outline: unique.Make(s.outliner.Outline(last.doc)),
	}
	if event.Type == protocol.Modified {
		if old := before.withFields(s.outliner.Paths()); !routedAlike(old, event.Object) {
			event.Old = &old
			entry.oldOutline = unique.Make(s.outliner.Outline(before.doc))
		}
		event.StatusOnly = event.Old == nil && sameSpecAndAnnotations(before, after)
	}
	kept := bodies{sequence: event.Sequence, at: entry.at, before: before.doc, after: after.doc, trace: s.announce(event, last.doc)}
	s.history.add(entry)
	s.recentBodies.add(kept)
	if event.Type == protocol.Deleted {
		s.lastBodies.add(kept)
	}
}

func describe(doc document.Document, paths []string) protocol.Object {
	summary := doc.Summary(paths...)
	summary.Labels = doc.Labels()
	return summary
}

// sameSpecAndAnnotations is false for a kind without generations, whose edits look like any other change.
func sameSpecAndAnnotations(a, b parsed) bool {
	return a.Generation != 0 && a.Generation == b.Generation && a.Deleting == b.Deleting && a.doc.SameAnnotations(b.doc)
}

// routedAlike reports whether two versions of an object agree in all that routing looks at.
func routedAlike(a, b protocol.Object) bool {
	return a.Owner == b.Owner && maps.Equal(a.Labels, b.Labels) && maps.Equal(a.Fields, b.Fields) &&
		slices.Equal(a.Finalizers, b.Finalizers)
}
