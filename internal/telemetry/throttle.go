package telemetry

import (
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"
	"k8s.io/utils/lru"

	"github.com/crdbus/crdbus/internal/retry"
)

const (
	throttleKeys   = 1024
	firstSilence   = 5 * time.Second
	longestSilence = 10 * time.Minute
)

// Throttle bounds the logging of a repeating fault. The zero value is ready for concurrent use.
type Throttle struct {
	mu   sync.Mutex
	keys *lru.Cache
}

type silence struct {
	until    time.Time
	schedule backoff.BackOff
}

// Allow reports whether to log about key now: at once the first time, then ever more rarely. A
// key that has been quiet for long, or that many newer keys have pushed out, starts over.
func (t *Throttle) Allow(key string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.keys == nil {
		t.keys = lru.New(throttleKeys)
	}
	now := time.Now()
	entry, _ := t.keys.Get(key)
	quiet, known := entry.(*silence)
	if known && now.Before(quiet.until) {
		return false
	}
	if !known || now.Sub(quiet.until) > longestSilence {
		quiet = &silence{schedule: retry.Schedule(firstSilence, longestSilence, backoff.WithMultiplier(3), backoff.WithRandomizationFactor(0))}
		t.keys.Add(key, quiet)
	}
	quiet.until = now.Add(quiet.schedule.NextBackOff())
	return true
}
