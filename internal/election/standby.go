package election

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
)

// coldDelay is how long a candidate that is not warm leaves an opening to one that is.
const coldDelay = time.Second

// standby is what a candidate remembers between two terms.
type standby struct {
	// readAt is when the Lease was last read, and zero if it must be read before anything else.
	readAt time.Time
	// failingSince is zero unless the last request failed.
	failingSince time.Time
	// graceEnds is when the holder has had time to renew after an outage of the API server.
	graceEnds time.Time
	// openSince is when the Lease could first have been taken, and zero while it cannot.
	openSince time.Time

	// epoch is that of the last term seen. beganAt is when the candidate saw that term replace another,
	// and zero if it was under way when the candidate started.
	epoch   uint64
	beganAt time.Time
}

// opening is a chance to take the Lease.
type opening struct {
	// holderEnds is when the holder's term is surely over.
	holderEnds time.Time
	// evidence is empty if the Lease is vacant, and otherwise says why the holder is to be replaced.
	evidence string
}

// standBy waits until it wins a term. It returns nil when ctx ends.
func (e *Election) standBy(ctx context.Context) *Term {
	s := &standby{epoch: e.lease.lastEpoch}
	if s.epoch != 0 {
		s.beganAt = time.Now() // The Lease may show this candidate's successor already.
	}
	schedule := retry.Schedule(firstRetry, e.lease.durations.RetryPeriod)
	for ctx.Err() == nil {
		began := time.Now()
		term, err := e.tryAcquire(ctx, s)
		if term == nil && ctx.Err() != nil {
			break
		}
		e.readiness.set(began, err)
		if term != nil {
			return term
		}
		if err != nil {
			s.readAt = time.Time{}
			if s.failingSince.IsZero() {
				s.failingSince = began
			}
			retry.Sleep(ctx, schedule.NextBackOff())
			continue
		}
		s.failingSince = time.Time{}
		schedule.Reset()
		select {
		case seen := <-e.sightings:
			e.lease.observeSighting(seen)
		case <-e.lookout.alarm:
		case <-time.After(checkInterval):
		case <-ctx.Done():
		}
	}
	return nil
}

// tryAcquire returns neither a term nor an error while the Lease is another's.
func (e *Election) tryAcquire(ctx context.Context, s *standby) (*Term, error) {
	if err := e.refresh(ctx, s); err != nil {
		return nil, err
	}
	// A claim that meets a renewal is made again at once, if there is still reason to.
	for ctx.Err() == nil {
		e.catchUp()
		chance, ok := e.findOpening(ctx, s)
		if !ok {
			s.openSince = time.Time{}
			break
		}
		if s.openSince.IsZero() {
			s.openSince = time.Now()
		}
		if e.lookout.warmerStandbyWaits() && time.Since(s.openSince) < coldDelay {
			break
		}

		former, version := holder(e.lease.seen), e.lease.version
		term := e.lease.nextTerm(chance.holderEnds)
		won, err := e.lease.claim(ctx, e.recordFor(term))
		if won {
			if e.locks.provesDead(former) {
				e.locks.clear(former)
			}
			if chance.evidence != "" {
				e.log.Warn("took the lease before it ran out", "holder", former, "because", chance.evidence)
			}
			return term, nil
		}
		if err != nil || e.lease.version == version {
			return nil, err
		}
	}
	return nil, nil
}

// refresh reads the Lease at first, after a failure, and whenever the watch has been quiet for too long.
func (e *Election) refresh(ctx context.Context, s *standby) error {
	lease := e.lease
	if !s.readAt.IsZero() && (time.Since(lease.changedAt) < lease.overdueAfter() || time.Since(s.readAt) < lease.durations.RetryPeriod) {
		return nil
	}
	hungFor := lease.timeout
	if err := lease.read(ctx); err != nil {
		return err
	}
	s.readAt = time.Now()
	if !s.failingSince.IsZero() && time.Since(s.failingSince) > 2*lease.record.RetryPeriod {
		// What kept this candidate from the API server probably kept the holder from it too, and
		// the holder may still be waiting for a request that hangs.
		s.graceEnds = s.readAt.Add(lease.overdueAfter() + hungFor)
	}
	return nil
}

// findOpening reports whether the candidate should claim the Lease as it was last seen.
func (e *Election) findOpening(ctx context.Context, s *standby) (opening, bool) {
	lease, now := e.lease, time.Now()
	if lease.record.Epoch != s.epoch {
		if s.epoch != 0 {
			s.beganAt = now
		}
		s.epoch = lease.record.Epoch
	}
	rival := suspect{}
	if !lease.held() && lease.record.AnswersProbes {
		rival = suspect{identity: holder(lease.seen), epoch: s.epoch}
	}
	e.lookout.suspect(rival, lease.record.NoBus)

	unopposed := holder(lease.seen) == "" || lease.held()
	graceOver := !now.Before(s.graceEnds)
	switch {
	case e.lookout.getLink().down:
		return opening{}, false
	case !now.Before(lease.vacantAt) && (unopposed || graceOver):
		return opening{holderEnds: later(lease.vacantAt, s.readAt)}, true
	case unopposed:
		return opening{}, false
	case e.locks.provesDead(holder(lease.seen)):
		return opening{holderEnds: now, evidence: "its process has ended"}, true
	}

	evidence := e.lookout.evidence()
	if evidence == "" {
		return opening{}, false
	}
	// A holder that is only cut off goes on renewing. One that does not is no use to either side.
	if graceOver && s.readAt.Sub(lease.changedAt) >= lease.overdueAfter() {
		return opening{holderEnds: lease.vacantAt, evidence: evidence + ", and has stopped renewing"}, true
	}
	sides := contest{roster: sets.New(protocol.RosterWorkers(lease.record.Roster)...)}
	if !s.beganAt.IsZero() && !e.lookout.hasHeardSuspect() {
		sides.electedElsewhere, sides.rosterMayGrow = true, now.Sub(s.beganAt) < lease.durations.RenewDeadline
	}
	ok := e.lookout.bus.ReachesWork(ctx, &sides) && e.lookout.evidenceStands(ctx)
	return opening{holderEnds: lease.vacantAt, evidence: evidence}, ok
}
