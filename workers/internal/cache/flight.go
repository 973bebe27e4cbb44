package cache

import (
	"reflect"
	"sync"
	"time"
)

// flight is a request to the watcher that is under way. The slots of a worker start a batch of grants
// together, and without it each would ask what has changed.
type flight struct {
	goType reflect.Type
	query  queryName
	// meets is what the answer will satisfy.
	meets Need

	done chan struct{}
	end  func()
}

// Join is for a reading that Lookup could not answer. If another's request is likely to spare this one's,
// it gives a channel that is closed when it is worth calling Lookup again. Otherwise it gives nil, and
// others may wait for this reading, which must go on to Keep or Abandon.
func (r *Reading) Join(need Need) <-chan struct{} {
	if r.earlier == nil || need.Gone {
		return nil
	}
	v, q := r.view, r.query
	v.mu.Lock()
	defer v.mu.Unlock()
	r.confirms = r.complete && v.untouched(q, r.earlier.answered)
	if f := v.flight; f != nil && f.underWay() && f.meets.covers(need) {
		sameQuery := f.goType == q.Type && f.query == q.name()
		if sameQuery || r.confirms {
			return f.done
		}
	}
	done := make(chan struct{})
	need.Since = time.Now()
	r.flight = &flight{goType: q.Type, query: q.name(), meets: need, done: done, end: sync.OnceFunc(func() { close(done) })}
	v.flight = r.flight
	return nil
}

// Confirms reports whether Join found nothing wrong with the cached answer but its age.
func (r *Reading) Confirms() bool { return r.confirms }

// Abandon lets go the readings that wait for this one.
func (r *Reading) Abandon() {
	if r.flight != nil {
		r.flight.end()
	}
}

func (f *flight) underWay() bool {
	select {
	case <-f.done:
		return false
	default:
		return true
	}
}
