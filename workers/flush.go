package workers

import (
	"context"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/writes"
)

// reportLinger is how long a report may wait for others, while the worker has keys to go on with.
// Under load, that makes one flush, one report, one grant and one read serve many keys.
const reportLinger = 25 * time.Millisecond

// endedTask keeps its lease, but not its slot, until the watcher has seen its writes.
type endedTask struct {
	*task
	report protocol.Report
	marks  []protocol.Mark
}

func (c *controller) finishEnded() {
	c.mu.Lock()
	batch, starved := c.ended, len(c.waiting) == 0
	c.ended = nil
	c.mu.Unlock()
	var marks []protocol.Mark
	for _, ended := range batch {
		marks = writes.Merge(marks, ended.marks)
	}
	if len(marks) == 0 {
		c.finishAll(batch, true)
		return
	}
	go func() {
		// A flush is usually over before an offer of its slots could be answered.
		offer := time.AfterFunc(prefetchWork, func() {
			if starved {
				c.worker.reporter.offerSlots()
			}
		})
		defer offer.Stop()
		c.finishAll(batch, c.worker.client.Flush(context.WithoutCancel(batch[0].ctx), marks, batch[0].report.Trace))
	}()
}

func (c *controller) finishAll(batch []endedTask, flushed bool) {
	c.mu.Lock()
	c.finishing -= len(batch)
	c.mu.Unlock()
	for _, ended := range batch {
		ended.report.NeedsFence = ended.report.NeedsFence || (!flushed && len(ended.marks) > 0)
		c.worker.finish(ended.task, ended.report)
	}
}
