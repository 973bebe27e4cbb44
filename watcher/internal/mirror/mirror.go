// Package mirror keeps one store equal to one kind on the API server, by listing and watching. It
// knows nothing of elections or of the bus. It guarantees:
//
//   - The store serves only after a consistent list, and stops when a failure may have lost a change.
//   - A watch that merely ends is resumed, with no new list.
//   - The store passes a fence only when it has every write that the fence stands for.
//   - Every failure is retried with back-off for as long as Run lasts, and one that persists is reported.
package mirror

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
	"github.com/crdbus/crdbus/watcher/internal/store"
)

const (
	// A watch lasts between watchLength and twice that, so that the kinds do not reconnect together.
	watchLength = 5 * time.Minute
	// The API server sends a bookmark two seconds before a watch ends, so a watch of this length
	// gets one after a second.
	bookmarkWatchLength = 3 * time.Second

	firstRetry   = 5 * time.Millisecond
	longestRetry = 2 * time.Second
	// steadyLength is how long a successful attempt must last for the back-off to start over.
	steadyLength = time.Second
	// tooLargeRetry is long because each attempt reads as much as the limit allows.
	tooLargeRetry = time.Minute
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
	// Since, unless zero, is the resourceVersion to which the store's history should reach back.
	Since uint64
	// MaxBytes bounds the JSON that the store keeps.
	MaxBytes int64
	// Report receives the kind's condition, one call at a time, and may get the same one again.
	// It learns that the kind is established before the store takes any event from the watch.
	Report func(protocol.Condition)
}

// Mirror keeps one store current while Run lasts.
type Mirror struct {
	source   Source
	store    *store.Store
	fence    *LatestFence
	maxBytes int64

	reporter    reporter
	requests    requests
	schema      schemaChanges
	fenceNeeded notify.Signal

	// Only the goroutine of follow uses these.
	state state
	// failingSince is zero unless an attempt has failed since the store last began to serve.
	failingSince time.Time
}

// New makes a mirror. It makes no request.
func New(opts Options) *Mirror {
	return &Mirror{
		source: opts.Source, store: opts.Store, fence: opts.Fence, maxBytes: opts.MaxBytes,
		reporter:    reporter{send: opts.Report},
		schema:      schemaChanges{added: notify.NewSignal()},
		fenceNeeded: notify.NewSignal(),
	}
}

// Run keeps the store current until ctx ends. It can be called once.
func (m *Mirror) Run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { m.reporter.reportSlowStart(ctx) })
	running.Go(func() { m.passFences(ctx) })
	running.Go(func() { m.listAfterSchemaChanges(ctx) })
	m.follow(ctx)
}

// follow makes one attempt after another, with back-off between them.
func (m *Mirror) follow(ctx context.Context) {
	schedule := retry.Schedule(firstRetry, longestRetry)
	for {
		began := time.Now()
		err := m.attempt(ctx)
		if ctx.Err() != nil {
			return
		}
		if time.Since(began) > steadyLength && m.failingSince.IsZero() {
			schedule.Reset()
		}
		wait := schedule.NextBackOff()
		if err != nil {
			m.handleFailure(err)
		}
		if errors.Is(err, ErrTooLarge) {
			m.store.Discard()
			wait = tooLargeRetry
		}
		if !retry.Sleep(ctx, wait) {
			return
		}
	}
}

// attempt lists if it must, and then watches until the watch ends or is interrupted.
func (m *Mirror) attempt(ctx context.Context) error {
	if m.requests.takeList() && m.state == resuming {
		m.state = listing
	}
	if m.state != listing {
		restored, err := m.serverWentBack(ctx)
		if err != nil {
			return err
		}
		if restored {
			m.state = listing
		}
	}
	if m.state == listing {
		if err := m.list(ctx); err != nil {
			return err
		}
		m.state = resuming
	}
	if err := m.watch(ctx); err != nil {
		return watchError{err}
	}
	return nil
}

// serverWentBack detects a restore of etcd. The API server would accept a watch from a version
// that it has not reached, and would drop every event until it got there.
func (m *Mirror) serverWentBack(ctx context.Context) (bool, error) {
	versions, err := m.source.VersionList(ctx, 1)
	if err != nil {
		return false, err
	}
	return versions.Version < m.store.Version(), nil
}

func (m *Mirror) list(ctx context.Context) error {
	m.store.BeginList()
	list := store.List{Fence: m.fence.Get(), Schema: m.schema.settled()}
	var size int64
	for next := ""; ; {
		page, err := m.source.List(ctx, next)
		if err != nil {
			return err
		}
		for _, doc := range page.Objects {
			size += int64(len(doc))
		}
		if size > m.maxBytes {
			return ErrTooLarge
		}
		list.Objects = append(list.Objects, page.Objects...)
		if page.Next == "" {
			list.Version = page.Version
			m.store.Replace(list)
			return nil
		}
		next = page.Next
	}
}

func (m *Mirror) watch(ctx context.Context) error {
	ctx, interrupt := context.WithCancel(ctx)
	defer interrupt()
	length := watchLength + rand.N(watchLength)
	if m.requests.beginWatch(interrupt) {
		length = bookmarkWatchLength
	}
	err := m.applyWatch(ctx, length)
	if ctx.Err() != nil {
		return nil // A watch that was interrupted has not failed.
	}
	if m.schema.mayHaveEndedWatch() {
		m.requests.askForList()
	}
	return err
}

// applyWatch opens a watch and gives its events to the store.
func (m *Mirror) applyWatch(ctx context.Context, length time.Duration) error {
	stream, err := m.source.Watch(ctx, m.store.Version(), length)
	if err != nil {
		return err
	}
	defer stream.Close()
	if m.state == probing {
		m.state = listing
		return nil
	}
	m.store.Serve()
	m.failingSince = time.Time{}
	m.reporter.reportServing()
	for {
		eventType, doc, err := stream.Next()
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case eventType == watch.Bookmark:
			m.store.Advance(doc.Summary().Version())
		case eventType == watch.Deleted:
			m.store.Delete(doc)
		default:
			m.store.Put(doc)
		}
		if m.store.Bytes() > m.maxBytes {
			return ErrTooLarge
		}
	}
}

// watchError marks the failure of a watch, as opposed to that of a list.
type watchError struct{ error }

func (e watchError) Unwrap() error { return e.error }

// handleFailure chooses the state for the next attempt, and reports a failure that is not routine.
func (m *Mirror) handleFailure(err error) {
	if m.failingSince.IsZero() {
		m.failingSince = time.Now()
	}
	// The API server answers 404 and then 429 for a moment after a kind is established.
	early := time.Since(m.failingSince) < startPatience
	if early && apierrors.IsTooManyRequests(err) {
		return
	}

	_, watchFailed := errors.AsType[watchError](err)
	refused := apierrors.IsForbidden(err) || apierrors.IsTooManyRequests(err)
	if refused && (watchFailed || m.state == probing) {
		m.state = probing
	} else {
		m.state = listing
	}
	m.store.Outdate()

	routine := apierrors.IsResourceExpired(err) || apierrors.IsGone(err) || (early && apierrors.IsNotFound(err))
	if !routine {
		m.reporter.report(conditionOf(err))
	}
}
