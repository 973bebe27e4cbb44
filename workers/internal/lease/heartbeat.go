package lease

import (
	"context"
	"errors"
	"time"

	"github.com/crdbus/crdbus/internal/leaseholder"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	// slowestPace is the lease length that paces the heartbeats of a worker whose leases are all
	// longer, or that has no controller. The dispatcher forgets a worker that is silent for long.
	slowestPace = 2 * time.Second
	// leaveTimeout bounds the wait for the reply to the last heartbeat.
	leaveTimeout = time.Second
	// pendingPace is the time between heartbeats while writes wait for the dispatcher to confirm a lease.
	pendingPace = 100 * time.Millisecond
)

// sendHeartbeats sends one heartbeat at a time until ctx ends.
func (h *Holder) sendHeartbeats(ctx context.Context, inbox Inbox, work Work) {
	offers := offers{catalog: h.opts.Catalog, inbox: inbox}
	waits := waitLog{catalog: h.opts.Catalog, log: h.opts.Log}
	timer := time.NewTimer(slowestPace)
	defer timer.Stop()
	for due := true; ; {
		kindsChanged, busChanged := h.opts.Catalog.Changed(), inbox.Changed()
		state := work.State()
		problems := h.problems.withWaitsOf(state.Controllers)
		if h.confirmed.dispatcherTooOld() {
			state.Draining, problems = true, stoppedByOldDispatcher(state.Controllers)
		}
		waits.update(state.Controllers)
		offersChanged := offers.update(state.Controllers, problems)
		if due || offersChanged {
			every, timeout := leaseholder.Pace(shortestLease(state.Controllers))
			timer.Reset(every)
			heartbeat := h.declare(state)
			heartbeat.Offers, heartbeat.Problems, heartbeat.Prefetch = offers.current, problems, work.Prefetch()
			h.leases.update(func(rules *leaseholder.Table) { rules.Send(&heartbeat, time.Now()) })
			reply := h.exchange(ctx, heartbeat, timeout)
			for _, listed := range heartbeat.Leases {
				if listed.Hung {
					work.Hung(listed.Lease)
				}
			}
			if len(reply.Pending) > 0 {
				timer.Reset(pendingPace)
			}
			offers.drained = reply.Drained
			for controller, at := range reply.Resynced {
				work.Resynced(ctx, controller, at)
			}
		}

		due = true
		select {
		case <-kindsChanged:
			due = false // Most kinds are of no concern to this worker.
		case <-busChanged:
			h.confirmed.forget()
		case <-h.helloHeard:
			h.confirmed.forget()
		case <-h.heartbeatDue:
		case <-timer.C:
		case <-ctx.Done():
			return
		}
	}
}

func shortestLease(controllers []Controller) time.Duration {
	shortest := slowestPace
	for _, c := range controllers {
		shortest = min(shortest, c.Spec.Lease)
	}
	return shortest
}

// declare starts a heartbeat, with the controllers in it unless the dispatcher has them.
func (h *Holder) declare(state State) protocol.Heartbeat {
	heartbeat := protocol.Heartbeat{
		Worker: h.opts.Worker, Protocol: protocol.Revision, Declaration: state.Declaration, Serving: state.Serving, Draining: state.Draining,
		Undeclared: state.Undeclared,
	}
	if !h.confirmed.has(state.Declaration) {
		// Whatever made the dispatcher miss the declaration may have lost some of its grants too.
		heartbeat.Declares, heartbeat.DisownsUnlisted = true, true
		for _, c := range state.Controllers {
			heartbeat.Controllers = append(heartbeat.Controllers, c.Spec)
		}
	}
	return heartbeat
}

// exchange sends a heartbeat, and applies its outcome to the leases. The reply is empty if none came.
func (h *Holder) exchange(ctx context.Context, heartbeat protocol.Heartbeat, timeout time.Duration) protocol.HeartbeatReply {
	reply, err := h.opts.Dispatcher.Heartbeat(ctx, heartbeat, timeout)
	if err != nil {
		if ctx.Err() == nil {
			h.unanswered(err)
		}
		return protocol.HeartbeatReply{}
	}
	current := false
	h.leases.update(func(rules *leaseholder.Table) { current = rules.Answered(heartbeat, reply, time.Now()) })
	if !current {
		h.leases.expiryDue.Send()
		return protocol.HeartbeatReply{}
	}
	wasTooOld := h.confirmed.dispatcherTooOld()
	for controller, reason := range h.confirmed.record(reply) {
		h.opts.Log.Error("the dispatcher refuses a controller", "controller", controller, "reason", reason)
	}
	tooOld := h.confirmed.dispatcherTooOld()
	if tooOld && !wasTooOld {
		h.opts.Log.Error("this worker takes no work", "error", errOldDispatcher)
	}
	lacksControllers := reply.Declaration != heartbeat.Declaration && !heartbeat.Declares
	if lacksControllers || reply.Epoch != heartbeat.Epoch || tooOld != wasTooOld {
		h.HeartbeatNow() // The dispatcher has something to learn before work can go on.
	}
	return reply
}

func (h *Holder) unanswered(err error) {
	h.leases.update(func(rules *leaseholder.Table) { rules.Unanswered(err) })
	h.leases.expiryDue.Send()
	switch {
	case errors.Is(err, protocol.ErrInterrupted), errors.Is(err, protocol.ErrBusDown):
		// The connection logs its own faults.
	case errors.Is(err, protocol.ErrTooLarge):
		h.confirmed.fail(err)
		if h.opts.ShouldLog("declaration") {
			h.opts.Log.Error("this worker takes no work", "error", err)
		}
	case h.opts.ShouldLog("dispatcher"):
		h.opts.Log.Info("waiting for a dispatcher", "error", err)
	}
}

// stoppedByOldDispatcher makes a dispatcher of an earlier release show why it gets no offers.
func stoppedByOldDispatcher(controllers []Controller) map[string][]protocol.Problem {
	problems := map[string][]protocol.Problem{}
	for _, c := range controllers {
		problems[c.Spec.Name] = []protocol.Problem{{Effect: protocol.ProblemStops, Reason: "DispatcherTooOld", Message: errOldDispatcher.Error()}}
	}
	return problems
}

// leave lets the dispatcher give this worker's keys to others at once.
func (h *Holder) leave(ctx context.Context) {
	h.Revoke(All, ErrShuttingDown)
	heartbeat := protocol.Heartbeat{Worker: h.opts.Worker, Protocol: protocol.Revision, Leaving: true}
	h.leases.update(func(rules *leaseholder.Table) { rules.Send(&heartbeat, time.Now()) })
	// If this is lost, the dispatcher takes the keys back when their leases run out.
	_, _ = h.opts.Dispatcher.Heartbeat(ctx, heartbeat, leaveTimeout)
}
