package store

import (
	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	eventsPerReply  = 1000
	changesPerReply = 256
	bytesPerReply   = 4 << 20
)

// History returns the next events that follow a cursor, without their epoch and watch. Like Changes, it
// goes on answering after Stop, so that a kind's last deletions can be routed.
func (s *Store) History(from Cursor) protocol.History {
	var changes []change
	var sequences []uint64
	size := 0
	s.mu.RLock()
	page := s.walk(from, func(sequence uint64, c *change) bool {
		changes = append(changes, *c)
		sequences = append(sequences, sequence)
		size += c.size()
		return len(changes) < eventsPerReply && size < bytesPerReply
	})
	s.mu.RUnlock()
	for i := range changes {
		page.Events = append(page.Events, changes[i].event(s.kind, sequences[i]))
	}
	return page
}

// Changes returns the same changes as History, or a share of them, each as an old and a new body.
func (s *Store) Changes(from Cursor, share protocol.Share) (protocol.Changes, []string) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	reply := changesReply{current: map[*object]bool{}}
	page := s.walk(from, func(sequence uint64, c *change) bool {
		if !share.Whole() && !share.Has(c.outline.Value().Summary().Key) {
			return !share.EndsBy(sequence)
		}
		if kept, ok := s.bodiesOf(sequence); ok {
			reply.add(kept)
		} else {
			reply.addWithoutBodies(c, &s.objects)
		}
		reply.changes++
		return reply.changes < changesPerReply && reply.bytes < bytesPerReply && !share.EndsBy(sequence)
	})
	return protocol.Changes{
		Refused: page.Refused, Expired: page.Expired, DeletionsMissed: page.DeletionsMissed,
		Through: page.Sequence, Version: page.Version, Checksum: page.Checksum, Traces: reply.traces, Outlines: reply.outlines,
	}, reply.bodies
}

// The methods of Store below need the lock.

// walk gives take the changes that follow a cursor, until it wants no more or a break comes. It
// returns a page that says how far that was, and has no events.
func (s *Store) walk(from Cursor, take func(sequence uint64, _ *change) (more bool)) protocol.History {
	page := protocol.History{Sequence: s.history.sequence(), Version: s.version, Checksum: s.checksum}
	verdict, version := s.judge(from)
	switch verdict {
	case ahead:
		return protocol.History{Refused: true}
	case foreign:
		return protocol.History{Expired: true, Sequence: s.history.rewind(from.Position.Version)}
	case tooOld:
		page.Expired = true
		return page
	case exact, inGap:
		page.DeletionsMissed = verdict == inGap
	}
	if version != 0 {
		from.Sequence = max(from.Sequence, s.history.lastBreak)
	}
	var through change
	full := false
	for sequence, c := range s.history.after(from.Sequence, version) {
		if c.isBreak() && sequence == from.Sequence+1 {
			return protocol.History{Expired: true, Sequence: sequence, Version: c.version, Checksum: c.checksum}
		}
		if full || c.isBreak() {
			page.Sequence, page.Version, page.Checksum = sequence-1, through.version, through.checksum
			page.More = true
			break
		}
		if c.watched {
			through = *c
		}
		full = !take(sequence, c)
	}
	return page
}

func (s *Store) bodiesOf(sequence uint64) (bodies, bool) {
	if kept, ok := s.recentBodies.find(sequence); ok {
		return kept, true
	}
	return s.lastBodies.find(sequence)
}

// event makes the change's event again.
func (c *change) event(kind protocol.KindID, sequence uint64) protocol.Event {
	event := protocol.Event{Type: c.eventType, KindID: kind, Sequence: sequence, Object: describe(c.outline.Value(), c.outliner.Paths())}
	event.Object.ResourceVersion = c.resourceVersion
	event.Object.Generation = c.generation
	if c.watched {
		event.Through, event.Checksum = c.version, c.checksum
	}
	if c.hasOld() {
		event.Old = new(describe(c.oldOutline.Value(), c.outliner.Paths()))
	}
	return event
}

// changesReply collects the answer to Changes.
type changesReply struct {
	bodies, traces []string
	outlines       []int
	// current holds the objects that have been given as created, which need not be given twice.
	current        map[*object]bool
	changes, bytes int
}

func (r *changesReply) add(b bodies) {
	r.bodies = append(r.bodies, string(b.before), string(b.after))
	r.traces = append(r.traces, b.trace)
	r.bytes += b.size()
}

func (r *changesReply) addOutline(outline, after document.Document) {
	r.outlines = append(r.outlines, len(r.traces))
	r.add(bodies{before: outline, after: after})
}

// addWithoutBodies gives what is still known of a change whose bodies are gone.
func (r *changesReply) addWithoutBodies(c *change, objects *objectSet) {
	outline := c.outline.Value()
	if c.eventType == protocol.Deleted {
		r.addOutline(outline, "")
		return
	}
	summary := outline.Summary()
	now := objects.get(summary.String())
	exists := now != nil && now.doc.Summary().UID == summary.UID
	switch {
	case c.hasOld() && exists:
		r.addOutline(c.oldOutline.Value(), now.doc)
	case c.hasOld():
		// The deletion that follows would not name the old owner or labels.
		r.addOutline(c.oldOutline.Value(), "")
	}
	if exists && !r.current[now] {
		r.current[now] = true
		r.add(bodies{after: now.doc})
	}
}
