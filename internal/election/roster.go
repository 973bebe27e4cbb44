package election

import (
	"slices"
	"sync"

	"github.com/crdbus/crdbus/internal/notify"
)

// roster is what a leader keeps in its Lease about its workers, as one text for each. It is safe for concurrent use. Its
// slices are sorted, and are replaced rather than changed.
type roster struct {
	storedChanged notify.Signal

	mu sync.Mutex
	// wanted is what the Lease should have, and nil while the roster is not known.
	wanted []string
	// stored has the workers that are in the Lease, and in any write of it that may yet land.
	stored []string
}

// want reports whether the Lease needs a write.
func (r *roster) want(workers []string) bool {
	sorted := append([]string{}, workers...)
	slices.Sort(sorted)
	sorted = slices.Compact(sorted)

	r.mu.Lock()
	defer r.mu.Unlock()
	if r.wanted != nil && slices.Equal(r.wanted, sorted) {
		return false
	}
	r.wanted = sorted
	r.setStored(r.stored)
	return true
}

func (r *roster) getWanted() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.wanted
}

func (r *roster) getStored() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.stored
}

// confirm takes note of a write that succeeded.
func (r *roster) confirm(written []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if written != nil {
		r.setStored(written)
	}
}

// setStored leaves out the workers that are no longer wanted, since the next write removes them.
func (r *roster) setStored(workers []string) {
	stored := slices.DeleteFunc(slices.Clone(workers), func(worker string) bool {
		_, wanted := slices.BinarySearch(r.wanted, worker)
		return !wanted
	})
	if !slices.Equal(r.stored, stored) {
		r.stored = stored
		r.storedChanged.Send()
	}
}
