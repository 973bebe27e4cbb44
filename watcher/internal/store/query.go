package store

import (
	"iter"
	"strings"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	keysPerPage  = 1000
	bytesPerGet  = 256 << 10
	bytesPerScan = 4 << 20
)

// Read answers a Get or a List from what the store has now, or refuses it. matcher decides which
// objects the reader gets, and must select no more than the read's Filter does.
func (s *Store) Read(read *protocol.Read, matcher document.Matcher) (protocol.Answer, []string) {
	if !read.IsGet() {
		return s.list(read, matcher)
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.get(read, matcher)
}

// TryGet is Read for a Get, but it refuses rather than wait for the lock.
func (s *Store) TryGet(read *protocol.Read, matcher document.Matcher) (protocol.Answer, []string) {
	if !s.mu.TryRLock() {
		return protocol.Answer{Refused: true}, nil
	}
	defer s.mu.RUnlock()
	return s.get(read, matcher)
}

// get needs the lock.
func (s *Store) get(read *protocol.Read, matcher document.Matcher) (protocol.Answer, []string) {
	if !s.canAnswer(read) {
		return protocol.Answer{Refused: true}, nil
	}
	answer := protocol.Answer{Version: s.version, CacheNews: s.objects.news(read.Cached)}
	bodies := make([]string, 0, len(read.Keys))
	answer.Serials = make([]uint64, 0, len(read.Keys))
	size := 0
	for _, key := range read.Keys {
		o := s.objects.get(key.String())
		if o == nil || !matcher.MatchesKeyed(o.key, o.doc) {
			o = &object{}
		}
		body := o.bodyFor(read)
		size += len(body)
		if size > bytesPerGet && len(bodies) > 0 {
			break
		}
		bodies, answer.Serials = append(bodies, body), append(answer.Serials, o.serial)
	}
	return answer, bodies
}

// bodyFor is empty if the reader has the object already, from its last answer to the same read.
func (o *object) bodyFor(read *protocol.Read) string {
	if o.serial <= read.Cached.Answered {
		return ""
	}
	return string(o.doc)
}

// candidates is a snapshot of the objects among which a List finds its matches.
type candidates struct {
	version uint64
	news    protocol.CacheNews
	// Every match is in tree under each one of tags.
	tree tree
	tags []tag
	// unindexed holds objects that the List's index has no values for, and backlog counts those
	// of them that did not fit.
	unindexed []*object
	backlog   int
}

// candidatesFor holds the lock only to take the snapshot. It reports false if the List must be refused.
func (s *Store) candidatesFor(read *protocol.Read, required []tag) (candidates, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.canAnswer(read) {
		return candidates{}, false
	}
	found := candidates{version: s.version, news: s.objects.news(read.Cached)}
	switch {
	case read.Index != "":
		index := s.objects.useIndex(read.Index)
		found.tree = index.byValue.snapshot()
		found.tags = []tag{{value: read.IndexValue}}
		found.unindexed, found.backlog = index.someUnindexed(read.IndexBytes)
	case len(required) > 0:
		found.tree = s.objects.byTag.snapshot()
		found.tags = required
	default:
		found.tree = s.objects.byKey.snapshot()
		found.tags = []tag{{}}
	}
	return found, true
}

func (s *Store) list(read *protocol.Read, matcher document.Matcher) (answer protocol.Answer, bodies []string) {
	found, ok := s.candidatesFor(read, requiredTags(read, matcher))
	if !ok {
		return protocol.Answer{Refused: true}, nil
	}
	answer.Version, answer.CacheNews = found.version, found.news
	answer.Backlog = found.backlog
	if found.backlog == 0 {
		prefix := keyPrefix(read)
		objects := found.tree.each(found.tree.rarest(found.tags, prefix), prefix, read.After)
		answer.Next = fillPage(objects, matcher.MatchesKeyed, pageSizeOf(read), func(o *object) {
			bodies, answer.Serials = append(bodies, o.bodyFor(read)), append(answer.Serials, o.serial)
		})
		if answer.Next != "" && countsRemaining(read) {
			for range found.tree.each(tag{}, prefix, answer.Next) {
				answer.Remaining++
			}
		}
	}
	for _, o := range found.unindexed {
		bodies, answer.Serials = append(bodies, string(o.doc)), append(answer.Serials, o.serial)
	}
	answer.Unindexed = len(found.unindexed)
	return answer, bodies
}

// requiredTags lists the tags that every match of a List has.
func requiredTags(read *protocol.Read, matcher document.Matcher) []tag {
	var tags []tag
	if read.Owner != nil {
		tags = append(tags, ownerTag(*read.Owner))
	}
	for _, pair := range document.RequiredLabels(matcher.Labels()) {
		name, value, _ := strings.Cut(pair, "=")
		tags = append(tags, tag{name, value})
	}
	return tags
}

// keyPrefix is what the key of every match of a List starts with.
func keyPrefix(read *protocol.Read) string {
	if len(read.Namespaces) == 1 {
		return read.Namespaces[0] + "/"
	}
	return ""
}

// countsRemaining reports whether a List is told how many objects follow its page. As on the API
// server, it is not if a selector would have to be run over them all.
func countsRemaining(read *protocol.Read) bool {
	return !read.Scan && len(read.Namespaces) <= 1 && read.Owner == nil && read.Labels == "" && read.Fields == "" && read.Index == ""
}

// Keys describes the page of objects that follows a key, without their bodies or labels.
func (s *Store) Keys(after string) (page protocol.KeysPage) {
	s.mu.Lock()
	current := s.state == serving
	objects := s.objects.byKey.snapshot()
	paths := s.outliner.Paths()
	s.mu.Unlock()
	if !current {
		return protocol.KeysPage{Refused: true}
	}
	page.Objects = make([]protocol.Object, 0, min(objects.len(), keysPerPage))
	everything := func(string, document.Document) bool { return true }
	page.Next = fillPage(objects.each(tag{}, "", after), everything, pageSize{objects: keysPerPage}, func(o *object) {
		page.Objects = append(page.Objects, o.doc.Summary(paths...))
	})
	return page
}

// KeysOf is Keys for those of some objects that exist.
func (s *Store) KeysOf(keys []protocol.Key) (page protocol.KeysPage) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if s.state != serving {
		return protocol.KeysPage{Refused: true}
	}
	for _, key := range keys {
		if o := s.objects.get(key.String()); o != nil {
			page.Objects = append(page.Objects, o.doc.Summary(s.outliner.Paths()...))
		}
	}
	return page
}

// pageSize bounds a page. Zero means no bound. The last object may take a page past its bytes.
type pageSize struct{ objects, bytes int }

func pageSizeOf(read *protocol.Read) pageSize {
	size := pageSize{objects: read.Limit}
	if read.Scan {
		size.bytes = bytesPerScan
	}
	return size
}

// fillPage calls add for each object that matches, until the page is full. If another match
// follows, it returns the key after which the next page starts.
func fillPage(objects iter.Seq[*object], matches func(key string, doc document.Document) bool, limit pageSize, add func(*object)) (next string) {
	var filled pageSize
	var lastKey string
	for o := range objects {
		if !matches(o.key, o.doc) {
			continue
		}
		if (limit.objects > 0 && filled.objects == limit.objects) || (limit.bytes > 0 && filled.bytes > limit.bytes) {
			return lastKey
		}
		add(o)
		filled.objects++
		filled.bytes += len(o.doc)
		lastKey = o.key
	}
	return ""
}
