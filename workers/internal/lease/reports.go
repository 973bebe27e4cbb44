package lease

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/crdbus/crdbus/internal/leaseholder"
	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
)

const (
	// maxBatchBytes keeps a batch, with one more report of the largest size, under the bus's payload limit.
	maxBatchBytes = 256 << 10
	// These bound the wait before a batch is sent again. Its keys cannot run again until it is acknowledged.
	firstReportRetry, longestReportRetry = 10 * time.Millisecond, 100 * time.Millisecond
)

// sendReports has one batch on its way at a time until ctx ends, so batches grow with the load.
func (h *Holder) sendReports(ctx context.Context, work Work) {
	schedule := retry.Until(ctx, firstReportRetry, longestReportRetry)
	for {
		select {
		case <-h.reports.due:
		case <-ctx.Done():
			return
		}
		batch := h.reports.takeBatch()
		err := backoff.Retry(func() error { return h.sendBatch(ctx, batch, work.Prefetch()) }, schedule)
		if err != nil {
			return // Only the end of ctx stops the retries.
		}
		h.leases.update(func(rules *leaseholder.Table) {
			for i := range batch {
				rules.Release(batch[i].Token)
			}
		})
	}
}

func (h *Holder) sendBatch(ctx context.Context, batch []protocol.Report, prefetch map[string]int) error {
	verdict, err := h.opts.Dispatcher.Report(ctx, protocol.Reports{Worker: h.opts.Worker, Reports: batch, Prefetch: prefetch})
	if err == nil && verdict.Error != "" {
		h.HeartbeatNow() // A new dispatcher takes reports only after it has adopted their leases from a heartbeat.
		return errors.New(verdict.Error)
	}
	return err
}

// reportQueue holds the reports that have not been sent yet, oldest first.
type reportQueue struct {
	due notify.Signal

	mu      sync.Mutex
	pending []protocol.Report
}

func (q *reportQueue) add(reports []protocol.Report) {
	q.mu.Lock()
	q.pending = append(q.pending, reports...)
	q.mu.Unlock()
	q.due.Send()
}

// takeBatch removes as many reports as fit in one message, which may be none.
func (q *reportQueue) takeBatch() []protocol.Report {
	q.mu.Lock()
	defer q.mu.Unlock()
	count := 0
	for size := 0; count < len(q.pending) && size < maxBatchBytes; count++ {
		size += sizeOf(&q.pending[count])
	}
	batch := q.pending[:count:count]
	q.pending = q.pending[count:]
	if len(q.pending) > 0 {
		q.due.Send()
	}
	return batch
}

// sizeOf estimates a report's bytes. The usual one holds little besides its key, and is not worth
// encoding twice.
func sizeOf(report *protocol.Report) int {
	if report.Routed == nil && report.Error == "" && len(report.Interests)+len(report.Missing) == 0 {
		return protocol.MaxKeyBytes
	}
	return len(protocol.Encode(report))
}
