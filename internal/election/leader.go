package election

import (
	"context"
	"errors"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crdbus/crdbus/internal/retry"
)

// releasePatience is the most that an API server which was quick, and now does not answer, adds to a shutdown.
const releasePatience = 2 * time.Second

// holdTerm runs lead, and renews the Lease until lead returns or the term is lost.
func (e *Election) holdTerm(ctx context.Context, term *Term, lead func(context.Context, *Term) error) error {
	e.log.Info("leading", "epoch", term.Epoch)
	e.term.Store(term)
	defer e.term.Store(nil)
	e.lookout.suspect(suspect{}, false)
	if e.recordFor(term).AnswersProbes != e.lease.record.AnswersProbes {
		term.edited.Send() // The lookout found out while the claim was on its way.
	}

	leadCtx, stepDown := context.WithCancel(ctx)
	defer stepDown()
	renewCtx, stopRenewing := context.WithCancel(context.WithoutCancel(ctx))
	defer stopRenewing()
	var err error
	var lost bool
	var running sync.WaitGroup
	running.Go(func() {
		err = lead(leadCtx, term)
		lost = term.ended()
		term.end()
	})
	running.Go(func() {
		e.attend(ctx, term)
		stopRenewing()
		stepDown()
	})
	e.keepRenewing(renewCtx, term)
	running.Wait()

	switch {
	case lost:
		e.log.Warn("lost the lease; standing by", "epoch", term.Epoch)
		return nil
	case ctx.Err() != nil && errors.Is(err, ctx.Err()):
		return nil
	default:
		return err
	}
}

// attend notices pauses, and reports lapses, until the term is over. It never waits for the network, so
// it is late only if the whole process is.
func (e *Election) attend(ctx context.Context, term *Term) {
	e.recordLeading(ctx, true)
	defer e.recordLeading(ctx, false)
	tick := time.NewTicker(checkInterval)
	defer tick.Stop()
	lapsed := false
	for {
		if e.join != nil && term.stayAwake() {
			// Whichever answers first, the API server or the bus, says whether there is a successor.
			term.edited.Send()
			e.lookout.woke.Send()
		}
		if term.lapsed() != lapsed {
			lapsed = !lapsed
			e.recordLeading(ctx, !lapsed)
			if lapsed {
				e.log.Warn("the lease was not renewed in time; standing still until it is", "epoch", term.Epoch)
			} else {
				e.log.Info("the lease has been renewed; going on", "epoch", term.Epoch)
			}
		}
		select {
		case <-tick.C:
		case <-term.over:
			return
		}
	}
}

// keepRenewing returns when ctx ends. It ends the term if the Lease is no longer this process's.
func (e *Election) keepRenewing(ctx context.Context, term *Term) {
	period := e.lease.durations.RetryPeriod
	schedule := retry.Schedule(min(firstRetry, period), period)
	due := time.NewTimer(time.Until(term.start.Add(period)))
	defer due.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case seen := <-e.sightings:
			e.lease.observeSighting(seen)
			if e.lease.held() {
				continue
			}
		case <-term.edited:
		case <-due.C:
		}
		began := time.Now()
		err := e.renew(ctx, term)
		switch {
		case ctx.Err() != nil:
			return
		case errors.Is(err, errNotHolder):
			term.end()
			return
		case err != nil:
			due.Reset(time.Until(began.Add(schedule.NextBackOff())))
		default:
			schedule.Reset()
			// If renewals to a slow server followed each other without a break, no claim could ever land.
			due.Reset(period)
		}
		e.readiness.set(began, err)
	}
}

func (e *Election) renew(ctx context.Context, term *Term) error {
	e.catchUp()
	var sent time.Time
	var written record
	err := e.lease.updateOwn(ctx, func(lease *coordinationv1.Lease) {
		sent, written = time.Now(), e.recordFor(term)
		written.writeTo(lease)
		lease.Spec.RenewTime = new(metav1.NewMicroTime(sent))
		if note := term.note.Load(); note != nil {
			metav1.SetMetaDataAnnotation(&lease.ObjectMeta, noteAnnotation, *note)
		}
	})
	if err == nil {
		term.renewed(sent)
		term.roster.confirm(written.Roster)
	}
	return err
}

// catchUp takes what the watch saw during the last request, which saves the next write a conflict.
func (e *Election) catchUp() {
	select {
	case seen := <-e.sightings:
		e.lease.observeSighting(seen)
	default:
	}
}

// release lets a standby take the Lease at once. last is nil if the process has never led.
func (e *Election) release(ctx context.Context, last *Term) {
	// A renewal that was cut short may have landed, which costs two more requests.
	ctx, cancel := context.WithTimeout(ctx, min(releasePatience+3*e.lease.latency, DefaultDurations.LeaseDuration))
	defer cancel()
	e.catchUp()
	err := e.lease.updateOwn(ctx, func(lease *coordinationv1.Lease) {
		lease.Spec.HolderIdentity = nil
		if last != nil && last.Epoch == epochOf(lease) {
			e.recordFor(last).writeTo(lease)
		}
	})
	if err != nil && !errors.Is(err, errNotHolder) {
		e.log.Warn("cannot release the lease; it will expire", "error", err)
	}
}
