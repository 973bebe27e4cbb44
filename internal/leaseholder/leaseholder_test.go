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
		"has passed if it was disowned":           {func(h *holder) { h.send(arrival/2, true) }, 1, arrival},
		"counts from a disowning heartbeat":       {func(h *holder) { h.send(arrival/2, true) }, 2, arrival/2 + usable},
		"has passed if it names no heartbeat":     {func(*holder) {}, 0, arrival},
		"has passed if it names one never sent":   {func(*holder) {}, 65, arrival},
		"has passed if it names a forgotten one": {func(h *holder) {
			for range 64 {
				h.send(arrival/2, false)
			}
		}, 1, arrival},
	} {
		h := newHolder()
		test.before(h)
		if got := h.accept(test.heartbeat, arrival).Deadline().Sub(start); got != test.want {
			t.Errorf("%s: the deadline is at %s, want %s", name, got, test.want)
		}
	}
}

func TestWhatBecomesOfALapsedLease(t *testing.T) {
	answer := func(reply protocol.HeartbeatReply) func(*holder, protocol.Heartbeat, time.Time) {
		return func(h *holder, heartbeat protocol.Heartbeat, _ time.Time) { h.Answered(heartbeat, reply) }
	}
	fail := func(err error) func(*holder, protocol.Heartbeat, time.Time) {
		return func(h *holder, _ protocol.Heartbeat, now time.Time) {
			h.Unanswered(fmt.Errorf("heartbeat: %w", err), now)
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
		"no bus, but in time":    {usable / 2, fail(protocol.ErrBusDown), leaseholder.InForce, nil},
		"no bus":                 {length, fail(protocol.ErrBusDown), leaseholder.Lost, leaseholder.ErrBusLost},
		"no dispatcher":          {usable + leaseholder.Patience, fail(context.DeadlineExceeded), leaseholder.Lapsed, nil},
		"no dispatcher for long": {length + leaseholder.Patience, fail(context.DeadlineExceeded), leaseholder.Lost, leaseholder.ErrNoDispatcher},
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
	h.Answered(heartbeat, protocol.HeartbeatReply{})
	if got := lease.Deadline().Sub(start); got != usable {
		t.Errorf("the deadline moved to %s", got)
	}
}

func TestLostLeaseStaysLostUntilReleased(t *testing.T) {
	h, all := newHolder(), func(*leaseholder.Lease) bool { return true }
	lease, heartbeat := h.accept(1, 0), h.send(0, false)
	h.Revoke(context.Canceled, all)
	h.Revoke(context.DeadlineExceeded, all)
	h.Answered(heartbeat, protocol.HeartbeatReply{})
	if lease.State(start) != leaseholder.Lost || len(h.cancelled) != 1 {
		t.Errorf("state %d, cancelled by %v", lease.State(start), h.cancelled)
	}
	if listed := h.send(0, false).Leases; len(listed) > 0 {
		t.Errorf("a heartbeat lists %v", listed)
	}
	if h.accept(1, 0) != nil {
		t.Error("the same grant was accepted twice")
	}
	h.Release(token)
	if h.Any(all) {
		t.Error("the lease is still in the table")
	}
}
