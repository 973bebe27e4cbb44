package sources

import (
	"maps"

	"github.com/crdbus/crdbus/internal/protocol"
)

// purpose is what a scan is for. Each does all that the ones before it do.
type purpose uint8

const (
	noScan purpose = iota
	// surveyScan learns which objects are claimed or being deleted. It wakes only the keys whose objects
	// turn out to have gone, or to have left the claim.
	surveyScan
	// sweepScan also wakes the waiting keys that match no object, and were never known to. They may have
	// stood for one whose deletion was missed.
	sweepScan
	// resyncScan wakes the key of every object.
	resyncScan
)

// scan is where a route stands in its walk through its kind. One that is under way is finished before
// the next begins, so that frequent resyncs starve no key.
type scan struct {
	underWay, requested purpose
	// after is the last key that has been presented. It is empty unless a scan is under way.
	after string
	// number is that of the scan under way, among the scans of all controllers.
	number uint64
	// trace is that of whatever last caused a resync.
	trace string
	// completed says that the route has seen every object once since its kind arrived.
	completed bool
}

// owed is the most that a scan has yet to do.
func (s *scan) owed() purpose { return max(s.underWay, s.requested) }

func (s *scan) request(purpose purpose, trace string) {
	s.requested = max(s.requested, purpose)
	if purpose == resyncScan {
		s.trace = trace
	}
}

// askPage notes that a page has been asked for. The first takes the next number from the counter.
func (s *scan) askPage(counter *uint64) {
	if s.underWay == noScan {
		*counter++
		s.underWay, s.requested, s.number = s.requested, noScan, *counter
	}
}

// pageFailed notes that a page did not come. If it was the first, the scan has yet to begin, and so
// will serve every request that has been made.
func (s *scan) pageFailed() {
	if s.after == "" {
		s.startOver()
	}
}

// pageDone moves past a page, and reports whether it completed the scan. next is empty after the last page.
func (s *scan) pageDone(next string) (completed bool) {
	s.after = next
	if next != "" {
		return false
	}
	s.underWay, s.completed = noScan, true
	return true
}

func (s *scan) startOver() { s.underWay, s.requested, s.after = noScan, s.owed(), "" }

// scanned is a map of objects that a scan brings up to date in place. Each element has the number of the
// latest scan that had begun when it was put, so one that a whole scan did not meet has a lower number.
type scanned[V any] map[protocol.Key]seen[V]

type seen[V any] struct {
	value V
	scan  uint64
}

func (s scanned[V]) put(key protocol.Key, value V, latestScan uint64) {
	s[key] = seen[V]{value, latestScan}
}

// sweep removes the objects that a completed scan did not meet, among those that it covered.
func (s scanned[V]) sweep(scan uint64, covers func(namespace string) bool) {
	maps.DeleteFunc(s, func(key protocol.Key, element seen[V]) bool { return element.scan < scan && covers(key.Namespace) })
}
