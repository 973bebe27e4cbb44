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

// WithPositions gives a copy of wants in which each says from which version the sets may need its history.
func WithPositions(wants []protocol.Want, sets iter.Seq[*Set]) []protocol.Want {
	oldest := map[protocol.Ref]protocol.KindPosition{}
	note := func(position protocol.KindPosition) {
		if known, ok := oldest[position.Ref]; position.Version > 0 && (!ok || position.Version < known.Version) {
			oldest[position.Ref] = position
		}
	}
	for s := range sets {
		checkpoint := s.Checkpoint()
		for _, source := range checkpoint.Sources {
			note(source.KindPosition)
		}
		for _, followed := range checkpoint.Followed {
			note(followed)
		}
	}
	wants = slices.Clone(wants)
	for i := range wants {
		position := oldest[wants[i].Ref]
		wants[i].Since, wants[i].UID = position.Version, position.UID
	}
	return wants
}

func compareRefs(a, b protocol.Ref) int {
	return cmp.Or(strings.Compare(a.Group, b.Group), strings.Compare(a.Kind, b.Kind),
		strings.Compare(a.Resource, b.Resource), strings.Compare(a.Version, b.Version))
}
