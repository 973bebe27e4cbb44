package watcher

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/election"
	"github.com/crdbus/crdbus/internal/kinds"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/telemetry"
)

const (
	// streamPatience is how long the first events wait for their stream to exist. A successor's
	// nearly always does, and edits are waiting.
	streamPatience    = time.Second
	successorPatience = 150 * time.Millisecond
)

// leader is the state of one term.
type leader struct {
	*Watcher
	conn     *bus.Conn
	log      *slog.Logger
	throttle telemetry.Throttle
	term     *election.Term
	running  sync.WaitGroup
	// fence is the highest one heard of. A list that starts now includes every write before it.
	fence      atomic.Pointer[protocol.Fence]
	rediscover chan struct{}

	// mu is taken before any store's lock, except that of the CRDs' own store.
	mu sync.RWMutex
	// public is set once CRDs and discovery have both been tried. Nothing is published before.
	public  bool
	catalog kinds.Catalog
	// implied is what was last published for wanted kinds that have no record.
	implied map[protocol.KindID]protocol.Kind

	crds       map[string]map[string]*apiextensionsv1.CustomResourceDefinition // by group and name
	crdTrouble protocol.Condition
	// custom remembers deleted CRDs too, because discovery lags behind them.
	custom     sets.Set[schema.GroupResource]
	discovered discovered

	demand  protocol.DemandID
	wants   map[string][]protocol.Want // by group
	watches map[protocol.KindID]*watch
	// stores also holds stopped ones, until their last changes have had time to be routed.
	stores    map[uint64]*store
	lastWatch uint64
}

func newLeader(w *Watcher, term *election.Term) *leader {
	l := &leader{
		Watcher: w, conn: w.role.Conn, log: w.role.Log, term: term,
		rediscover: make(chan struct{}, 1),
		implied:    map[protocol.KindID]protocol.Kind{},
		crds:       map[string]map[string]*apiextensionsv1.CustomResourceDefinition{},
		custom:     sets.New[schema.GroupResource](),
		watches:    map[protocol.KindID]*watch{},
		stores:     map[uint64]*store{},
	}
	l.fence.Store(&protocol.Fence{})
	l.catalog.Replace(protocol.Catalog{Pulse: protocol.Pulse{Catalog: protocol.Position{Epoch: term.Epoch, Count: 1}}})
	return l
}

func (l *leader) run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer func() {
		cancel()
		// Whoever holds the lock may be starting a watch; after it, none starts.
		l.mu.Lock()
		l.public = false
		l.mu.Unlock()
		l.running.Wait()
	}()

	crdsTried, discoveryTried := make(chan struct{}), make(chan struct{})
	feedFound, kindsFound := make(chan struct{}, 1), make(chan struct{}, 1)
	l.running.Go(func() { l.watchCRDs(ctx, sync.OnceFunc(func() { close(crdsTried) })) })
	l.running.Go(func() { l.discover(ctx, sync.OnceFunc(func() { close(discoveryTried) })) })
	l.running.Go(func() { l.conn.KeepStream(ctx, bus.StreamEvents, l.replicas, func() { signal(feedFound) }) })
	l.running.Go(func() { l.conn.KeepStream(ctx, bus.StreamKinds, l.replicas, func() { signal(kindsFound) }) })
	patience := streamPatience
	if l.term.Previous != 0 {
		patience = successorPatience
	}
	select {
	case <-feedFound:
	case <-time.After(patience):
	}
	for _, tried := range []chan struct{}{crdsTried, discoveryTried} {
		select {
		case <-tried:
		case <-ctx.Done():
			return nil
		}
	}

	stop, err := l.serve(ctx)
	if err != nil {
		return err
	}
	defer stop()
	unobserve, err := l.observe()
	if err != nil {
		return err
	}
	defer unobserve()
	l.goPublic(ctx)
	l.running.Go(func() { l.keepLastValues(ctx, kindsFound) })

	ticker := time.NewTicker(protocol.PulseInterval)
	defer ticker.Stop()
	for {
		busChanged := l.conn.Changed()
		l.tidy(ctx)
		l.mu.RLock()
		publish(l, bus.SubjectPulse, l.pulse())
		l.mu.RUnlock()
		select {
		case <-ticker.C:
		case <-busChanged:
		case <-ctx.Done():
			return nil
		}
	}
}

func (l *leader) goPublic(ctx context.Context) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.refreshAll(ctx)
	l.public = true
	for _, kind := range l.catalog.All() {
		if kind.UID != "" {
			publish(l, bus.EventSubject(kind.KindID, protocol.Lifecycle), l.kindEvent(kind))
		}
	}
}

// keepLastValues fills the stream of kind records whenever it is new to this term.
func (l *leader) keepLastValues(ctx context.Context, found <-chan struct{}) {
	for {
		select {
		case <-found:
		case <-ctx.Done():
			return
		}
		err := l.conn.RewriteKinds(ctx, func() {
			l.mu.RLock()
			defer l.mu.RUnlock()
			all := l.catalog.All()
			for _, kind := range l.implied {
				all = append(all, kind)
			}
			for _, kind := range all {
				publish(l, bus.KindSubject(kind.KindID), l.kindEvent(kind))
			}
		})
		if err != nil && ctx.Err() == nil {
			l.log.Warn("outdated kind records stay in their stream", "error", err)
		}
	}
}

// pulse needs mu.
func (l *leader) pulse() protocol.Pulse {
	pulse := protocol.Pulse{
		Catalog: l.catalog.Position(), Demand: l.demand, Reconnects: l.conn.Reconnects(),
		Sequences: make(map[uint64]uint64, len(l.stores)),
	}
	for number, s := range l.stores {
		pulse.Sequences[number] = s.announced.Load()
	}
	return pulse
}

func (l *leader) hearFence(fence protocol.Fence) {
	for known := l.fence.Load(); known.Compare(fence) < 0 && !l.fence.CompareAndSwap(known, &fence); {
		known = l.fence.Load()
	}
}

func publish[M any](l *leader, subject string, message M) {
	if l.term.Valid() {
		bus.Publish(l.conn, subject, message)
	}
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
