package workers

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/protocol"
)

// maxReportBytes keeps a batch, with one more report of the largest size, under the payload limit.
const maxReportBytes = 256 << 10

// reporter has one batch of reports on its way at a time, so batches grow with the load.
type reporter struct {
	worker *Worker
	due    chan struct{}

	mu      sync.Mutex
	pending []protocol.Report
}

func newReporter(w *Worker) *reporter { return &reporter{worker: w, due: make(chan struct{}, 1)} }

func (r *reporter) add(report protocol.Report) {
	r.mu.Lock()
	r.pending = append(r.pending, report)
	r.mu.Unlock()
	signal(r.due)
}

// offerSlots tells the dispatcher of free slots, with or without a report.
func (r *reporter) offerSlots() { signal(r.due) }

func (r *reporter) run(ctx context.Context) {
	w := r.worker
	schedule := retrySchedule(ctx, 100*time.Millisecond, 0)
	for {
		select {
		case <-r.due:
		case <-ctx.Done():
			return
		}
		batch := r.take()
		err := backoff.Retry(func() error {
			reports := protocol.Reports{Worker: w.id, Reports: batch, Prefetch: w.extraSlots()}
			verdict, err := bus.Request[protocol.Verdict](ctx, w.conn, bus.SubjectReports, reports, dispatcherTimeout)
			if err == nil && verdict.Error != "" {
				signal(w.beatNow)
				return errors.New(verdict.Error)
			}
			return err
		}, schedule)
		if err == nil {
			w.leases.remove(batch)
		}
	}
}

func (r *reporter) take() []protocol.Report {
	r.mu.Lock()
	defer r.mu.Unlock()
	n := 0
	for size := 0; n < len(r.pending) && size < maxReportBytes; n++ {
		if report := &r.pending[n]; report.Routed != nil || report.Error != "" || len(report.Interests)+len(report.Missing) > 0 {
			size += len(protocol.Encode(report))
		} else {
			size += protocol.MaxKeyBytes
		}
	}
	batch := r.pending[:n:n]
	if r.pending = r.pending[n:]; len(r.pending) > 0 {
		signal(r.due)
	}
	return batch
}
