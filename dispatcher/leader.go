package dispatcher

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/dispatcher/internal/core"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/controllerstatus"
	"github.com/crdbus/crdbus/internal/election"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/telemetry"
)

const (
	// Events past feedCapacity are dropped, which the core notices as a gap. Requests have their
	// own inbox, so that a flood of events costs no lease.
	feedCapacity    = 1 << 15
	requestCapacity = 1 << 13
	messagesPerTurn = 256
	watcherTimeout  = 5 * time.Second
)

// leader is the loop of one term. Only the loop touches the core; others go through call.
type leader struct {
	*Dispatcher
	conn     *bus.Conn
	log      *slog.Logger
	throttle telemetry.Throttle
	term     *election.Term
	core     *core.Core
	status   *controllerstatus.Writer
	metrics  metrics
	calls    chan func()
	running  sync.WaitGroup

	reconnects uint64
	// catalogAsked stays set after a failure, until the watcher's next pulse.
	catalogAsked, catalogPending bool
	held                         heldWriter
}

func newLeader(d *Dispatcher, term *election.Term) *leader {
	l := &leader{Dispatcher: d, conn: d.role.Conn, log: d.role.Log, term: term, calls: make(chan func())}
	l.status = controllerstatus.NewWriter(d.cluster, term, inLoop{l}, l.log)
	return l
}

func (l *leader) run(ctx context.Context) error {
	l.core = core.New(core.Term{Epoch: l.term.Epoch, Previous: l.term.Previous, Handover: l.readHandover(ctx)}, time.Now())
	l.reconnects = l.conn.Reconnects()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	feed, requests := make(chan *nats.Msg, feedCapacity), make(chan *nats.Msg, requestCapacity)
	stopFeed, err := l.conn.SubscribeAll(feed, bus.AllEvents, bus.AllKinds, bus.SubjectPulse)
	if err != nil {
		return err
	}
	defer stopFeed()
	stopRequests, err := l.conn.SubscribeAll(requests, bus.AllToDispatcher, bus.AllInspection, bus.AllUndelivered)
	if err != nil {
		return err
	}
	unobserve, err := l.observe(ctx)
	if err != nil {
		stopRequests()
		return err
	}
	defer unobserve()
	l.running.Go(func() { l.keepHeld(ctx) })
	l.running.Go(func() { l.status.Run(ctx) })
	bus.Publish(l.conn, bus.SubjectHello, protocol.None{})
	l.fetchCatalog(ctx)

	l.loop(ctx, feed, requests)
	stopRequests()
	l.running.Wait()
	l.stepDown(context.WithoutCancel(ctx))
	return nil
}

func (l *leader) loop(ctx context.Context, feed, requests <-chan *nats.Msg) {
	tick := time.NewTimer(0)
	defer tick.Stop()
	for {
		select {
		case msg := <-requests:
			l.handleRequest(msg)
		case msg := <-feed:
			l.handleFeed(msg)
		case call := <-l.calls:
			l.core.SetTime(time.Now())
			call()
		case <-tick.C:
		case <-ctx.Done():
			return
		}
		for range min(len(feed), messagesPerTurn) {
			l.handleFeed(<-feed)
		}
		for range len(requests) {
			l.handleRequest(<-requests)
		}
		l.core.SetTime(time.Now())
		if !l.conn.Connected() || !l.term.Valid() {
			tick.Reset(100 * time.Millisecond) // nobody can renew, so nothing may expire
			continue
		}
		l.act(ctx)
		tick.Reset(time.Until(l.core.NextTick()))
	}
}

// call runs f in the loop, and reports whether it did.
func (l *leader) call(ctx context.Context, f func()) bool {
	done := make(chan struct{})
	select {
	case l.calls <- func() { f(); close(done) }:
		<-done
		return true
	case <-ctx.Done():
		return false
	}
}

func (l *leader) handleFeed(msg *nats.Msg) {
	l.core.SetTime(time.Now())
	switch {
	case bus.IsObjectEvent(msg.Subject):
		bus.Handle(l.conn, msg, l.core.Event)
	case bus.IsKindRecord(msg.Subject):
		bus.Handle(l.conn, msg, l.core.KindChanged)
	case msg.Subject == bus.SubjectPulse:
		l.catalogAsked = false
		bus.Handle(l.conn, msg, func(pulse protocol.Pulse) {
			l.conn.HearPulse(pulse)
			l.core.Pulse(pulse)
		})
	}
}

func (l *leader) handleRequest(msg *nats.Msg) {
	l.core.SetTime(time.Now())
	switch msg.Subject {
	case bus.SubjectReports:
		answer(l, msg, func(reports protocol.Reports) (verdict protocol.Verdict) {
			if !l.core.Reports(reports) {
				verdict.Error = "the dispatcher has had no heartbeat from this worker"
			}
			return verdict
		})
	case bus.SubjectHeartbeat:
		answer(l, msg, l.core.Heartbeat)
	case bus.SubjectWake:
		answer(l, msg, l.core.Wake)
	case bus.SubjectForget:
		answer(l, msg, l.forget)
	case bus.SubjectStatus:
		answer(l, msg, func(protocol.None) protocol.Status { return l.core.Status() })
	case bus.SubjectExplain:
		answer(l, msg, l.core.Explain)
	default:
		if first, ok := bus.Undelivered(msg); ok {
			l.core.Undelivered(first)
		}
	}
}

// answer checks the term after the request came, so a lease that it renews ends before a
// successor's wait does.
func answer[Req, Reply any](l *leader, msg *nats.Msg, handle func(Req) Reply) {
	if l.term.Valid() {
		bus.Handle(l.conn, msg, func(request Req) { bus.Respond(l.conn, msg, handle(request)) })
	}
}

func (l *leader) act(ctx context.Context) {
	if reconnects := l.conn.Reconnects(); reconnects != l.reconnects {
		l.reconnects = reconnects
		l.core.Reconnected()
		bus.Publish(l.conn, bus.SubjectHello, protocol.None{})
	}
	actions := l.core.Ready()
	for _, delivery := range actions.Deliveries {
		subject := bus.RouteSubject(delivery.Worker)
		if delivery.Kind != (protocol.KindID{}) {
			subject = bus.WorkSubject(delivery.Kind, delivery.Worker)
		}
		traceWaits(ctx, subject, delivery)
		l.conn.Grant(subject, delivery.Grants)
		l.metrics.recordWaits(ctx, delivery)
	}
	if actions.Demand != nil {
		bus.Publish(l.conn, bus.SubjectDemand, actions.Demand)
	}
	for _, scan := range actions.Scans {
		l.running.Go(func() {
			page, err := bus.Request[protocol.KeysPage](ctx, l.conn, bus.SubjectKeys, scan.Request, watcherTimeout)
			page.Refused = page.Refused || err != nil
			l.call(ctx, func() { l.core.Scanned(scan.ID, page) })
		})
	}
	if l.core.NeedsCatalog() && !l.catalogAsked && !l.catalogPending {
		l.fetchCatalog(ctx)
	}
}

func (l *leader) fetchCatalog(ctx context.Context) {
	l.catalogAsked, l.catalogPending = true, true
	l.running.Go(func() {
		catalog, err := bus.Request[protocol.Catalog](ctx, l.conn, bus.SubjectCatalog, protocol.None{}, protocol.PulseSilence)
		l.call(ctx, func() {
			if l.catalogPending = false; err == nil && len(catalog.Kinds) > 0 {
				l.catalogAsked = false
				l.conn.HearPulse(catalog.Pulse)
				l.core.Catalog(catalog)
			}
		})
	})
}
