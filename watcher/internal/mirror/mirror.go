// Package mirror keeps one store equal to one kind on the API server, by listing and watching. It
// knows nothing of elections or of the bus. It guarantees:
//
//   - The store begins to serve only once it is as new as the API server was after Run began.
//   - A watch that ends, breaks or is refused for a while is resumed, and the store serves meanwhile.
//   - A page that fails is asked for again, and a list holds one page at a time.
//   - The store learns of a restore of etcd that took the server below its version, or changed
//     its last event, its number of objects, or an object that a list then shows.
//   - If a list jumped over a position that is asked about, and the API server still shows that position,
//     the store announces the deletions that store.Store.Missed finds there.
//   - The store passes a fence only when it has every write that the fence stands for, and settles
//     a floor only when it is as new as the API server was after a read named that floor.
//   - Every failure is retried with back-off for as long as Run lasts, and one that persists is reported.
package mirror

import (
	"context"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
	"github.com/crdbus/crdbus/watcher/internal/store"
)

const (
	firstRetry   = 5 * time.Millisecond
	longestRetry = 2 * time.Second
	// steadyLength is how long a successful attempt must last for the back-off to start over.
	steadyLength = time.Second
)

// state says what a mirror's next attempt does.
type state int

const (
	// listing fills the store from a list, and then watches. A mirror starts in this state, and
	// returns to it whenever a change may have been lost.
	listing state = iota
	// resuming watches from where the store stands. It follows a successful list.
	resuming
	// probing only finds out whether the API server accepts a watch again, and then goes on to
	// listing. It follows a refused watch, because a list that no watch follows is wasted.
	probing
)

// Options describes a mirror.
type Options struct {
	Source Source
	Store  *store.Store
	// Fence is shared by all the mirrors of a process.
	Fence *LatestFence
	// Since, unless zero, is the resourceVersion to which the store's history should reach back. The
	// kind is listed as it was then, and the watch replays the rest. If the API server no longer can
	// do that, the history has only the objects that are newer.
	Since uint64
	// MaxBytes bounds the JSON that the store keeps.
	MaxBytes int64
	// Report receives the kind's condition, one call at a time, and may get the same one again.
	// Unless Since is set, it learns that the kind is established before the store takes a watch's event.
	Report func(protocol.Condition)
}

// Mirror keeps one store current while Run lasts.
type Mirror struct {
	source   Source
	store    *store.Store
	fence    *LatestFence
	maxBytes int64

	reporter  *reporter
	requests  requests
	schema    schemaChanges
	checks    checks
	readiness readiness
	// rewound is signalled when the store has been listed in the past.
	rewound  notify.Signal
	past     pastChecksums
	searches searches

	// Only the goroutine of follow uses these.
	state state
	place place
	// paging is nil unless a list is under way, and expiredLists counts those in a row that took too long.
	paging       *pagedList
	expiredLists int
	// since is zero after the first list. canRewind says that this list may still be made at since.
	since     uint64
	canRewind bool
	backOff   backoff.BackOff
	// failingSince is zero unless an attempt has failed since the last page or steady watch.
	failingSince time.Time
}

// New makes a mirror. It makes no request.
func New(opts Options) *Mirror {
	reporter := &reporter{send: opts.Report}
	serve := func() {
		opts.Store.Serve()
		reporter.reportServing()
	}
	return &Mirror{
		source: opts.Source, store: opts.Store, fence: opts.Fence, maxBytes: opts.MaxBytes,
		reporter:  reporter,
		schema:    schemaChanges{added: notify.NewSignal()},
		checks:    checks{needed: notify.NewSignal()},
		readiness: readiness{serve: serve},
		rewound:   notify.NewSignal(),
		searches:  searches{added: notify.NewSignal()},
		since:     opts.Since, canRewind: opts.Since != 0,
		backOff: retry.Schedule(firstRetry, longestRetry),
	}
}

// Run keeps the store current until ctx ends. It can be called once.
func (m *Mirror) Run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { m.reporter.reportSlowStart(ctx) })
	running.Go(func() { m.checkStore(ctx) })
	running.Go(func() { m.listAfterSchemaChanges(ctx) })
	running.Go(func() { m.reachPresent(ctx) })
	running.Go(func() { m.runSearches(ctx) })
	m.follow(ctx)
}

// follow makes one attempt after another, with back-off between them.
func (m *Mirror) follow(ctx context.Context) {
	for {
		began := time.Now()
		err := m.attempt(ctx)
		if ctx.Err() != nil {
			return
		}
		if time.Since(began) > steadyLength && m.failingSince.IsZero() {
			m.backOff.Reset()
		}
		wait := m.backOff.NextBackOff()
		if err != nil {
			wait = max(wait, m.handleFailure(err))
		}
		if !retry.Sleep(ctx, wait) {
			return
		}
	}
}

// attempt lists if it must, and then watches until the watch ends or is interrupted.
func (m *Mirror) attempt(ctx context.Context) error {
	if m.state == probing {
		if err := m.probe(ctx); err != nil {
			return err
		}
		m.state = listing
	}
	resumed := m.state == resuming && !m.requests.takeList()
	if !resumed {
		m.state = listing
		if err := m.list(ctx); err != nil {
			return err
		}
		m.state = resuming
	}
	return m.watch(ctx, resumed)
}
