package mirror

import (
	"strconv"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

// place is where the next watch starts.
//
// A broken connection may hide a restore of etcd, and the restored server may have passed the
// store's version by the time it answers again. So the next watch then starts just before the last
// event. A server with the same past repeats that event, and has no other that the store should have.
type place struct {
	// resourceVersion is that of the last list, event or bookmark. It need not be a number.
	resourceVersion string
	// The first event after checkFrom was last, which is empty if there has been none. Only its siblings
	// have followed it: the events that one transaction in etcd gave the same version.
	checkFrom uint64
	last      watchEvent
	siblings  int
	// doubted says that the next watch must check the server's past.
	doubted bool
}

type watchEvent struct {
	eventType watch.EventType
	doc       document.Document
}

func listedAt(resourceVersion string) place {
	return place{resourceVersion: resourceVersion, checkFrom: protocol.ParseVersion(resourceVersion)}
}

// advance moves past an event or a bookmark.
func (p *place) advance(event watchEvent, object protocol.Object) {
	switch before := max(object.Version(), 1) - 1; {
	case event.eventType == watch.Bookmark:
	case p.last.doc != "" && before == p.checkFrom:
		p.siblings++
	default:
		*p = place{checkFrom: before, last: event}
	}
	p.resourceVersion = object.ResourceVersion
	p.doubted = false
}

// overlap is the comparison of a watch's first events with what the store has had already.
type overlap struct {
	// through is the store's version. It is zero if there is nothing to check.
	through uint64
	// awaited is empty once that event has come again.
	awaited watchEvent
	// siblings counts the events of version lastVersion that have yet to come again.
	lastVersion uint64
	siblings    int
}

// start gives the resourceVersion to watch from, and what to expect of that watch. reached is the
// store's version.
func (p *place) start(reached uint64) (string, overlap) {
	if !p.doubted || reached == 0 || p.checkFrom == 0 {
		return p.resourceVersion, overlap{}
	}
	return strconv.FormatUint(p.checkFrom, 10), overlap{
		through: reached, awaited: p.last, lastVersion: p.last.doc.Summary().Version(), siblings: p.siblings,
	}
}

// take reports whether an event is news. Its error says that the server's past is not the store's.
func (o *overlap) take(event watchEvent, object protocol.Object) (news bool, _ error) {
	if o.through == 0 {
		return true, nil
	}
	version, bookmark := object.Version(), event.eventType == watch.Bookmark
	if o.awaited.doc != "" {
		switch {
		case bookmark && version < o.lastVersion:
			return false, nil
		case event == o.awaited:
			o.awaited = watchEvent{}
			return false, nil
		case event.eventType == o.awaited.eventType && version == o.lastVersion && object.UID == o.awaited.doc.Summary().UID:
			return false, errRewritten
		default:
			return false, errRestored
		}
	}
	switch {
	case bookmark && version < o.through:
		return false, nil
	case !bookmark && version == o.lastVersion:
		o.siblings--
		return o.siblings < 0, nil
	case !bookmark && version <= o.through:
		return false, errRestored
	}
	o.through = 0
	return true, nil
}
