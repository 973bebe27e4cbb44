package sources

import (
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

// follows is the wishes of a controller's reconciles to be woken by objects that it did not declare.
type follows struct {
	byKey map[protocol.Key][]*interest
	// kinds has an element for each kind that some interest is in.
	kinds []*followedKind
}

func newFollows() follows { return follows{byKey: map[protocol.Key][]*interest{}} }

// interest is one wish of a key's last reconcile.
type interest struct {
	protocol.Interest
	key      protocol.Key
	selector labels.Selector
}

// followedKind is a controller's interests in one kind.
type followedKind struct {
	ref     protocol.Ref
	buckets map[bucket]map[*interest]struct{}

	cursor
	// asked is the ID of the request for history that is out, or zero.
	asked   uint64
	trouble trouble
	// lastEvent is EventsSeen as of the last change that did not come live from the present feed.
	lastEvent uint64
	// awaitsInterests holds the cursor at a checkpoint's position until the stored interests are here.
	awaitsInterests bool
}

// bucket groups interests by something that a matching object must have, so that an event costs
// nothing for the interests that it cannot match.
type bucket struct {
	namespace    string
	uncontrolled bool
	name, label  string
}

func (i *interest) buckets() []bucket {
	b := bucket{namespace: i.Namespace, uncontrolled: i.Uncontrolled}
	if len(i.Names) == 0 {
		if required := document.RequiredLabels(i.selector); len(required) > 0 {
			b.label = required[0]
		}
		return []bucket{b}
	}
	named := make([]bucket, len(i.Names))
	for n, name := range i.Names {
		b.name = name
		named[n] = b
	}
	return named
}

// Interests gives what a key follows.
func (s *Set) Interests(key protocol.Key) (interests []protocol.Interest) {
	for _, i := range s.follows.byKey[key] {
		interests = append(interests, i.Interest)
	}
	return interests
}

// Unfollow ends all of a key's interests.
func (s *Set) Unfollow(key protocol.Key) { s.Follow(key, nil, 0) }

// Follow replaces a key's interests with those of a reconcile that was granted when EventsSeen had the
// given value, or zero if an earlier leader granted it. It reports whether a new interest came too late for an event that might have matched it.
func (s *Set) Follow(key protocol.Key, interests []protocol.Interest, eventsSeen uint64) (missedEvents bool) {
	ended := s.follows.byKey[key]
	if len(interests)+len(ended) == 0 {
		return false
	}
	var current []*interest
	for _, wish := range interests {
		if n := slices.IndexFunc(ended, func(i *interest) bool { return i.Equal(wish) }); n >= 0 {
			current = append(current, ended[n])
			ended = slices.Delete(ended, n, n+1)
			continue
		}
		selector, err := labels.Parse(wish.Labels)
		if err != nil {
			continue // The worker refuses such a selector, so no reconcile can have asked for it.
		}
		added := &interest{Interest: wish, key: key, selector: selector}
		current = append(current, added)
		kind := s.addInterest(added)
		missedEvents = missedEvents || kind.changedSince(eventsSeen)
	}
	for _, i := range ended {
		s.removeInterest(i)
	}
	if len(current) == 0 {
		delete(s.follows.byKey, key)
	} else {
		s.follows.byKey[key] = current
	}
	return missedEvents
}

func (f *follows) indexOf(ref protocol.Ref) int {
	return slices.IndexFunc(f.kinds, func(kind *followedKind) bool { return kind.ref == ref })
}

// RestoreInterests takes what a key followed under an earlier leader. It reports whether changes that
// match may have been missed, as they are if a kind is not waiting at a checkpoint's position.
func (s *Set) RestoreInterests(key protocol.Key, interests []protocol.Interest) (missedEvents bool) {
	s.Follow(key, interests, 0)
	return slices.ContainsFunc(s.follows.byKey[key], func(i *interest) bool {
		kind := s.followed(i.Ref)
		return kind.placed && !kind.awaitsInterests
	})
}

// InterestsRestored lets the followed kinds go on from a checkpoint's positions.
func (s *Set) InterestsRestored() {
	for _, kind := range slices.Clone(s.follows.kinds) {
		kind.awaitsInterests = false
		s.dropIfUnfollowed(kind)
	}
}

func (k *followedKind) changedSince(eventsSeen uint64) bool {
	return k.placed && (eventsSeen == 0 || k.lastEvent > eventsSeen || (k.feed != nil && k.feed.lastEvent > eventsSeen))
}

// leave takes the kind off its feed. The answer to a request that it has out will be ignored.
func (k *followedKind) leave(controller string) {
	if k.feed != nil {
		k.lastEvent = max(k.lastEvent, k.feed.lastEvent)
	}
	k.cursor.leave(controller)
	k.asked, k.trouble = 0, trouble{}
}

// followed gives the interests in a kind, and begins to follow it if there are none.
func (s *Set) followed(ref protocol.Ref) *followedKind {
	if n := s.follows.indexOf(ref); n >= 0 {
		return s.follows.kinds[n]
	}
	added := &followedKind{ref: ref, buckets: map[bucket]map[*interest]struct{}{}}
	kind := s.Kind(ref)
	if feed := s.feeds.feedOf(kind); feed != nil {
		added.join(feed, kind, s.name)
	}
	s.follows.kinds = append(s.follows.kinds, added)
	s.feeds.wantsStale = true
	return added
}

func (s *Set) addInterest(i *interest) *followedKind {
	kind := s.followed(i.Ref)
	for _, b := range i.buckets() {
		if kind.buckets[b] == nil {
			kind.buckets[b] = map[*interest]struct{}{}
		}
		kind.buckets[b][i] = struct{}{}
	}
	return kind
}

func (s *Set) removeInterest(i *interest) {
	kind := s.followed(i.Ref)
	for _, b := range i.buckets() {
		delete(kind.buckets[b], i)
		if len(kind.buckets[b]) == 0 {
			delete(kind.buckets, b)
		}
	}
	s.dropIfUnfollowed(kind)
}

func (s *Set) dropIfUnfollowed(kind *followedKind) {
	if len(kind.buckets) == 0 && !kind.awaitsInterests {
		kind.leave(s.name)
		s.follows.kinds = slices.DeleteFunc(s.follows.kinds, func(other *followedKind) bool { return other == kind })
		s.feeds.wantsStale = true
	}
}

// RefreshInterests connects the interests to their kinds as the catalog now has them. The keys that
// follow a kind run again if what they missed of it cannot be replayed.
func (s *Set) RefreshInterests(trace string, keys Keys, now time.Time) {
	for _, followed := range s.follows.kinds {
		if followed.awaitsInterests {
			continue
		}
		kind := s.Kind(followed.ref)
		next := s.feeds.feedOf(kind)
		missed := kind.Missing() && followed.placed // Its last deletions may never be heard.
		if missed {
			followed.placed = false
		}
		if next != followed.feed {
			followed.leave(s.name)
			if next != nil {
				missed = !followed.join(next, kind, s.name)
			}
		}
		if missed {
			followed.resyncKeys(trace, keys, now)
		}
	}
}

// CRDGone wakes the keys that follow a CRD, once the catalog has lost its kind. The CRD's own event may
// have come sooner, and the run that it woke have found the kind still served.
func (s *Set) CRDGone(name string, keys Keys, now time.Time) {
	for _, followed := range s.follows.kinds {
		if s.Kind(followed.ref).KindID == protocol.CRDs {
			followed.wakeMatching(&protocol.Object{Key: protocol.Key{Name: name}}, "", keys, now)
		}
	}
}

// resyncKeys wakes every key that follows the kind, in a fixed order.
func (k *followedKind) resyncKeys(trace string, keys Keys, now time.Time) {
	followers := map[protocol.Key]struct{}{}
	for _, interests := range k.buckets {
		for i := range interests {
			followers[i.key] = struct{}{}
		}
	}
	for _, key := range slices.SortedFunc(maps.Keys(followers), protocol.Key.Compare) {
		keys.Resync(key, trace, now)
	}
}

func (k *followedKind) wakeFor(event *protocol.Event, keys Keys, now time.Time) {
	k.wakeMatching(&event.Object, event.Trace, keys, now)
	if event.Old != nil {
		k.wakeMatching(event.Old, event.Trace, keys, now)
	}
}

// wakeMatching looks in every bucket that the object could be in.
func (k *followedKind) wakeMatching(object *protocol.Object, trace string, keys Keys, now time.Time) {
	candidates := []bucket{{}, {name: object.Name}}
	for name, value := range object.Labels {
		candidates = append(candidates, bucket{label: name + "=" + value})
	}
	namespaces := slices.Compact([]string{"", object.Namespace})
	uncontrolled := slices.Compact([]bool{false, object.Owner.UID == ""})
	for _, b := range candidates {
		for _, b.namespace = range namespaces {
			for _, b.uncontrolled = range uncontrolled {
				for i := range k.buckets[b] {
					if i.selector.Matches(labels.Set(object.Labels)) {
						keys.Wake(protocol.Wake{Key: i.key, Trace: trace}, now)
					}
				}
			}
		}
	}
}
