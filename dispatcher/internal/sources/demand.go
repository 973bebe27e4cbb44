package sources

import (
	"cmp"
	"iter"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Wants gives the kinds that the watcher must watch for all the sets, and reports whether they differ
// from those of the last call. It costs nothing unless a set has changed.
func (f *Feeds) Wants(sets iter.Seq[*Set]) (_ []protocol.Want, changed bool) {
	if !f.wantsStale {
		return f.wanted, false
	}
	paths := map[protocol.Ref][]string{}
	want := func(ref protocol.Ref, more ...string) { paths[ref] = append(paths[ref], more...) }
	for s := range sets {
		for _, b := range s.builds {
			for _, source := range b.Sources {
				want(source.Ref)
			}
			if b.Claim != nil {
				want(b.Sources[0].Ref, b.Claim.Path)
			}
		}
		for _, followed := range s.follows.kinds {
			want(followed.ref)
		}
	}
	wants := make([]protocol.Want, 0, len(paths))
	for _, ref := range slices.SortedFunc(maps.Keys(paths), compareRefs) {
		wants = append(wants, protocol.Want{Ref: ref, Paths: slices.Compact(slices.Sorted(slices.Values(paths[ref])))})
	}
	changed = !reflect.DeepEqual(wants, f.wanted)
	f.wanted, f.wantsStale = wants, false
	return wants, changed
}

// WithPositions gives a copy of wants in which each says from which version its history may be needed:
// by the sets, or by a successor that resumes from the stored checkpoints.
func WithPositions(wants []protocol.Want, sets iter.Seq[*Set], stored iter.Seq[*protocol.Checkpoint]) []protocol.Want {
	oldest := map[protocol.Ref]protocol.KindPosition{}
	for s := range sets {
		for position := range positionsIn(new(s.Checkpoint())) {
			if known, ok := oldest[position.Ref]; !ok || position.Version < known.Version {
				oldest[position.Ref] = position
			}
		}
	}
	for checkpoint := range stored {
		for position := range positionsIn(checkpoint) {
			if known := oldest[position.Ref]; position.UID == known.UID && position.Version < known.Version {
				oldest[position.Ref] = position
			}
		}
	}
	wants = slices.Clone(wants)
	for i := range wants {
		position := oldest[wants[i].Ref]
		wants[i].Since, wants[i].UID = position.Version, position.UID
	}
	return wants
}

// positionsIn leaves out those that have no version.
func positionsIn(checkpoint *protocol.Checkpoint) iter.Seq[protocol.KindPosition] {
	all := slices.Clone(checkpoint.Followed)
	for _, source := range checkpoint.Sources {
		all = append(all, source.KindPosition)
	}
	return slices.Values(slices.DeleteFunc(all, func(p protocol.KindPosition) bool { return p.Version == 0 }))
}

func compareRefs(a, b protocol.Ref) int {
	return cmp.Or(strings.Compare(a.Group, b.Group), strings.Compare(a.Kind, b.Kind),
		strings.Compare(a.Resource, b.Resource), strings.Compare(a.Version, b.Version))
}
