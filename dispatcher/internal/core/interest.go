package core

import (
	"reflect"
	"slices"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

// interest is one wish of a key's last reconcile to be woken by other objects.
type interest struct {
	protocol.Interest
	entry    *entry
	selector labels.Selector
}

// bucket groups interests by something that a matching object must have, so that an event costs
// nothing for the interests that it cannot match.
type bucket struct {
	namespace    string
	uncontrolled bool
	name, label  string
}

// follow is a controller's interests in one kind.
type follow struct {
	ctl     *controller
	ref     protocol.Ref
	feed    *feed
	buckets map[bucket]map[*interest]struct{}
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

func (e *entry) interestSpecs() (specs []protocol.Interest) {
	for _, i := range e.interests {
		specs = append(specs, i.Interest)
	}
	return specs
}

// setInterests replaces a key's interests with those of a reconcile that was granted after
// eventsSeen events. A new interest came too late for the events since then.
func (c *Core) setInterests(e *entry, specs []protocol.Interest, eventsSeen uint64) {
	if len(specs)+len(e.interests) == 0 {
		return
	}
	before := e.interests
	e.interests = nil
	for _, spec := range specs {
		if n := slices.IndexFunc(before, func(i *interest) bool { return reflect.DeepEqual(i.Interest, spec) }); n >= 0 {
			e.interests, before = append(e.interests, before[n]), slices.Delete(before, n, n+1)
			continue
		}
		selector, err := labels.Parse(spec.Labels)
		if err != nil {
			continue
		}
		i := &interest{Interest: spec, entry: e, selector: selector}
		e.interests = append(e.interests, i)
		if f := c.addInterest(i); f.feed != nil && f.feed.lastEvent > eventsSeen && e.retryAt.IsZero() {
			c.markDirty(e, true, "")
		}
	}
	for _, i := range before {
		c.removeInterest(i)
	}
}

func (c *Core) addInterest(i *interest) *follow {
	ctl := i.entry.ctl
	f := ctl.follows[i.Ref]
	if f == nil {
		f = &follow{ctl: ctl, ref: i.Ref, buckets: map[bucket]map[*interest]struct{}{}}
		ctl.follows[i.Ref], c.demandStale = f, true
		c.bindFollow(f, "")
	}
	for _, b := range i.buckets() {
		if f.buckets[b] == nil {
			f.buckets[b] = map[*interest]struct{}{}
		}
		f.buckets[b][i] = struct{}{}
	}
	return f
}

func (c *Core) removeInterest(i *interest) {
	f := i.entry.ctl.follows[i.Ref]
	for _, b := range i.buckets() {
		if delete(f.buckets[b], i); len(f.buckets[b]) == 0 {
			delete(f.buckets, b)
		}
	}
	if len(f.buckets) == 0 {
		f.moveTo(nil)
		delete(f.ctl.follows, f.ref)
		c.demandStale = true
	}
}

func (f *follow) moveTo(next *feed) {
	if f.feed != nil {
		f.feed.follows = slices.DeleteFunc(f.feed.follows, func(other *follow) bool { return other == f })
	}
	if f.feed = next; next != nil {
		next.follows = append(next.follows, f)
	}
}

func (c *Core) bindFollow(f *follow, trace string) {
	next := c.feedOf(c.catalog.Lookup(f.ref))
	if next == f.feed {
		return
	}
	if f.moveTo(next); next != nil {
		c.wakeFollowers(f, trace)
	}
}

// wakeFollowers stands in for the events that a follow may have missed.
func (c *Core) wakeFollowers(f *follow, trace string) {
	entries := map[*entry]struct{}{}
	for _, interests := range f.buckets {
		for i := range interests {
			entries[i.entry] = struct{}{}
		}
	}
	for _, e := range inKeyOrder(entries) {
		delete(f.ctl.ranSinceResync, e.key)
		c.wake(f.ctl, protocol.Wake{Key: e.key, Resync: true, Trace: trace})
	}
}

func (c *Core) wakeInterested(f *follow, object *protocol.Object, trace string) {
	candidates := []bucket{{}, {name: object.Name}}
	for name, value := range object.Labels {
		candidates = append(candidates, bucket{label: name + "=" + value})
	}
	namespaces, controls := slices.Compact([]string{"", object.Namespace}), slices.Compact([]bool{false, object.Owner.UID == ""})
	for _, b := range candidates {
		for _, b.namespace = range namespaces {
			for _, b.uncontrolled = range controls {
				for i := range f.buckets[b] {
					if i.selector.Matches(labels.Set(object.Labels)) {
						c.wake(f.ctl, protocol.Wake{Key: i.entry.key, Trace: trace})
					}
				}
			}
		}
	}
}
