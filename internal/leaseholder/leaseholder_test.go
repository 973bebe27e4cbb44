package leaseholder_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/crdbus/crdbus/internal/leaseholder"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	length = 2 * time.Second
	usable = length * 9 / 10
)

var (
	start = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	token = protocol.Token{Epoch: 1, Count: 1}
)

// holder is a table that sent its first heartbeat at start.
type holder struct {
	leaseholder.Table
	cancelled []error
}

func newHolder() *holder {
	h := &holder{}
	h.send(0, false)
	return h
}

func (h *holder) send(at time.Duration, disown bool) protocol.Heartbeat {
	heartbeat := protocol.Heartbeat{DisownsUnlisted: disown}
	h.Send(&heartbeat, start.Add(at))
	return heartbeat
}

func (h *holder) accept(heartbeat uint64, at time.Duration) *leaseholder.Lease {
	cancel := func(cause error) { h.cancelled = append(h.cancelled, cause) }
	return h.Accept(leaseholder.Grant{Lease: protocol.Lease{Token: token}, Heartbeat: heartbeat, Length: length, Cancel: cancel}, start.Add(at))
}

func TestDeadlineOfAGrant(t *testing.T) {
	const arrival = time.Second
	for name, test := range map[string]struct {
		before    func(*holder)
		heartbeat uint64
		want      time.Duration
	}{
		"counts from the heartbeat that it names": {func(h *holder) { h.send(arrival/2, false) }, 1, usable},
		"has passed if it was disowned":           {func(h *holder) { h.send(arrival/2, true) }, 1, 0},
		"counts from a disowning heartbeat":       {func(h *holder) { h.send(arrival/2, true) }, 2, arrival/2 + usable},
		"has passed if it names no heartbeat":     {func(*holder) {}, 0, 0},
		"has passed if it names one never sent":   {func(*holder) {}, 65, 0},
		"has passed if it names a forgotten one": {func(h *holder) {
			for range 64 {
				h.send(arrival/2, false)
			}
		}, 1, 0},
	} {
		h := newHolder()
		test.before(h)
		if got := max(0, h.accept(test.heartbeat, arrival).Deadline().Sub(start)); got != test.want {
			t.Errorf("%s: the deadline is at %s, want %s", name, got, test.want)
		}
	}
}

func TestWhatBecomesOfALapsedLease(t *testing.T) {
	answer := func(reply protocol.HeartbeatReply) func(*holder, protocol.Heartbeat, time.Time) {
		return func(h *holder, heartbeat protocol.Heartbeat, now time.Time) { h.Answered(heartbeat, reply, now) }
	}
	fail := func(err error) func(*holder, protocol.Heartbeat, time.Time) {
		return func(h *holder, _ protocol.Heartbeat, now time.Time) {
			h.Unanswered(fmt.Errorf("heartbeat: %w", err))
			h.Expire(now)
		}
	}
	for name, test := range map[string]struct {
		at    time.Duration
		then  func(*holder, protocol.Heartbeat, time.Time)
		want  leaseholder.State
		cause error
	}{
		"renewed":                {length, answer(protocol.HeartbeatReply{}), leaseholder.InForce, nil},
		"pending":                {length, answer(protocol.HeartbeatReply{Pending: []protocol.Token{token}}), leaseholder.Lapsed, nil},
		"refused":                {length, answer(protocol.HeartbeatReply{Refused: []protocol.Token{token}}), leaseholder.Lost, leaseholder.ErrRefused},
		"no bus, but in time":    {usable / 2, fail(protocol.ErrBusDown), leaseholder.Lapsed, nil},
		"no bus":                 {usable, fail(protocol.ErrBusDown), leaseholder.Lost, leaseholder.ErrBusLost},
		"silence":                {13 * time.Second, fail(context.DeadlineExceeded), leaseholder.Lapsed, nil},
		"silence for long":       {14 * time.Second, fail(context.DeadlineExceeded), leaseholder.Lost, leaseholder.ErrNoDispatcher},
		"no dispatcher":          {leaseholder.LeaderlessPatience, fail(protocol.ErrNoDispatcher), leaseholder.Lapsed, nil},
		"no dispatcher for long": {length + leaseholder.LeaderlessPatience, fail(protocol.ErrNoDispatcher), leaseholder.Lost, leaseholder.ErrNoDispatcher},
		"interrupted":            {time.Hour, fail(protocol.ErrInterrupted), leaseholder.Lapsed, nil},
	} {
		h := newHolder()
		lease, now := h.accept(1, 0), start.Add(test.at)
		test.then(h, h.send(test.at, false), now)
		if got := lease.State(now); got != test.want || !errors.Is(lease.Err(), test.cause) || !errors.Is(errors.Join(h.cancelled...), test.cause) {
			t.Errorf("%s: state %d, lost to %v, cancelled by %v; want %d and %v", name, got, lease.Err(), h.cancelled, test.want, test.cause)
		}
	}
}

