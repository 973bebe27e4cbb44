package watcher

import (
	"context"
	"errors"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v4"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	apiwatch "k8s.io/apimachinery/pkg/watch"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	watchLength = 5 * time.Minute
	// startPatience is how long a slow list, or a new kind's 404 and 429, go unreported.
	startPatience = 2 * time.Second
	// schemaSettling is how long a watch may go on pruning with a CRD's old schema. The server
	// closes such a watch, so one that ends within schemaMemory of a change is listed again too.
	schemaSettling = 2 * time.Second
	schemaMemory   = time.Minute
	tooLargeRetry  = time.Minute
)

var (
	healthy = protocol.Condition{State: protocol.Established}
	listing = protocol.Condition{State: protocol.Pending, Reason: protocol.ReasonListing, Message: "it is being listed"}
)

// reflector keeps one store equal to one kind.
type reflector struct {
	*leader
	kind  protocol.KindID
	store *store
	// keep copies what is stored of an object out of the response.
	keep   func(json string) document.Document
	report func(protocol.Condition)

	interrupt, doubt chan struct{}
	relist, hurry    atomic.Bool
	schemaChangedAt  atomic.Pointer[time.Time]
	// watchRefused is touched only by run.
	watchRefused bool
}

func (l *leader) newReflector(s *store, report func(protocol.Condition)) *reflector {
	r := &reflector{
		leader: l, kind: s.kind, store: s, report: report,
		keep:      func(json string) document.Document { return document.Document(strings.Clone(json)) },
		interrupt: make(chan struct{}, 1), doubt: make(chan struct{}, 1),
	}
	if s.kind.IsSecret() {
		r.keep = secretMetadata
	}
	r.relist.Store(true)
	r.schemaChangedAt.Store(&time.Time{})
	return r
}

func (r *reflector) run(ctx context.Context) {
	retry := backoff.NewExponentialBackOff(backoff.WithInitialInterval(5*time.Millisecond),
		backoff.WithMaxInterval(2*time.Second), backoff.WithMaxElapsedTime(0))
	var failingSince time.Time
	slow := time.AfterFunc(startPatience, func() { r.report(listing) })
	defer slow.Stop()
	for {
		began := time.Now()
		err := r.cycle(ctx, func() {
			slow.Stop()
			failingSince = time.Time{}
			r.report(healthy)
		})
		if ctx.Err() != nil {
			return
		}
		if time.Since(began) > time.Second && failingSince.IsZero() {
			retry.Reset()
		}
		wait := retry.NextBackOff()
		if err != nil {
			if failingSince.IsZero() {
				failingSince = time.Now()
			}
			if trouble, ok := r.recoverFrom(err, time.Since(failingSince) < startPatience); ok {
				slow.Stop()
				r.report(trouble)
			}
			if errors.Is(err, errTooLarge) {
				r.store.drop()
				wait = tooLargeRetry
			}
		}
		if !sleep(ctx, wait) {
			return
		}
	}
}

// recoverFrom prepares the next cycle, and says whether the failure is worth reporting.
func (r *reflector) recoverFrom(err error, early bool) (protocol.Condition, bool) {
	if early && apierrors.IsTooManyRequests(err) {
		return protocol.Condition{}, false
	}
	// A list is of no use until the server accepts a watch again.
	failed, _ := errors.AsType[verbError](err)
	r.watchRefused = (r.watchRefused || failed.verb == "watch") && (apierrors.IsForbidden(err) || apierrors.IsTooManyRequests(err))
	if !r.watchRefused {
		r.relist.Store(true)
	}
	r.store.setPhase(outdated)
	if apierrors.IsResourceExpired(err) || apierrors.IsGone(err) || (early && apierrors.IsNotFound(err)) {
		return protocol.Condition{}, false
	}
	trouble := protocol.Condition{State: protocol.Unavailable, Message: err.Error()}
	switch {
	case errors.Is(err, errTooLarge):
		trouble.Reason = protocol.ReasonTooLarge
	case apierrors.IsForbidden(err):
		trouble.Reason = protocol.ReasonForbidden
	case strings.Contains(err.Error(), "conversion webhook"):
		trouble.Reason = protocol.ReasonConversionFailing
	case apierrors.IsNotFound(err):
		trouble.State, trouble.Reason = protocol.Pending, protocol.ReasonNotEstablished
		signal(r.rediscover)
	default:
		trouble.State, trouble.Reason = protocol.Unknown, protocol.ReasonUnreachable
	}
	return trouble, true
}

