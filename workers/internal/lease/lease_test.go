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
		w.equal("the leases listed", []protocol.Lease{task.name}, w.listed())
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
		w.holder.Report(protocol.Report{Lease: refused.name})
		time.Sleep(every)
		w.equal("the leases listed once it has returned", []protocol.Lease{kept.name}, w.listed())
	})
}

func TestSilenceCancelsOnlyWhenPatienceEnds(t *testing.T) {
	for name, test := range map[string]struct {
		failure, cause error
		patience       time.Duration
	}{
		"lost bus":          {protocol.ErrBusDown, leaseholder.ErrBusLost, usable},
		"silent dispatcher": {context.DeadlineExceeded, leaseholder.ErrNoDispatcher, protocol.Patience * 9 / 10},
		"no dispatcher":     {errNoResponders, leaseholder.ErrNoDispatcher, usable + leaseholder.LeaderlessPatience},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				running, writing, ended := w.grant(), w.grant(), w.grant()
				w.equal("the loss at a task's end", nil, ended.End())
				w.with(func(s *script) { s.failure = test.failure })
				time.Sleep(test.patience - time.Nanosecond)
				write := writing.write()
				w.equal("the write just before patience ends", errWaits, write())
				w.equal("the cancellation then", nil, running.cancelledBy())
				time.Sleep(time.Nanosecond)
				w.equal("the cancellation as it ends", test.cause, running.cancelledBy())
				w.equal("the loss", test.cause, running.Lost())

				time.Sleep(time.Minute)
				w.with(func(s *script) { s.failure = nil })
				time.Sleep(every)
				w.equal("the write that only waited", nil, write())
				w.equal("the loss of the task that had ended", nil, ended.Lost())
			})
		})
	}
}

func TestATaskThatGivesUpItsWriteIsCancelledIfOverdue(t *testing.T) {
	inWorld(t, func(w *world) {
		task := w.grant()
		w.with(func(s *script) { s.failure = protocol.ErrBusDown })
		time.Sleep(length / 2)
		ctx, cancel := context.WithTimeout(task.ctx, 2*length+time.Millisecond)
		defer cancel()
		w.equal("the write", context.DeadlineExceeded, task.Confirm(ctx))
		w.equal("the cancellation", leaseholder.ErrBusLost, task.cancelledBy())
	})
}

func TestDisownedGrantNeverStarts(t *testing.T) {
	for name, lose := range map[string]func(*world){
		"a reconnect":      func(w *world) { w.connection.Notify() },
		"a new dispatcher": func(w *world) { w.holder.HearHello(protocol.Hello{}) },
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				received := w.grant()
				before := w.lastHeartbeat().Sequence
				lose(w)
				heartbeat := w.lastHeartbeat()
				w.equal("it declares and disowns", true, heartbeat.Declares && heartbeat.DisownsUnlisted)
				w.equal("the leases listed", []protocol.Lease{received.name}, w.listed())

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
		last := w.lastHeartbeat()
		last.Leases = nil
		w.equal("the last heartbeat", protocol.Heartbeat{Worker: "one", Protocol: protocol.Revision, Sequence: 2, Leaving: true}, last)
		w.equal("the cancellation, before any reply", lease.ErrShuttingDown, task.cancelledBy())
	})
}
