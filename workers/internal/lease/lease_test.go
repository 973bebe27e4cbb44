package lease_test

import (
	"context"
	"testing"
	"time"

	"github.com/crdbus/crdbus/internal/leaseholder"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/lease"
)

func TestHeartbeatsKeepALeaseInForce(t *testing.T) {
	inWorld(t, func(w *world) {
		task := w.grant()
		for range 100 {
			time.Sleep(length / 3)
			w.equal("a write", nil, task.write()())
		}
		w.equal("the leases listed", []protocol.Lease{task.name}, w.lastHeartbeat().Leases)
	})
}

func TestWriteWaitsPastTheDeadlineAndResumesOnRenewal(t *testing.T) {
	for name, withhold := range map[string]func(*script, *task){
		"no dispatcher":   func(s *script, _ *task) { s.failure = errNoResponders },
		"not yet adopted": func(s *script, t *task) { s.reply.Pending = []protocol.Token{t.name.Token} },
		"interrupted":     func(s *script, _ *task) { s.failure = protocol.ErrInterrupted },
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				task := w.grant()
				w.with(func(s *script) { withhold(s, task) })
				time.Sleep(usable - time.Nanosecond)
				w.equal("a write just before the deadline", nil, task.write()())
				time.Sleep(time.Nanosecond)
				write := task.write()
				time.Sleep(5 * length)
				w.equal("a write at the deadline", errWaits, write())

				w.with(func(s *script) { s.failure, s.reply.Pending = nil, nil })
				time.Sleep(every)
				w.equal("that write after a renewal", nil, write())
				w.equal("the cancellation", nil, task.cancelledBy())
			})
		})
	}
}

func TestDeadlineCountsFromSendingNotFromTheReply(t *testing.T) {
	inWorld(t, func(w *world) {
		task := w.grant()
		w.with(func(s *script) { s.delay = every / 2 })
		time.Sleep(every)
		w.with(func(s *script) { s.failure = errNoResponders })
		time.Sleep(usable - time.Nanosecond)
		w.equal("a write just before the deadline", nil, task.write()())
		time.Sleep(time.Nanosecond)
		w.equal("a write at the deadline", errWaits, task.write()())
	})
}

func TestRefusalCancelsOnlyItsTask(t *testing.T) {
	inWorld(t, func(w *world) {
		refused, kept := w.grant(), w.grant()
		w.with(func(s *script) { s.reply.Refused = []protocol.Token{refused.name.Token} })
		time.Sleep(2 * every)
		w.equal("the cancellation", leaseholder.ErrRefused, refused.cancelledBy())
		w.equal("a write that ignores the context", leaseholder.ErrRefused, refused.Confirm(context.Background()))
		w.equal("the other task's write", nil, kept.write()())
		w.equal("the leases listed", []protocol.Lease{kept.name}, w.lastHeartbeat().Leases)
	})
}

func TestSilenceCancelsOnlyWhenPatienceEnds(t *testing.T) {
	for name, test := range map[string]struct {
		failure, cause error
		patience       time.Duration
	}{
		"lost bus":        {protocol.ErrBusDown, leaseholder.ErrBusLost, 0},
		"lost dispatcher": {errNoResponders, leaseholder.ErrNoDispatcher, leaseholder.Patience},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				task := w.grant()
				w.with(func(s *script) { s.failure = test.failure })
				time.Sleep(usable + test.patience)
				write := task.write()
				w.equal("the cancellation as patience ends", nil, task.cancelledBy())
				time.Sleep(every)
				w.equal("the cancellation a heartbeat later", test.cause, task.cancelledBy())
				w.equal("the write that waited", test.cause, write())
				w.equal("the loss", test.cause, task.Lost())
			})
		})
	}
}

func TestDisownedGrantNeverStarts(t *testing.T) {
	for name, lose := range map[string]func(*world){
		"a reconnect":      func(w *world) { w.connection.Notify() },
		"a new dispatcher": func(w *world) { w.holder.HearHello() },
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				received := w.grant()
				before := w.lastHeartbeat().Sequence
				lose(w)
				heartbeat := w.lastHeartbeat()
				w.equal("it declares and disowns", true, heartbeat.Declares && heartbeat.DisownsUnlisted)
				w.equal("the leases listed", []protocol.Lease{received.name}, heartbeat.Leases)

				// The dispatcher has taken the next token back, but its grant was still on the way.
				w.with(func(s *script) { s.delay, s.reply.Refused = time.Millisecond, []protocol.Token{{Epoch: 1, Count: 2}} })
				start := w.grantAfter(before, "widgets").write()
				w.equal("the late grant", errWaits, start())
				time.Sleep(time.Millisecond)
				w.equal("the late grant, once the dispatcher has been asked", leaseholder.ErrRefused, start())
				w.equal("the grant that had arrived", nil, received.write()())
			})
		})
	}
}

func TestGrantIsAcceptedOnce(t *testing.T) {
	inWorld(t, func(w *world) {
		_, isNew := w.holder.Accept(leaseholder.Grant{Lease: w.grant().name})
		w.equal("it is new", false, isNew)
	})
}

func TestRevokeCancelsWhatMatches(t *testing.T) {
	inWorld(t, func(w *world) {
		widget, gadget := w.grant(), w.grantAfter(1, "gadgets")
		w.holder.Revoke(lease.OfController("gadgets"), context.DeadlineExceeded)
		w.equal("the gadget's cancellation", context.DeadlineExceeded, gadget.cancelledBy())
		w.equal("the widget's", nil, widget.cancelledBy())
	})
}

func TestLeavingGivesUpEveryLeaseFirst(t *testing.T) {
	inWorld(t, func(w *world) {
		task := w.grant()
		w.with(func(s *script) { s.delay = time.Millisecond })
		go w.stop()
		w.equal("the last heartbeat", protocol.Heartbeat{Worker: "one", Sequence: 2, Leaving: true}, w.lastHeartbeat())
		w.equal("the cancellation, before any reply", lease.ErrShuttingDown, task.cancelledBy())
	})
}
