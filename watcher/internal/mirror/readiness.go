package mirror

import "sync"

// readiness decides when the store serves. Two goroutines each know a half of that.
type readiness struct {
	// serve makes the store serve, and reports it. It runs under mu, so that no failure overtakes it.
	serve func()

	mu sync.Mutex
	// watched says that the API server has accepted a watch since the last list or reported failure.
	watched bool
	// behind says that the store was listed in the past, and may not have reached the present.
	behind bool
}

func (r *readiness) update(change func(*readiness)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(r)
	if r.watched && !r.behind {
		r.serve()
	}
}

func (r *readiness) isBehind() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.behind
}
