package watcher

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/election"
	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
	"github.com/crdbus/crdbus/watcher/internal/watches"
)

const (
	// tidyInterval is how often unwanted watches are stopped, and aged history is dropped.
	tidyInterval = 500 * time.Millisecond
	// demandPatience is how long a watcher listens for a Demand before it concludes that no dispatcher leads.
	demandPatience = 3 * protocol.DemandInterval
)

// replica is a watcher's copy of the cluster: the catalog, and a store for each demanded kind. It is
// kept current whether or not the watcher leads, and whether or not it has the bus.
type replica struct {
	conn           *bus.Conn
	log            *slog.Logger
	streamReplicas int

	crds      *crdFollower
	discovery *discoveryPoller
	kinds     *lifecycle
	objects   *watches.Set
	publisher *publisher

	// filled is closed once the catalog has both the CRDs and discovery. One that lacked either would
	// show existing kinds as Absent.
	filled chan struct{}
	// knowsDemand is set once a Demand has been taken, or none came.
	knowsDemand atomic.Bool
	// term is nil on a standby.
	term atomic.Pointer[election.Term]
	// withheld counts the messages that were not sent because the term was in doubt.
	withheld atomic.Uint64
}

// withReplica keeps a new replica current for as long as use runs.
func (w *Watcher) withReplica(ctx context.Context, use func(context.Context, *replica) error) error {
	// The replica outlasts ctx, so that a term which is ending never answers from stopped watches.
	following, stopFollowing := context.WithCancel(context.WithoutCancel(ctx))
	defer stopFollowing()
	r := w.newReplica(following)
	w.replica.Store(r)
	defer w.replica.Store(nil)

	stopObserving, err := observe(r.objects)
	if err != nil {
		return err
	}
	defer stopObserving()

	var running sync.WaitGroup
	defer r.objects.Wait() // This comes last, because the other goroutines can start watches.
	defer running.Wait()
	defer stopFollowing()
	running.Go(func() { r.crds.mirror.Run(following) })
	running.Go(func() { r.discovery.run(following) })
	running.Go(func() { r.followDemand(following) })
	running.Go(func() { r.followIndexValues(following) })
	running.Go(func() { r.tidy(following) })
	return use(ctx, r)
}

func (w *Watcher) newReplica(ctx context.Context) *replica {
	conn, log := w.role.Conn, w.role.Log
	r := &replica{conn: conn, log: log, streamReplicas: w.streamReplicas, filled: make(chan struct{})}
	feed := conn.WatcherFeed(r.maySend)
	rediscover := notify.NewSignal()
	r.objects = watches.New(watches.Options{MaxKindBytes: w.maxKindBytes, Source: w.api.Source, Publisher: feed.ObjectPublisher})
	r.publisher = newPublisher(feed, r.objects, r.losses)
	r.kinds = newLifecycle(lifecycleOptions{publisher: r.publisher, watches: r.objects, rediscover: rediscover, log: log})
	r.crds = newCRDFollower(ctx, w.api.CRDSource(), w.maxKindBytes, r.kinds, log)
	r.discovery = &discoveryPoller{api: w.api, kinds: r.kinds, log: log, sooner: rediscover}
	return r
}

// followDemand waits for the catalog to be filled, and then gives it each Demand until ctx ends. A
// demand that came sooner would make every kind look as if it had only just been installed.
func (r *replica) followDemand(ctx context.Context) {
	if !r.crds.awaitFirstList(ctx) || !r.discovery.await(ctx, time.Time{}) {
		return
	}
	stop, err := r.conn.FollowDemand(func(demand protocol.Demand) {
		r.kinds.setDemand(ctx, demand)
		r.knowsDemand.Store(true)
	})
	if err != nil {
		return // The connection is closed for good, which ends the role.
	}
	defer stop()
	close(r.filled)
	if awaitSteadyBus(ctx, r.conn, demandPatience) {
		r.knowsDemand.Store(true)
	}
	<-ctx.Done()
}

// followIndexValues gives a standby the leader's field indexes, so that a takeover need not build them again.
func (r *replica) followIndexValues(ctx context.Context) {
	stop, err := r.conn.FollowIndexValues(func(values protocol.IndexValues) {
		if r.term.Load() == nil {
			r.objects.PostIndex(values)
		}
	})
	if err != nil {
		return // The connection is closed for good, which ends the role.
	}
	defer stop()
	<-ctx.Done()
}

// awaitSteadyBus reports whether the connection stayed up for a time before ctx ended.
func awaitSteadyBus(ctx context.Context, conn *bus.Conn, length time.Duration) bool {
	for {
		select {
		case <-conn.Changed():
		case <-time.After(length):
			if conn.Connected() {
				return true
			}
		case <-ctx.Done():
			return false
		}
	}
}

func (r *replica) tidy(ctx context.Context) {
	for retry.Sleep(ctx, tidyInterval) {
		r.kinds.tick(ctx)
		r.objects.Tidy()
		r.crds.store.Tidy()
	}
}

func (r *replica) leading() bool {
	term := r.term.Load()
	return term != nil && term.Valid()
}

// maySend is asked before each message is sent. A term can be in doubt for a while and then go on.
func (r *replica) maySend() bool {
	leading := r.leading()
	if !leading {
		r.withheld.Add(1)
	}
	return leading
}

// losses rises whenever messages may have been lost.
func (r *replica) losses() uint64 { return r.conn.Reconnects() + r.withheld.Load() }

// warm fails while a term that began now could not serve every demanded kind at once. A kind that
// is broken does not count, or it would hold up every rolling update.
func (r *replica) warm() error {
	select {
	case <-r.filled:
	default:
		return errors.New("still listing the CRDs and the API server's other kinds")
	}
	if crds := r.crds.condition.Load(); crds.Reason == protocol.ReasonUnreachable {
		return fmt.Errorf("cannot list the CRDs: %s", crds.Message)
	}
	if !r.knowsDemand.Load() {
		return errors.New("waiting for the dispatcher to say which kinds are needed")
	}
	if listing := *r.kinds.listing.Load(); len(listing) > 0 {
		return fmt.Errorf("still listing %s", strings.Join(listing, ", "))
	}
	return nil
}
