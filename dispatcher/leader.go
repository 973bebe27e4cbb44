package dispatcher

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/crdbus/crdbus/dispatcher/internal/core"
	"github.com/crdbus/crdbus/dispatcher/internal/held"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/controllerstatus"
	"github.com/crdbus/crdbus/internal/election"
)

// standstillInterval is how often a leader that may not act looks whether it may again.
const standstillInterval = 100 * time.Millisecond

// Lead is one term of Run, for a caller that holds the election itself and then calls Close.
func (d *Dispatcher) Lead(ctx context.Context, term *election.Term) error {
	return d.role.Conn.UntilClosed(ctx, func(ctx context.Context) error { return d.lead(ctx, term) })
}

func (d *Dispatcher) lead(ctx context.Context, term *election.Term) error {
	conn := d.role.Conn
	store := held.New(held.Options{Stream: conn, Replicas: d.replicas, Leading: term.Valid, Logger: d.role.Log})
	start := core.Term{Epoch: term.Epoch, Previous: term.Previous, PreviousEnds: term.PreviousEnds, Roster: term.Roster, RosterKnown: term.RosterKnown}
	state := newSharedCore(core.New(start, time.Now()))
	status := controllerstatus.NewWriter(d.cluster, term, state, d.role.Log)
	watcher := &watcherRequests{watcher: conn.Watcher(), state: state}

	metrics, stopMetrics, err := observe(ctx, state)
	if err != nil {
		return err
	}
	defer stopMetrics()
	l := &leader{conn: conn, term: term, state: state, watcher: watcher, metrics: metrics, log: d.role.Log, reconnects: conn.Reconnects()}
	l.server, err = conn.ServeDispatcher(term.Epoch, &handler{term: term, state: state, watcher: watcher, status: status})
	if err != nil {
		return err
	}

	var running sync.WaitGroup
	running.Go(func() { store.Run(ctx, state.core, state.call) })
	running.Go(func() { status.Run(ctx) })
	running.Go(func() { l.followRoster(ctx) })
	l.run(ctx)
	l.server.Close()
	running.Wait()

	// The loop has ended, so nothing is granted after the leases have been listed.
	state.now().StepDown()
	l.storeRoster()
	store.StepDown(context.WithoutCancel(ctx), state.core)
	return nil
}

// leader is the loop of one term. It passes messages to the core, and carries out what the core decides.
type leader struct {
	conn    *bus.Conn
	server  *bus.DispatcherServer
	term    *election.Term
	state   *sharedCore
	watcher *watcherRequests
	metrics *metrics
	log     *slog.Logger
	// reconnects is the connection's count as of the last turn.
	reconnects uint64
	// standingStill says that the last turn found the leader unable to act.
	standingStill bool
}

// run returns when ctx has ended, and so have the requests that it made.
func (l *leader) run(ctx context.Context) {
	defer l.watcher.wait()
	l.server.Hello()
	l.watcher.fetchCatalog(ctx)
	alarm := time.NewTimer(0)
	defer alarm.Stop()
	for l.server.Turn(ctx, l.state.calls, alarm.C) {
		if !l.conn.Connected() || !l.term.Valid() {
			// No worker can renew a lease now, so none may expire, and nothing may be granted.
			l.standingStill = true
			alarm.Reset(standstillInterval)
			continue
		}
		l.act(ctx)
		alarm.Reset(time.Until(l.state.core.NextTick()))
	}
}

// storeRoster asks the election to store the roster, if it has changed.
func (l *leader) storeRoster() {
	if roster, changed := l.state.core.TakeRoster(); changed {
		l.term.SetRoster(roster)
		l.state.core.RosterStored(l.term.StoredRoster())
	}
}

// followRoster tells the core what has been stored of the roster, until ctx ends.
func (l *leader) followRoster(ctx context.Context) {
	for {
		select {
		case <-l.term.RosterStored():
			l.state.call(ctx, func() { l.state.core.RosterStored(l.term.StoredRoster()) })
		case <-ctx.Done():
			return
		}
	}
}

func (l *leader) act(ctx context.Context) {
	state := l.state.now()
	if reconnects := l.conn.Reconnects(); reconnects != l.reconnects {
		l.reconnects = reconnects
		state.StoodStill()
		l.server.Hello()
	} else if l.standingStill {
		state.StoodStill()
		l.server.Hello()
	}
	l.standingStill = false
	actions := state.Ready()
	l.storeRoster()
	for _, probe := range state.TakeProbes() {
		l.server.Probe(probe.Worker, probe.Message)
	}
	for _, delivery := range actions.Deliveries {
		traceWaits(ctx, delivery)
		l.server.Grant(delivery.Worker, delivery.Kind, delivery.Grants)
		l.metrics.recordWaits(ctx, delivery)
	}
	if actions.Demand != nil {
		l.server.Demand(*actions.Demand)
	}
	for _, resync := range actions.Resyncs {
		l.log.Info("resyncing", "controller", resync.Controller, "because", resync.Reason)
	}
	for _, scan := range actions.Scans {
		l.watcher.fetchPage(ctx, scan)
	}
	for _, replay := range actions.Replays {
		l.watcher.fetchHistory(ctx, replay)
	}
	if state.NeedsCatalog() {
		l.watcher.fetchCatalog(ctx)
	}
}