// cycle lists if it must, then watches until the watch ends or is interrupted.
func (r *reflector) cycle(ctx context.Context, opened func()) error {
	if !r.relist.Load() {
		// After an etcd restore the server accepts a watch from the future, and drops its events.
		now, err := r.api.list(ctx, r.kind, listOptions{limit: 1, metadataOnly: true, maxBytes: r.maxKindBytes})
		if err != nil {
			return err
		}
		if now.version < r.store.lastVersion() {
			r.relist.Store(true)
		}
	}
	if r.relist.Swap(false) {
		if err := r.list(ctx); err != nil {
			r.relist.Store(true)
			return err
		}
	}

	watchCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		select {
		case <-r.interrupt:
			cancel()
		case <-watchCtx.Done():
		}
	}()
	length := watchLength + rand.N(watchLength) // spreads reconnects
	if r.hurry.Swap(false) {
		length = bookmarkWatchLength
	}
	err := r.api.watch(watchCtx, r.kind, r.store.lastVersion(), length, func() {
		if r.watchRefused {
			r.watchRefused = false
			r.relist.Store(true)
			cancel()
			return
		}
		r.store.setPhase(serving)
		opened()
	}, r.handle)
	if watchCtx.Err() != nil {
		return nil // an interrupted watch has not failed
	}
	if age := time.Since(*r.schemaChangedAt.Load()); age > schemaSettling && age < schemaMemory {
		r.relist.Store(true)
	}
	return err
}

func (r *reflector) handle(typ apiwatch.EventType, object string) error {
	if typ == apiwatch.Bookmark {
		r.store.advance(protocol.ParseVersion(document.Document(object).Summary().ResourceVersion))
		return nil
	}
	if r.store.apply(r.keep(object), typ == apiwatch.Deleted) > r.maxKindBytes {
		return errTooLarge
	}
	return nil
}

func (r *reflector) list(ctx context.Context) error {
	r.store.setPhase(filling)
	fence, schemaChangedAt := *r.fence.Load(), r.schemaChangedAt.Load()
	settled := time.Since(*schemaChangedAt) >= schemaSettling
	var docs []document.Document
	var size int64
	for opts := (listOptions{limit: pageSize, maxBytes: r.maxKindBytes}); ; {
		page, err := r.api.list(ctx, r.kind, opts)
		if err != nil {
			return err
		}
		for _, item := range page.items {
			doc := r.keep(item.Raw)
			docs, size = append(docs, doc), size+int64(len(doc))
		}
		if size > r.maxKindBytes {
			return errTooLarge
		}
		if opts.next = page.next; opts.next == "" {
			r.store.replace(docs, page.version, fence)
			if settled {
				r.store.trustBodies(schemaChangedAt)
			}
			return nil
		}
	}
}

// schemaChanged sends reads to the API server until the kind has been listed under its new schema.
// A body pruned by the old one has the current resourceVersion, so an update from it would erase fields.
func (r *reflector) schemaChanged() {
	now := time.Now()
	r.store.distrustBodies(&now)
	r.schemaChangedAt.Store(&now)
	time.AfterFunc(schemaSettling, r.listAgain)
}

func (r *reflector) listAgain() {
	r.relist.Store(true)
	signal(r.interrupt)
}

func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
