package watcher

import (
	"strings"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	keysPerPage     = 1000
	changesPerReply = 256
	bytesPerGet     = 256 << 10
	bytesPerScan    = 4 << 20
)

// serves needs the lock.
func (s *store) serves(read *protocol.Read) bool {
	return s.phase == serving && (read.Scan || s.distrustedSince == nil)
}

// vouchesFor needs the lock.
func (s *store) vouchesFor(read *protocol.Read) bool {
	return s.serves(read) && s.hasSeen(read.Mark) && s.proven.Compare(read.Fence) >= 0
}

// get answers a read of some keys.
func (s *store) get(read *protocol.Read, matcher document.Matcher) (protocol.Answer, []string) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.lookUp(read, matcher)
}

// tryGet is get, but refuses rather than wait for the lock.
func (s *store) tryGet(read *protocol.Read, matcher document.Matcher) (protocol.Answer, []string) {
	if !s.mu.TryRLock() {
		return protocol.Answer{Refused: true}, nil
	}
	defer s.mu.RUnlock()
	return s.lookUp(read, matcher)
}

// lookUp needs the lock.
func (s *store) lookUp(read *protocol.Read, matcher document.Matcher) (protocol.Answer, []string) {
	if !s.vouchesFor(read) {
		return protocol.Answer{Refused: true}, nil
	}
	bodies, size := make([]string, 0, len(read.Keys)), 0
	for _, key := range read.Keys {
		body := ""
		if o := s.objects.get(key.String()); o != nil && matcher.Matches(o.doc) {
			body = string(o.doc)
		}
		if size += len(body); size > bytesPerGet && len(bodies) > 0 {
			break
		}
		bodies = append(bodies, body)
	}
	return protocol.Answer{Version: s.version}, bodies
}

// list answers from a snapshot, so that a long one holds up neither the watch nor other reads.
func (s *store) list(read *protocol.Read, matcher document.Matcher) (answer protocol.Answer, bodies []string) {
	var terms []term
	if read.Owner != nil {
		terms = append(terms, ownerTerm(*read.Owner))
	}
	for _, pair := range document.RequiredLabels(matcher.Labels()) {
		name, value, _ := strings.Cut(pair, "=")
		terms = append(terms, term{name, value})
	}

	s.mu.Lock()
	if !s.vouchesFor(read) {
		s.mu.Unlock()
		return protocol.Answer{Refused: true}, nil
	}
	answer.Version = s.version
	var source postings
	var unindexed []string
	switch {
	case read.Index != "":
		index := s.index(read.Index)
		source, terms = index.byValue.snapshot(), []term{{value: read.IndexValue}}
		size := 0
		for o := range index.unindexed {
			if read.IndexBytes > 0 && size >= read.IndexBytes {
				answer.Backlog = len(index.unindexed) - len(unindexed)
				break
			}
			unindexed, answer.Unindexed, size = append(unindexed, string(o.doc)), append(answer.Unindexed, o.revision), size+len(o.doc)
		}
	case len(terms) > 0:
		source = s.terms.snapshot()
	default:
		source, terms = s.objects.snapshot(), []term{{}}
	}
	s.mu.Unlock()
	if answer.Backlog > 0 {
		return answer, unindexed
	}

	prefix := ""
	if len(read.Namespaces) == 1 {
		prefix = read.Namespaces[0] + "/"
	}
	last, size := "", 0
	for o := range source.each(source.rarest(terms, prefix), prefix, read.After) {
		if !matcher.Matches(o.doc) {
			continue
		}
		if (read.Limit > 0 && len(bodies) == read.Limit) || (read.Scan && size > bytesPerScan) {
			answer.Next = last
			break
		}
		bodies, last, size = append(bodies, string(o.doc)), o.key, size+len(o.doc)
	}
	if answer.Next != "" && !read.Scan && len(read.Namespaces) <= 1 && read.Owner == nil && read.Labels+read.Fields+read.Index == "" {
		for range source.each(term{}, prefix, answer.Next) {
			answer.Remaining++
		}
	}
	return answer, append(bodies, unindexed...)
}

func (s *store) keys(after string) (page protocol.KeysPage) {
	s.mu.Lock()
	objects, paths, current := s.objects.snapshot(), s.paths, s.phase == serving
	s.mu.Unlock()
	if !current {
		return protocol.KeysPage{Refused: true}
	}
	for o := range objects.each(term{}, "", after) {
		if len(page.Objects) == keysPerPage {
			page.Next = page.Objects[keysPerPage-1].String()
			break
		}
		page.Objects = append(page.Objects, o.doc.Summary(paths...))
	}
	return page
}

func (s *store) changesAfter(sequence uint64) (reply protocol.Changes, bodies []string) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	reply.Through = s.sequence
	changes, complete := s.history.since(sequence)
	if !complete {
		reply.Expired = true
		return reply, nil
	}
	if len(changes) > changesPerReply {
		changes = changes[:changesPerReply]
		reply.Through = changes[len(changes)-1].sequence
	}
	for _, c := range changes {
		bodies, reply.Traces = append(bodies, string(c.before), string(c.after)), append(reply.Traces, c.trace)
	}
	return reply, bodies
}
