// Package catalog keeps a worker's copy of the watcher's kind records. It guarantees:
//
//   - The copy never goes back to an older revision, and one that missed a change is fetched again.
//   - Every answer says whether a watcher has been heard lately, so old records never pass for current.
//   - No wait lasts beyond its limit or its context.
package catalog

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/kinds"
	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	// reachPatience is how long a task waits for the copy to catch up with its grant. The next
	// pulse reveals a lost change, so this leaves one interval for that and one for the fetch.
	reachPatience = 2 * protocol.PulseInterval
	// establishPatience is how long a request waits for a kind whose CRD this worker wrote.
	establishPatience = 10 * time.Second
)

// contact is what the worker knows of the watcher's health.
type contact int

const (
	watcherUnheard contact = iota // No message has come since the worker started.
	watcherUp                     // The last message is younger than protocol.PulseSilence.
	watcherSilent                 // The last message is older.
)

// Copy follows the watcher's catalog. It is safe for concurrent use.
type Copy struct {
	watcher protocol.Watcher
	changed notify.Broadcast
	// fellBehind asks Run to fetch the whole catalog.
	fellBehind notify.Signal

	mu      sync.RWMutex
	records kinds.Catalog
	// heardAt is when a watcher was last heard, and replacedAt when one last took over from another.
	heardAt, replacedAt time.Time
	// written has the CRDs that this worker wrote lately, until the records show them established.
	written map[schema.GroupResource]writtenCRD
}

type writtenCRD struct {
	uid       types.UID
	waitUntil time.Time
}

// New makes an empty copy. Subscribe HearKind and HearPulse to the watcher's messages before Run.
func New(watcher protocol.Watcher) *Copy {
	return &Copy{watcher: watcher, fellBehind: notify.NewSignal(), written: map[schema.GroupResource]writtenCRD{}}
}

// Run fetches the whole catalog at the start and whenever a change was missed, until ctx ends.
func (c *Copy) Run(ctx context.Context) {
	for {
		// A failure needs no timer, because the watcher's next pulse shows that the copy is still behind.
		if whole, err := c.watcher.Catalog(ctx); err == nil {
			c.hear(func() bool { return c.records.Replace(whole) })
		}
		if !c.awaitFallingBehind(ctx) {
			return
		}
	}
}

func (c *Copy) awaitFallingBehind(ctx context.Context) bool {
	for {
		select {
		case <-c.fellBehind:
		case <-ctx.Done():
			return false
		}
		// The signal may date from before the last fetch.
		c.mu.RLock()
		behind := c.records.Behind()
		c.mu.RUnlock()
		if behind {
			return true
		}
	}
}

// HearKind takes a change to one record.
func (c *Copy) HearKind(event protocol.KindEvent) {
	c.hear(func() bool { return c.records.Apply(event) })
}

// HearPulse takes the watcher's sign of life.
func (c *Copy) HearPulse(pulse protocol.Pulse) {
	c.hear(func() bool {
		c.records.Hear(pulse.Catalog)
		return false
	})
}

// hear takes any message from the watcher. It calls apply under the lock, which reports whether the
// records changed.
func (c *Copy) hear(apply func() bool) {
	c.mu.Lock()
	wasUp := c.contact() == watcherUp
	c.heardAt = time.Now()
	epoch := c.records.Revision().Epoch
	changed := apply()
	if epoch != 0 && c.records.Revision().Epoch != epoch {
		c.replacedAt = c.heardAt
	}
	behind := c.records.Behind()
	c.mu.Unlock()

	if behind {
		c.fellBehind.Send()
	}
	if changed || !wasUp {
		c.changed.Notify()
	}
}

// contact must be called with mu held.
func (c *Copy) contact() contact {
	switch {
	case c.heardAt.IsZero():
		return watcherUnheard
	case time.Since(c.heardAt) < protocol.PulseSilence:
		return watcherUp
	}
	return watcherSilent
}

// Changed is closed when a record next changes, or when a silent watcher is heard again.
func (c *Copy) Changed() <-chan struct{} { return c.changed.Next() }

// WatcherUp reports whether a watcher has been heard within protocol.PulseSilence.
func (c *Copy) WatcherUp() bool {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.contact() == watcherUp
}

// Contact says when a watcher was last heard, and when one last took over from another. Either is zero
// if that has never happened.
func (c *Copy) Contact() (heardAt, replacedAt time.Time) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.heardAt, c.replacedAt
}

// Revision says how far the copy has come. It is current if there are records and the watcher is up.
func (c *Copy) Revision() (_ protocol.CatalogRevision, current bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	revision := c.records.Revision()
	return revision, revision.Epoch != 0 && c.contact() == watcherUp
}

// Reach waits a moment for the copy to come as far as the catalog that a grant was made from. It
// does not wait for a watcher that has fallen silent.
func (c *Copy) Reach(ctx context.Context, revision protocol.CatalogRevision) {
	c.changed.AwaitFor(ctx, reachPatience, func() bool {
		c.mu.RLock()
		defer c.mu.RUnlock()
		return c.records.Revision().Compare(revision) >= 0 || c.contact() == watcherSilent
	})
}

// Lookup gives a kind's last record. It is current if the watcher is up.
func (c *Copy) Lookup(ref protocol.Ref) (_ protocol.Kind, current bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.records.Lookup(ref), c.contact() == watcherUp
}

// Group gives one group's records. They are complete unless the watcher could not discover one of
// the group's versions, or knows nothing of the group and cannot watch CRDs.
func (c *Copy) Group(group string) (_ []protocol.Kind, complete bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	records := c.records.Group(group)
	if len(records) == 0 {
		return nil, c.records.Lookup(protocol.Ref{Group: group}).State == protocol.Absent
	}
	return records, !slices.ContainsFunc(records, func(kind protocol.Kind) bool { return kind.Resource == "" })
}

// All gives every record.
func (c *Copy) All() []protocol.Kind {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.records.All()
}

// Expect notes that this worker wrote a CRD, so that LookupExpected waits for its kind.
func (c *Copy) Expect(resource schema.GroupResource, uid types.UID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	maps.DeleteFunc(c.written, func(_ schema.GroupResource, crd writtenCRD) bool { return now.After(crd.waitUntil) })
	c.written[resource] = writtenCRD{uid, now.Add(establishPatience)}
}

// LookupExpected is Lookup for a caller that may just have created the kind's CRD. If the kind is
// missing, it first waits for the CRDs that this worker wrote in the kind's group to be established.
func (c *Copy) LookupExpected(ctx context.Context, ref protocol.Ref) (_ protocol.Kind, current bool) {
	kind, current := c.Lookup(ref)
	if !kind.Missing() {
		return kind, current
	}
	c.changed.AwaitFor(ctx, establishPatience, func() bool { return !c.expectsKindIn(ref.Group) })
	return c.Lookup(ref)
}

func (c *Copy) expectsKindIn(group string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.written) == 0 || c.contact() != watcherUp {
		return false
	}
	for _, kind := range c.records.Group(group) {
		if c.written[kind.GroupResource()].uid == kind.UID && kind.Reason != protocol.ReasonNotEstablished {
			delete(c.written, kind.GroupResource())
		}
	}
	for resource, crd := range c.written {
		if resource.Group == group && time.Now().Before(crd.waitUntil) {
			return true
		}
	}
	return false
}
