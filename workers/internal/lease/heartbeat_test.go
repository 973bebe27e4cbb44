package lease_test

import (
	"strings"
	"testing"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

func TestShortestLeasePacesTheHeartbeats(t *testing.T) {
	for lease, want := range map[time.Duration]uint64{time.Second: 40, 2 * time.Second: 20, time.Minute: 20} {
		inWorld(t, func(w *world) {
			w.with(func(s *script) { s.state.Controllers[0].Spec.Lease = lease })
			w.holder.HeartbeatNow()
			before := w.lastHeartbeat().Sequence
			time.Sleep(10 * time.Second)
			w.equal("heartbeats in 10 s with a lease of "+lease.String(), want, w.lastHeartbeat().Sequence-before)
		})
	}
}

func TestControllersAreDeclaredUntilConfirmed(t *testing.T) {
	inWorld(t, func(w *world) {
		w.equal("controllers in the first heartbeat", 1, len(w.lastHeartbeat().Controllers))
		time.Sleep(every)
		w.equal("in the second", 0, len(w.lastHeartbeat().Controllers))

		w.with(func(s *script) { s.state.Declaration, s.failure = 2, errNoResponders })
		time.Sleep(3 * every)
		w.equal("while a change is unanswered", 1, len(w.lastHeartbeat().Controllers))
		w.with(func(s *script) { s.failure = nil })
		began := time.Now()
		w.holder.AwaitDeclared(w.t.Context(), 2)
		w.equal("the wait for its confirmation", every, time.Since(began))
	})
}

func TestDispatcherThatKnowsNothingIsToldAtOnce(t *testing.T) {
	inWorld(t, func(w *world) {
		w.with(func(s *script) { s.reply.Declaration = 0 })
		time.Sleep(every)
		last := w.lastHeartbeat()
		w.equal("heartbeats", uint64(3), last.Sequence)
		w.equal("the last one declares", true, last.Declares)
	})
}

func TestOffersFollowTheKind(t *testing.T) {
	inWorld(t, func(w *world) {
		expect := func(when string, offered bool) {
			w.t.Helper()
			offers, subscribed := map[string]protocol.KindID{}, []protocol.KindID{}
			if offered {
				offers["widgets"], subscribed = widgets, append(subscribed, widgets)
			}
			w.equal("the offers "+when, offers, w.lastHeartbeat().Offers)
			w.with(func(s *script) { w.equal("the subscriptions "+when, subscribed, s.subscribed) })
		}
		expect("at first", true)
		w.kinds.Notify()
		w.equal("heartbeats after a change to another kind", uint64(1), w.lastHeartbeat().Sequence)

		w.setKind(protocol.Absent, protocol.ReasonNotInstalled)
		time.Sleep(length)
		expect("while deletions may be left", true)
		w.with(func(s *script) { s.reply.Drained = []string{"widgets"} })
		time.Sleep(2 * every)
		expect("once the kind is drained", false)

		w.with(func(s *script) { s.subscribeErr = errNoResponders })
		w.setKind(protocol.Established, "")
		expect("while subscribing fails", false)
		w.with(func(s *script) { s.subscribeErr = nil })
		w.kinds.Notify()
		expect("as soon as the kind is back", true)

		stop := protocol.Problem{Effect: protocol.ProblemStops, Reason: "BadURL"}
		w.holder.SetProblems("widgets", []protocol.Problem{stop})
		time.Sleep(every)
		expect("while a problem stops the controller", false)
		w.equal("the problems", map[string][]protocol.Problem{"widgets": {stop}}, w.lastHeartbeat().Problems)
		w.holder.SetProblems("widgets", nil)
		time.Sleep(every)
		expect("once the problem is solved", true)
		w.equal("problems left", 0, len(w.lastHeartbeat().Problems))

		w.with(func(s *script) { s.state.Controllers[0].Removing = true })
		w.holder.HeartbeatNow()
		expect("while the controller is being removed", false)
	})
}

func TestWaitsAndRejectionsAreLoggedOnce(t *testing.T) {
	inWorld(t, func(w *world) {
		w.with(func(s *script) { s.reply.Rejected = map[string]string{"widgets": "claims overlap"} })
		w.setKind(protocol.Absent, protocol.ReasonNotInstalled)
		time.Sleep(length)
		w.setKind(protocol.Pending, protocol.ReasonListing)
		w.setKind(protocol.Established, "")
		time.Sleep(length)
		w.with(func(s *script) {
			for _, text := range []string{"waiting for kinds", "widgets.example.com (NotInstalled)", "its kinds are established", "claims overlap"} {
				w.equal("lines with "+text, 1, strings.Count(s.log.String(), text))
			}
			s.reply.Rejected = nil
		})
		w.equal("the rejections", "claims overlap", w.holder.Rejections().Error())
		<-w.holder.Answered()
		w.equal("the rejections after they end", nil, w.holder.Rejections())
	})
}

func TestWorkHearsOfResyncs(t *testing.T) {
	inWorld(t, func(w *world) {
		resynced := map[string]time.Time{"widgets": time.Now()}
		w.with(func(s *script) { s.reply.Resynced = resynced })
		time.Sleep(every)
		w.with(func(s *script) { w.equal("the resyncs", resynced, s.resynced) })
	})
}

func TestANewEpochIsAcknowledgedAtOnce(t *testing.T) {
	inWorld(t, func(w *world) {
		w.with(func(s *script) { s.reply.Epoch = 7 })
		time.Sleep(every)
		w.equal("the epoch after a reply", uint64(7), w.lastHeartbeat().Epoch)
		w.holder.HearHello(protocol.Hello{Epoch: 8})
		w.equal("the epoch after a hello", uint64(8), w.lastHeartbeat().Epoch)
	})
}

func TestADispatcherOfTheFirstReleaseGetsNoOffers(t *testing.T) {
	inWorld(t, func(w *world) {
		w.with(func(s *script) { s.reply.Protocol = 0 })
		time.Sleep(2 * every)
		last := w.lastHeartbeat()
		w.equal("it drains, offers nothing and says why", true, last.Draining && len(last.Offers) == 0 && protocol.Stops(last.Problems["widgets"]))
		w.equal("the worker is unready", true, strings.Contains(w.holder.Rejections().Error(), "the dispatcher is too old"))
		w.with(func(s *script) {
			w.equal("lines in the log", 1, strings.Count(s.log.String(), "the dispatcher is too old"))
			s.reply.Protocol = protocol.Revision
		})
		time.Sleep(every)
		w.equal("offers after the upgrade", 1, len(w.lastHeartbeat().Offers))
		w.equal("rejections after the upgrade", nil, w.holder.Rejections())
	})
}

func TestADeclarationBeyondTheLimitMakesTheWorkerUnready(t *testing.T) {
	inWorld(t, func(w *world) {
		w.with(func(s *script) { s.failure = protocol.ErrTooLarge })
		time.Sleep(every)
		w.with(func(s *script) { w.equal("it is logged", true, strings.Contains(s.log.String(), "too large")) })
		w.equal("the rejection", protocol.ErrTooLarge, w.holder.Rejections())
	})
}
