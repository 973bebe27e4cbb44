package catalog

import (
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/crdbus/crdbus/internal/kinds"
	"github.com/crdbus/crdbus/internal/protocol"
)

// wantsByGroup holds one Want for each Ref, by API group.
type wantsByGroup map[string][]protocol.Want

// add merges wants into those with the same Ref.
func (g wantsByGroup) add(wants []protocol.Want) {
	for _, want := range wants {
		group := g[want.Ref.Group]
		i := slices.IndexFunc(group, func(other protocol.Want) bool { return other.Ref == want.Ref })
		if i < 0 {
			g[want.Ref.Group] = append(group, want)
			continue
		}
		group[i].Paths = union(group[i].Paths, want.Paths)
		group[i].Optional = group[i].Optional && want.Optional
		if want.Since != 0 {
			group[i].Since, group[i].UID = want.Since, want.UID
		}
	}
}

// groupsThatDiffer disregards Since, which moves all the time and matters only when a watch starts.
func (g wantsByGroup) groupsThatDiffer(other wantsByGroup) []string {
	alike := func(a, b protocol.Want) bool {
		return a.Ref == b.Ref && a.Optional == b.Optional && slices.Equal(a.Paths, b.Paths)
	}
	groups := sets.List(sets.KeySet(g).Union(sets.KeySet(other)))
	return slices.DeleteFunc(groups, func(group string) bool { return slices.EqualFunc(g[group], other[group], alike) })
}

// need is what all those who want one kind ask of its watch.
type need struct {
	paths []string
	// since is the oldest of their positions in this very CRD, or zero.
	since uint64
	// required says that at least one of the wants is not optional.
	required bool
}

// resolve finds the usable kinds that wants name.
func resolve(wants []protocol.Want, records groupRecords) map[protocol.KindID]need {
	wanted := map[protocol.KindID]need{}
	for _, want := range wants {
		kind, found := kinds.Find(records, want.Ref)
		if !found || !kind.State.Usable() {
			continue
		}
		n := wanted[kind.KindID]
		n.required = n.required || !want.Optional
		n.paths = union(n.paths, want.Paths)
		if want.UID == kind.UID && want.Since != 0 && (n.since == 0 || want.Since < n.since) {
			n.since = want.Since
		}
		wanted[kind.KindID] = n
	}
	return wanted
}

// union returns a new, sorted slice.
func union(a, b []string) []string { return sets.List(sets.New(a...).Insert(b...)) }