func TestReplyRenewsOnlyWhatItsHeartbeatListed(t *testing.T) {
	h := newHolder()
	heartbeat := h.send(time.Second, false)
	lease := h.accept(1, time.Second)
	h.Answered(heartbeat, protocol.HeartbeatReply{}, start)
	if got := lease.Deadline().Sub(start); got != usable {
		t.Errorf("the deadline moved to %s", got)
	}
}

func TestLostLeaseStaysLostUntilReleased(t *testing.T) {
	h, all := newHolder(), func(*leaseholder.Lease) bool { return true }
	lease, heartbeat := h.accept(1, 0), h.send(0, false)
	h.Revoke(context.Canceled, all)
	h.Revoke(context.DeadlineExceeded, all)
	h.Answered(heartbeat, protocol.HeartbeatReply{}, start)
	if lease.State(start) != leaseholder.Lost || len(h.cancelled) != 1 {
		t.Errorf("state %d, cancelled by %v", lease.State(start), h.cancelled)
	}
	for _, at := range []time.Duration{0, time.Second} {
		if listed := h.send(at, false).Leases; len(listed) != 1 || !listed[0].Cancelled || listed[0].Hung != (at > 0) {
			t.Errorf("after %s, a heartbeat lists %+v", at, listed)
		}
	}
	h.End(token)
	if listed := h.send(time.Minute, false).Leases; len(listed) != 1 || listed[0].Cancelled || listed[0].Hung {
		t.Errorf("once the task has returned, a heartbeat lists %+v", listed)
	}
	if h.accept(1, 0) != nil {
		t.Error("the same grant was accepted twice")
	}
	h.Release(token)
	if h.Any(all) {
		t.Error("the lease is still in the table")
	}
}

func TestATaskWithoutTheBusIsCancelledBeforeItsKeyCanGoElsewhere(t *testing.T) {
	for age, want := range map[time.Duration]time.Duration{
		time.Second: usable, 5 * time.Second: 4500 * time.Millisecond, time.Hour: 12600 * time.Millisecond,
	} {
		h := newHolder()
		lease, heard := h.accept(1, 0), start.Add(age)
		h.Answered(h.send(age, false), protocol.HeartbeatReply{}, heard)
		h.Unanswered(protocol.ErrBusDown)
		due := h.Expire(heard)
		if got := due.Sub(heard); got != want || got >= protocol.KeptIfDisconnected(length, age) {
			t.Errorf("at an age of %s it is cancelled after %s, want %s", age, got, want)
		}

		lease.StartWaiting()
		if h.Expire(due.Add(time.Hour)); lease.Err() != nil {
			t.Errorf("at an age of %s it was cancelled while it waited to write", age)
		}
		lease.StopWaiting()
		if h.Expire(due); !errors.Is(lease.Err(), leaseholder.ErrBusLost) {
			t.Errorf("at an age of %s it was lost to %v once it ran again", age, lease.Err())
		}
	}
}

func TestADeposedDispatcherIsIgnored(t *testing.T) {
	h := newHolder()
	lease := h.accept(1, 0)
	h.AcceptEpoch(token.Epoch+1, start)
	heartbeat := h.send(length, false)
	if heartbeat.Epoch != token.Epoch+1 || len(heartbeat.Leases) != 1 {
		t.Errorf("the heartbeat is %+v", heartbeat)
	}
	now, stale := start.Add(length), protocol.HeartbeatReply{Epoch: token.Epoch}
	if h.Answered(heartbeat, stale, now) || lease.State(now) != leaseholder.Lapsed {
		t.Error("its renewal counted")
	}
	h.Release(token)
	if h.accept(heartbeat.Sequence, length) != nil {
		t.Error("its grant was accepted")
	}
	// By then it can only be a leader that was elected later, with a clock that is behind.
	if heartbeat = h.send(time.Minute, false); heartbeat.Epoch != 0 || !h.Answered(heartbeat, stale, start.Add(time.Minute)) {
		t.Error("a lower epoch is still shut out a minute after the higher was last heard")
	}
}
