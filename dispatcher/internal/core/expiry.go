package core

import (
	"github.com/crdbus/crdbus/dispatcher/internal/leases"
	"github.com/crdbus/crdbus/internal/protocol"
)

// Undelivered takes back a message of grants that had no subscriber. Its worker gets no more until it is
// heard from, so if it has died, only the keys that it had before then wait for their leases to expire.
func (c *Core) Undelivered(message protocol.Token) {
	for _, l := range c.leases.Undelivered(message) {
		c.conclude(l, &protocol.Report{Outcome: protocol.Returned})
	}
}

// takeBack ends a lease that will get no report, without counting that against its key.
func (c *Core) takeBack(l *leases.Lease) {
	c.lose(l, &protocol.Report{Outcome: protocol.Returned})
}

// expire ends a lease whose worker stopped answering. That counts as a failure, since the key may be
// what killed the worker. The key goes on waiting for whatever it waited for.
func (c *Core) expire(l *leases.Lease) {
	report := &protocol.Report{Outcome: protocol.Failed, Error: "the lease expired: its worker stopped answering"}
	if !l.Routing() {
		ctl := c.controllers.byName[l.Controller]
		record, _ := ctl.queue.Record(l.Key)
		report.Missing, report.Interests = record.Missing, ctl.sources.Interests(l.Key)
	}
	c.lose(l, report)
}

// lose ends a lease with a report in its worker's place. Nobody can tell what the task wrote.
func (c *Core) lose(l *leases.Lease, report *protocol.Report) {
	if ctl := c.controllers.byName[l.Controller]; ctl != nil {
		ctl.leasesLost++
	}
	report.NeedsFence = true
	c.conclude(l, report)
}

func (c *Core) sweepWorkers() {
	for _, w := range c.leases.Workers() {
		for _, l := range w.Expired(c.now) {
			if w.MayHaveStarted(l) {
				c.expire(l)
			} else {
				c.takeBack(l)
			}
		}
		if w.Gone(c.now) {
			c.removeWorker(w)
		}
	}
}

// removeWorker is for a worker that holds nothing, or has said that it will start no further write.
func (c *Core) removeWorker(w *leases.Worker) {
	for _, l := range w.Leases() {
		c.takeBack(l)
	}
	c.declare(w, nil)
	c.leases.Remove(w)
}
