package sources

import (
	"fmt"
	"iter"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/routing"
)

// Claims decides between the controllers that share a kind. Its zero value is ready.
type Claims struct {
	kinds map[schema.GroupResource]*sharedKind
}

// sharedKind is a kind that controllers divide by their claims.
type sharedKind struct {
	// claimants has the claims that stand, oldest first.
	claimants []claimant
	// unclaimed has the value of each object that none of them claims.
	unclaimed scanned[string]
}

type claimant struct {
	*protocol.Controller
	rules routing.Rules
}

// claimingBuild is a build that has a claim, with the set that it belongs to.
type claimingBuild struct {
	*Build
	set *Set
}

// Arrange decides which claims stand, after a change to the builds, their finalizers or the catalog.
func (c *Claims) Arrange(sets iter.Seq[*Set]) {
	var all []claimingBuild
	for s := range sets {
		s.rivals = nil
		for _, b := range s.builds {
			if b.Claim != nil {
				all = append(all, claimingBuild{b, s})
			}
		}
	}
	slices.SortStableFunc(all, func(a, b claimingBuild) int { return a.claim.since.Compare(b.claim.since) })

	standing := map[schema.GroupResource][]claimingBuild{}
	for _, b := range all {
		resource := b.set.Kind(b.Sources[0].Ref).GroupResource()
		b.claim.shared, b.claim.refusal = nil, refusal(b, standing[resource], resource)
		if b.claim.refusal == "" {
			standing[resource] = append(standing[resource], b)
		}
	}

	before := c.kinds
	c.kinds = make(map[schema.GroupResource]*sharedKind, len(standing))
	for resource, builds := range standing {
		shared := before[resource]
		if shared == nil {
			shared = &sharedKind{unclaimed: scanned[string]{}}
		}
		c.kinds[resource] = shared
		someoneLeft := shared.divide(builds)
		if someoneLeft {
			builds[0].survey() // Only a scan can find the objects that are now unclaimed.
		}
	}
}

// refusal says why a claim cannot stand beside older ones, or returns "".
func refusal(b claimingBuild, older []claimingBuild, resource schema.GroupResource) string {
	for _, other := range older {
		if reason := routing.Overlap(&b.Controller, &other.Controller, resource.String()); reason != "" {
			return fmt.Sprintf("%s; change one claim, or stop %s and run: crdbus forget %s", reason, other.Name, other.Name)
		}
	}
	return ""
}

// divide gives the kind to a new list of claimants, and reports whether one of the old has left.
func (k *sharedKind) divide(builds []claimingBuild) (someoneLeft bool) {
	someoneLeft = slices.ContainsFunc(k.claimants, func(old claimant) bool {
		return !slices.ContainsFunc(builds, func(b claimingBuild) bool { return &b.Controller == old.Controller })
	})
	k.claimants = nil
	for _, b := range builds {
		// A finalizer that two controllers use does not tell whose an object was.
		own := slices.Clone(b.set.finalizers)
		for _, other := range builds {
			if other.set == b.set {
				continue
			}
			own = slices.DeleteFunc(own, func(finalizer string) bool { return slices.Contains(other.set.finalizers, finalizer) })
			if !slices.Contains(b.set.rivals, other.Name) {
				b.set.rivals = append(b.set.rivals, other.Name)
			}
		}
		b.claim.shared, b.rules.Finalizers = k, own
		k.claimants = append(k.claimants, claimant{&b.Controller, b.rules})
	}
	return someoneLeft
}

// track notes whether anybody claims an object.
func (k *sharedKind) track(change routing.Change, latestScan uint64) {
	object := change.Object
	if change.Gone || slices.ContainsFunc(k.claimants, func(c claimant) bool { return c.rules.Claims(object) }) {
		delete(k.unclaimed, object.Key)
	} else {
		k.unclaimed.put(object.Key, object.Fields[k.pathIn(object.Namespace)], latestScan)
	}
}

// pathIn gives the path by which objects in a namespace are claimed, as the newest claim there has it.
func (k *sharedKind) pathIn(namespace string) string {
	for _, c := range slices.Backward(k.claimants) {
		if c.rules.Covers(namespace) {
			return c.Claim.Path
		}
	}
	return ""
}

// Rivals names the other controllers that share the kind by claims. An object that changes hands must
// not run in two of them at once.
func (s *Set) Rivals() []string { return s.rivals }

// Unclaimed counts the objects in the build's namespaces that nobody claims, and lists their values.
func (b *Build) Unclaimed() (count int, values []string) {
	if b.claim.shared == nil {
		return 0, nil
	}
	distinct := map[string]struct{}{}
	for key, object := range b.claim.shared.unclaimed {
		if b.rules.Covers(key.Namespace) {
			count++
			distinct[object.value] = struct{}{}
		}
	}
	return count, slices.Sorted(maps.Keys(distinct))
}
