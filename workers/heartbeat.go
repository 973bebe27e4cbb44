package workers

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/protocol"
)

// orphanPatience is how long a reconcile waits, past its lease, for a dispatcher to adopt it.
const orphanPatience = 30 * time.Second

var (
	errLeaseRefused = errors.New("the key's lease went to another worker")
	errBusLost      = errors.New("the key's lease ran out while NATS was out of reach")
	errOrphaned     = errors.New("the key's lease ran out and no dispatcher came")
)

// heartbeat keeps the dispatcher informed, and the worker subscribed to the kinds that exist.
// One goroutine owns it.
type heartbeat struct {
	*Worker
	handle        func(protocol.Grants, *nats.Msg)
	sequence      uint64
	subscriptions map[protocol.KindID]*nats.Subscription
	offers        map[string]protocol.KindID
	drained       []string
	// waiting is what was last logged of each controller's missing kinds.
	waiting map[string]string
}

func newHeartbeat(life context.Context, w *Worker) *heartbeat {
	return &heartbeat{
		Worker: w, subscriptions: map[protocol.KindID]*nats.Subscription{},
		handle: func(grants protocol.Grants, _ *nats.Msg) { w.accept(life, grants) },
	}
}

// introduce sends a heartbeat with everything in it, for a dispatcher that may know nothing.
func (w *Worker) introduce() {
	w.mu.Lock()
	w.acknowledged = 0
	w.mu.Unlock()
	signal(w.beatNow)
}

func (h *heartbeat) run(ctx context.Context) {
	due := time.NewTimer(0)
	defer due.Stop()
	for urgent := true; ; {
		kindsChanged, busChanged := h.kinds.Changed(), h.conn.Changed()
		controllers, revision := h.allControllers()
		if h.adjustOffers(controllers) || urgent {
			lease := defaultLease
			for _, c := range controllers {
				lease = min(lease, c.spec.Lease)
			}
			due.Reset(lease / 4)
			h.beat(ctx, controllers, revision, lease/2)
		}
		urgent = true
		select {
		case <-kindsChanged:
			urgent = false
		case <-busChanged:
			h.introduce()
		case <-h.beatNow:
		case <-due.C:
		case <-ctx.Done():
			return
		}
	}
}

// adjustOffers subscribes to the work of each established kind, and reports whether the offers changed.
func (h *heartbeat) adjustOffers(controllers []*controller) bool {
	offers, waiting := map[string]protocol.KindID{}, map[string]string{}
	for _, c := range controllers {
		name := c.spec.Name
		waiting[name] = h.logWaiting(c)
		kind, _ := h.kinds.Lookup(c.spec.Sources[0].Ref)
		offered, wasOffered := h.offers[name]
		switch {
		case c.removing.Load() || protocol.Stops(h.problems.all()[name]):
		case kind.State.Usable() && kind.Watch != 0:
			offers[name] = kind.KindID
		case wasOffered && (!kind.Missing() || !slices.Contains(h.drained, name)):
			offers[name] = offered
		}
	}
	h.waiting, h.drained = waiting, nil
	if maps.Equal(offers, h.offers) {
		return false
	}
	needed := map[protocol.KindID]bool{}
	for name, kind := range offers {
		if needed[kind] = true; h.subscriptions[kind] != nil {
			continue
		}
		sub, err := bus.Subscribe(h.conn, bus.WorkSubject(kind, h.id), h.handle)
		if err != nil {
			delete(offers, name)
			continue
		}
		h.subscriptions[kind] = sub
	}
	for kind, sub := range h.subscriptions {
		if !needed[kind] {
			_ = sub.Drain() // fails only when the connection is closed
			delete(h.subscriptions, kind)
		}
	}
	// A failure needs no care: a reconnect restores the subscriptions before any heartbeat.
	_ = h.conn.Flush(minLease / 2)
	h.offers = offers
	return true
}

func (h *heartbeat) logWaiting(c *controller) string {
	var missing []string
	for _, s := range c.spec.Sources {
		if kind, _ := h.kinds.Lookup(s.Ref); s.Role.Gates() && !kind.State.Usable() {
			if kind.Reason == protocol.ReasonNoWatcher || kind.Reason == protocol.ReasonListing {
				return h.waiting[c.spec.Name]
			}
			missing = append(missing, kind.GroupResource().String()+" ("+string(kind.Reason)+")")
		}
	}
	waiting := strings.Join(missing, ", ")
	if before := h.waiting[c.spec.Name]; waiting != before && waiting != "" {
		c.log.Info("waiting for kinds", "kinds", waiting)
	} else if waiting != before {
		c.log.Info("its kinds are established")
	}
	return waiting
}

func (h *heartbeat) beat(ctx context.Context, controllers []*controller, revision uint64, timeout time.Duration) {
	h.sequence++
	beat := protocol.Heartbeat{
		Worker: h.id, Sequence: h.sequence, Declaration: revision, Declares: !h.isAcknowledged(revision),
		Offers: h.offers, Problems: h.problems.all(), Prefetch: h.extraSlots(), Serving: h.serving.Load(), Draining: h.draining.Load(),
	}
	if beat.Declares {
		for _, c := range controllers {
			beat.Controllers = append(beat.Controllers, c.spec)
		}
	}
	sentAt := time.Now()
	beat.DisownsUnlisted = beat.Declares
	beat.Leases = h.leases.beating(h.sequence, sentAt, beat.DisownsUnlisted)
	ack, err := bus.Request[protocol.HeartbeatReply](ctx, h.conn, bus.SubjectHeartbeat, beat, timeout)
	if err != nil {
		h.unanswered(ctx, err, timeout)
		return
	}
	h.leases.renew(beat.Leases, ack, sentAt)
	h.drained = ack.Drained
	for _, c := range controllers {
		if at, serves := ack.Resynced[c.spec.Name]; serves {
			c.recall(ctx, at)
		}
	}
	h.mu.Lock()
	for name, reason := range ack.Rejected {
		if h.rejected[name] != reason {
			h.log.Error("the dispatcher refuses a controller", "controller", name, "reason", reason)
		}
	}
	h.acknowledged, h.rejected = ack.Declaration, ack.Rejected
	h.mu.Unlock()
	h.acked.notify()
	if ack.Declaration != revision && !beat.Declares {
		signal(h.beatNow)
	}
}

// unanswered cancels nothing while only the dispatcher is missing: its successor adopts the leases.
func (h *heartbeat) unanswered(ctx context.Context, err error, timeout time.Duration) {
	if ctx.Err() != nil || errors.Is(err, protocol.ErrInterrupted) {
		return
	}
	cause, patience := errOrphaned, orphanPatience
	if !errors.Is(err, nats.ErrNoResponders) && (!h.conn.Connected() || h.conn.Flush(timeout) != nil) {
		cause, patience = errBusLost, 0
	} else if h.throttle.Allow("dispatcher") {
		h.log.Info("waiting for a dispatcher", "error", err)
	}
	h.leases.revokeWhere(cause, func(t *task) bool { return time.Since(t.deadline) > patience })
}

// leave lets the dispatcher regrant at once whatever this worker had.
func (h *heartbeat) leave(ctx context.Context) {
	h.leases.revokeWhere(errShuttingDown, func(*task) bool { return true })
	beat := protocol.Heartbeat{Worker: h.id, Sequence: h.sequence + 1, Leaving: true}
	_, _ = bus.Request[protocol.HeartbeatReply](ctx, h.conn, bus.SubjectHeartbeat, beat, partingTimeout) // or the leases lapse
}
