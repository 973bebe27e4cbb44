package sources

import (
	"maps"
	"reflect"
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
	feed    *feed
	buckets map[bucket]map[*interest]struct{}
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
// given value. It reports whether a new interest came too late for an event that might have matched it.
func (s *Set) Follow(key protocol.Key, interests []protocol.Interest, eventsSeen uint64) (missedEvents bool) {
	ended := s.follows.byKey[key]
	if len(interests)+len(ended) == 0 {
		return false
	}
	var current []*interest
	for _, wish := range interests {
		if n := slices.IndexFunc(ended, func(i *interest) bool { return reflect.DeepEqual(i.Interest, wish) }); n >= 0 {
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
		feed := s.addInterest(added)
		missedEvents = missedEvents || (feed != nil && feed.lastEvent > eventsSeen)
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

// addInterest gives the feed of the interest's kind, or nil if that is not watched yet.
func (s *Set) addInterest(i *interest) *feed {
	n := s.follows.indexOf(i.Ref)
	if n < 0 {
		added := &followedKind{ref: i.Ref, feed: s.feeds.feedOf(s.Kind(i.Ref)), buckets: map[bucket]map[*interest]struct{}{}}
		added.feed.join(s.name)
		n = len(s.follows.kinds)
		s.follows.kinds = append(s.follows.kinds, added)
		s.feeds.wantsStale = true
	}
	kind := s.follows.kinds[n]
	for _, b := range i.buckets() {
		if kind.buckets[b] == nil {
			kind.buckets[b] = map[*interest]struct{}{}
		}
		kind.buckets[b][i] = struct{}{}
	}
	return kind.feed
}

func (s *Set) removeInterest(i *interest) {
	n := s.follows.indexOf(i.Ref)
	kind := s.follows.kinds[n]
	for _, b := range i.buckets() {
		delete(kind.buckets[b], i)
		if len(kind.buckets[b]) == 0 {
			delete(kind.buckets, b)
		}
	}
	if len(kind.buckets) == 0 {
		kind.feed.leave(s.name)
		s.follows.kinds = slices.Delete(s.follows.kinds, n, n+1)
		s.feeds.wantsStale = true
	}
}

// RefreshInterests connects the interests to their kinds as the catalog now has them. The keys that
// follow a kind with a new watch run again, since they have heard nothing of it meanwhile.
func (s *Set) RefreshInterests(trace string, keys Keys, now time.Time) {
	for _, kind := range s.follows.kinds {
		next := s.feeds.feedOf(s.Kind(kind.ref))
		if next == kind.feed {
			continue
		}
		kind.feed.leave(s.name)
		next.join(s.name)
		kind.feed = next
		if next != nil {
			kind.resyncKeys(trace, keys, now)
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

func (s *Set) wakeInterested(event *protocol.Event, keys Keys, now time.Time) {
	for _, kind := range s.follows.kinds {
		if !kind.feed.is(event.WatchID()) {
			continue
		}
		kind.wakeMatching(&event.Object, event.Trace, keys, now)
		if event.Old != nil {
			kind.wakeMatching(event.Old, event.Trace, keys, now)
		}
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
