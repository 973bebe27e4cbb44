package lease_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/lease"
)

func TestReportIsRepeatedUntilAcknowledged(t *testing.T) {
	for name, fault := range map[string]func(*script){
		"unanswered":  func(s *script) { s.failure = errNoResponders },
		"turned down": func(s *script) { s.verdict.Error = "unknown worker" },
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				task := w.grant()
				w.with(fault)
				report := protocol.Report{Lease: task.name, After: time.Minute}
				w.holder.Report(report)
				time.Sleep(length)
				w.equal("the leases listed meanwhile", []protocol.Lease{task.name}, w.listed())

				w.with(func(s *script) { s.failure, s.verdict, s.reports = nil, protocol.Verdict{}, nil })
				w.holder.AwaitReleased(w.t.Context(), lease.All, time.Hour)
				w.equal("a write afterwards", lease.ErrReleased, task.Confirm(context.Background()))
				time.Sleep(length)
				w.equal("the leases listed afterwards", []protocol.Lease{}, w.listed())
				w.with(func(s *script) {
					w.equal("what was sent since the fault ended", []protocol.Reports{{Worker: "one", Reports: []protocol.Report{report}}}, s.reports)
				})
			})
		})
	}
}

func TestReportThatIsTurnedDownBringsAHeartbeat(t *testing.T) {
	inWorld(t, func(w *world) {
		w.with(func(s *script) { s.verdict.Error = "unknown worker" })
		w.holder.Report(protocol.Report{Lease: w.grant().name})
		w.equal("heartbeats", uint64(2), w.lastHeartbeat().Sequence)
	})
}

func TestBacklogOfReportsGoesInOrderInBatchesThatFit(t *testing.T) {
	inWorld(t, func(w *world) {
		w.with(func(s *script) { s.failure = errNoResponders })
		var want, got []protocol.Report
		for i := range 600 {
			want = append(want, protocol.Report{Lease: w.grant().name, Error: strings.Repeat("x", i%2*8000)})
			w.holder.Report(want[i])
		}
		w.with(func(s *script) { s.failure, s.reports = nil, nil })
		w.holder.AwaitReleased(w.t.Context(), lease.All, time.Hour)
		w.with(func(s *script) {
			for _, batch := range s.reports {
				got = append(got, batch.Reports...)
				w.equal("a batch is under half a megabyte", true, len(protocol.Encode(batch)) < 512<<10)
			}
			w.equal("reports share batches", true, len(s.reports) < 20)
		})
		w.equal("the reports", want, got)
	})
}

func TestFreeSlotsAreReportedWithoutATask(t *testing.T) {
	inWorld(t, func(w *world) {
		prefetch := map[string]int{"widgets": 3}
		w.with(func(s *script) { s.prefetch = prefetch })
		w.holder.ReportPrefetch()
		w.with(func(s *script) {
			w.equal("the reports", []protocol.Reports{{Worker: "one", Prefetch: prefetch}}, s.reports)
		})
	})
}
