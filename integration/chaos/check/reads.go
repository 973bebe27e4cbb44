package check

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/crdbus/crdbus/integration/chaos/history"
)

// restores has the end of each etcd restore, whose Since is its beginning.
type restores []*history.Event

func restoresOf(events history.History) (found restores) {
	for i := range events {
		if events[i].Type == history.FaultEnded && events[i].Fault == history.EtcdRestored {
			found = append(found, &events[i])
		}
	}
	return found
}

func (r restores) between(from, to history.Time) bool {
	return slices.ContainsFunc(r, func(restore *history.Event) bool { return restore.At > from && restore.Since < to })
}

// noStaleRead compares each read with the run's own writes, and with those of earlier runs. A write
// counts for later runs if its own still held the lease afterwards; otherwise it was merely sent.
func noStaleRead(r record) error {
	type access struct {
		*history.Event
		leased bool
	}
	restored := restoresOf(r.events)
	for _, runs := range runsByKey(r.events) {
		var accesses []access
		for _, run := range runs {
			for _, event := range run.accesses {
				accesses = append(accesses, access{event, run.leasedAfter(event.At)})
			}
		}
		slices.SortFunc(accesses, func(a, b access) int { return cmp.Compare(a.At, b.At) })

		// An object's last write is filed under its run, and under no run if it counts for all.
		type slot struct{ run, kind, name string }
		written := map[slot]*history.Event{}
		for _, a := range accesses {
			scopes := []string{a.Run.ID}
			if a.leased {
				scopes = append(scopes, "")
			}
			for _, object := range a.Objects {
				for _, scope := range scopes {
					at := slot{scope, object.Kind, object.Name}
					write := written[at]
					if a.Type == history.Wrote {
						written[at] = a.Event
					} else if write != nil && write.At < a.Since && object.Version < write.Objects[0].Version && !restored.between(write.Since, a.At) {
						return fmt.Errorf("run %s read %s %s at version %d after run %s wrote %d",
							a.Run.ID, object.Kind, object.Name, object.Version, write.Run.ID, write.Objects[0].Version)
					}
				}
			}
		}
	}
	return nil
}

func noDuplicateChild(r record) error {
	_, err := duplicates(r)
	return err
}

// duplicates looks at every two children that one widget was seen to have together. They are
// excused unless both were created and acknowledged under a lease, in one life of etcd.
func duplicates(r record) (excused int, err error) {
	created := map[string]*history.Event{}
	for _, runs := range runsByKey(r.events) {
		for _, run := range runs {
			for _, event := range run.accesses {
				if event.Type == history.Wrote && event.Objects[0].Creator == run.ID && run.leasedAfter(event.At) {
					created[event.Objects[0].Name] = event
				}
			}
		}
	}
	restored, seen := restoresOf(r.events), map[[2]string]bool{}
	judge := func(children []history.Object) {
		for i, one := range children {
			for _, other := range children[:i] {
				pair := [2]string{min(one.Name, other.Name), max(one.Name, other.Name)}
				a, b := created[one.Name], created[other.Name]
				switch {
				case seen[pair]:
				case a == nil || b == nil || restored.between(min(a.Since, b.Since), max(a.At, b.At)):
					excused++
				default:
					err = fmt.Errorf("run %s created %s, and run %s created %s", a.Run.ID, one.Name, b.Run.ID, other.Name)
				}
				seen[pair] = true
			}
		}
	}
	for i := range r.events {
		if r.events[i].Type == history.Read {
			judge(r.events[i].Objects)
		}
	}
	return excused, err
}
