package core

import (
	"fmt"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/protocol"
)

// sharedKind is a kind that controllers divide by the value at one path.
type sharedKind struct {
	claimants []*variant
	unclaimed map[protocol.Key]unclaimed
}

type unclaimed struct {
	value string
	scan  uint64
}

func sameClaim(a, b *protocol.Claim) bool {
	return a != nil && b != nil && a.Path == b.Path && slices.Equal(a.Values, b.Values)
}

// arrangeClaims decides which claims stand. Of two that overlap, the older does.
func (c *Core) arrangeClaims() {
	var all []*variant
	for _, ctl := range c.ordered {
		for _, v := range ctl.variants {
			if v.Claim != nil {
				all = append(all, v)
			}
		}
	}
	slices.SortStableFunc(all, func(a, b *variant) int { return a.claimedSince.Compare(b.claimedSince) })
	accepted := map[schema.GroupResource][]*variant{}
	for _, v := range all {
		resource := c.catalog.Lookup(v.Sources[0].Ref).GroupResource()
		v.shared, v.refusal = nil, ""
		for _, other := range accepted[resource] {
			if v.refusal == "" {
				v.refusal = overlap(v, other, resource)
			}
		}
		if v.refusal == "" {
			accepted[resource] = append(accepted[resource], v)
		}
	}
	maps.DeleteFunc(c.shared, func(resource schema.GroupResource, _ *sharedKind) bool { return accepted[resource] == nil })
	for resource, claimants := range accepted {
		shared := c.shared[resource]
		if shared == nil {
			shared = &sharedKind{unclaimed: map[protocol.Key]unclaimed{}}
			c.shared[resource] = shared
		}
		// Only a scan can find the objects of a claimant that has left.
		left := slices.ContainsFunc(shared.claimants, func(v *variant) bool { return !slices.Contains(claimants, v) })
		shared.claimants = claimants
		for _, v := range claimants {
			v.shared = shared
			v.ownFinalizers = slices.DeleteFunc(slices.Clone(v.ctl.finalizers), func(finalizer string) bool {
				return slices.ContainsFunc(claimants, func(other *variant) bool {
					return other.ctl != v.ctl && slices.Contains(other.ctl.finalizers, finalizer)
				})
			})
		}
		if left {
			c.resync(claimants[0].ctl, "")
		}
	}
}

// overlap says why two claims cannot both stand, or returns "".
func overlap(v, other *variant, resource schema.GroupResource) string {
	reason := v.Overlap(other.Controller, resource.String())
	if reason == "" {
		return ""
	}
	return fmt.Sprintf("%s; change one claim, or stop %s and run: crdbus forget %s", reason, other.Name, other.Name)
}

// observeClaim notes whose an object is, and reports whether the variant should be woken for it.
func (c *Core) observeClaim(v *variant, object, old *protocol.Object, gone bool) bool {
	value := object.Fields[v.Claim.Path]
	wanted := v.Claim.Wants(value, object.Finalizers, v.ownFinalizers)
	// Without the old object, as after lost events, only memory says whose it was.
	was := old == nil && v.mine.has(object.Key)
	v.mine.set(object.Key, wanted && !gone, c.lastScan)
	if e := v.ctl.entries[object.Key]; e != nil && !wanted && len(v.ctl.variants) == 1 {
		c.letGo(e)
	}
	if shared := v.shared; shared != nil {
		claims := func(other *variant) bool {
			return other.Covers(object.Namespace) && slices.Contains(other.Claim.Values, object.Fields[other.Claim.Path])
		}
		if gone || slices.ContainsFunc(shared.claimants, claims) {
			delete(shared.unclaimed, object.Key)
		} else {
			shared.unclaimed[object.Key] = unclaimed{value, c.lastScan}
		}
	}
	return wanted || was || (old != nil && v.Claim.Wants(old.Fields[v.Claim.Path], nil, nil))
}

// sweep forgets the objects that a finished scan did not meet.
func (v *variant) sweep(scan uint64) {
	v.ctl.deleting.sweep(scan)
	v.mine.sweep(scan)
	if v.shared != nil {
		maps.DeleteFunc(v.shared.unclaimed, func(key protocol.Key, u unclaimed) bool { return u.scan < scan && v.Covers(key.Namespace) })
	}
}

// rivals are the other controllers that share the kind by claims.
func (ctl *controller) rivals() (rivals []*controller) {
	for _, v := range ctl.variants {
		if v.shared == nil {
			continue
		}
		for _, other := range v.shared.claimants {
			if other.ctl != ctl && !slices.Contains(rivals, other.ctl) {
				rivals = append(rivals, other.ctl)
			}
		}
	}
	return rivals
}

func (e *entry) rivalLease() *lease {
	if e.key.Name == "" {
		return nil // It stands for no object, so the claimants do not share it.
	}
	for _, rival := range e.ctl.rivals() {
		if other := rival.entries[e.key]; other != nil && other.lease != nil {
			return other.lease
		}
	}
	return nil
}
