package sources

import (
	"maps"

	"github.com/crdbus/crdbus/internal/protocol"
)

// scanState says where a route stands in its walk through its kind:
//
//	scanIdle --request--> scanRequested --askPage--> scanUnderWay --last page--> scanIdle
//	scanUnderWay --request--> scanUnderWayAndRequested --last page--> scanRequested
//
// A scan that is under way is finished before the next begins, so that frequent resyncs starve no key.
type scanState uint8

const (
	scanIdle scanState = iota
	scanRequested
	scanUnderWay
	scanUnderWayAndRequested
)

type scan struct {
	state scanState
	// after is the last key that has been presented. It is empty unless the scan is under way.
	after string
	// number is that of the scan under way, among the scans of all controllers.
	number uint64
	// trace is that of whatever last caused a resync.
	trace string
	// completed says that the route has seen every object once since it joined its feed.
	completed bool
}

func (s *scan) underWay() bool { return s.state == scanUnderWay || s.state == scanUnderWayAndRequested }

func (s *scan) request(trace string) {
	s.trace = trace
	if s.underWay() {
		s.state = scanUnderWayAndRequested
	} else {
		s.state = scanRequested
	}
}

// askPage notes that a page has been asked for. The first takes the next number from the counter.
func (s *scan) askPage(counter *uint64) {
	if s.state == scanRequested {
		*counter++
		s.state, s.number = scanUnderWay, *counter
	}
}

// pageFailed notes that a page did not come. If it was the first, the scan has yet to begin, and so
// will serve every request that has been made.
func (s *scan) pageFailed() {
	if s.underWay() && s.after == "" {
		s.state = scanRequested
	}
}

// pageDone moves past a page, and reports whether it completed the scan. next is empty after the last page.
func (s *scan) pageDone(next string) (completed bool) {
	if !s.underWay() {
		return false // The scan was cancelled while the page was on its way.
	}
	s.after = next
	if next != "" {
		return false
	}
	if s.state == scanUnderWayAndRequested {
		s.state = scanRequested
	} else {
		s.state = scanIdle
	}
	s.completed = true
	return true
}

func (s *scan) cancel() { s.state, s.after = scanIdle, "" }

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
