package core

import (
	"time"

	"github.com/crdbus/crdbus/dispatcher/internal/leases"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	// ownPause is the gap between two readings of the clock which shows that the dispatcher did not run.
	// It reads the clock at every tick.
	ownPause = 5 * tickInterval
	// sealAfter is the silence after which a connected worker's leases go in the roster. Sealing and
	// reopening an entry each cost a write, so a heartbeat that is merely late should cause neither.
	sealAfter = 2 * time.Second
)

// Probe is a message to a silent worker, sent only to learn whether it has a subscriber.
type Probe struct {
	Worker  string
	Message protocol.Token
}

// TakeProbes gives the probes to send. Pass those that find no subscriber to Undelivered.
func (c *Core) TakeProbes() (probes []Probe) {
	probes, c.probes = c.probes, nil
	return probes
}

// Undelivered takes a probe or a message of grants that had no subscriber, and takes the grants back. Their
// worker gets no more until it is heard from, so if it has died, only the keys that it had before then wait.
func (c *Core) Undelivered(message protocol.Token) {
	for _, l := range c.leases.Undelivered(message, c.now) {
		c.conclude(l, &protocol.Report{Outcome: protocol.Returned})
	}
}

// excusePause keeps a time in which the dispatcher did not run from counting against the workers.
func (c *Core) excusePause(length time.Duration) {
	c.leases.Postpone(length)
	c.takeover.listeningSince = c.takeover.listeningSince.Add(length)
}

// StoodStill says that the dispatcher has been unable to answer heartbeats until now, for want of the
// bus or of a valid term. Every worker gets its full time again.
func (c *Core) StoodStill() {
	c.leases.Excuse(c.now)
	c.takeover.listeningSince = c.now
}

func (c *Core) tickWorkers() {
	c.tickTakeover()
	c.refused.expire(c.now)
	for _, w := range c.leases.Workers() {
		if expired := w.Expired(c.now); len(expired) > 0 {
			soleTask := len(w.Leases()) == 1
			for _, l := range expired {
				c.expire(w, l, soleTask)
			}
		}
		awaited := c.takeover.awaited[w.ID] != nil
		if !awaited && w.Gone(c.now) {
			c.removeWorker(w)
			continue
		}
		if !awaited && (w.Disconnected() || w.Silence(c.now) >= sealAfter) {
			c.leases.Seal(w)
		}
		if message, due := c.leases.Probe(w, c.now); due {
			c.probes = append(c.probes, Probe{Worker: w.ID, Message: message})
		}
	}
}

// expire ends a lease that has run out. A routing task is blamed for a death only if it was the worker's
// sole task, since holding it back holds up every change of its source.
func (c *Core) expire(w *leases.Worker, l *leases.Lease, soleTask bool) {
	switch {
	case !w.FellSilentWith(l):
		c.takeBack(l)
	case l.Routing() && soleTask && w.Disconnected():
		c.lose(l, &protocol.Report{Outcome: protocol.Died, Error: leaseExpired})
	case l.Routing():
		c.lose(l, &protocol.Report{Outcome: protocol.Failed, Error: leaseExpired})
	default:
		c.diedWith(l)
	}
}

const leaseExpired = "the lease expired: its worker stopped answering"

// diedWith ends the lease of a key whose worker has died: its connection has closed, or it never came back.
// That counts against the key, which may be the cause. The key goes on waiting for whatever it waited for.
func (c *Core) diedWith(l *leases.Lease) {
	ctl := c.controllers.byName[l.Controller]
	record, _ := ctl.queue.Record(l.Key)
	c.lose(l, &protocol.Report{Outcome: protocol.Died, Error: leaseExpired, Missing: record.Missing, Interests: ctl.sources.Interests(l.Key)})
}

// takeBack ends a lease that will get no report, without counting that against its key.
func (c *Core) takeBack(l *leases.Lease) {
	c.lose(l, &protocol.Report{Outcome: protocol.Returned})
}

// lose ends a lease with a report in its worker's place. Nobody can tell what the task wrote.
func (c *Core) lose(l *leases.Lease, report *protocol.Report) {
	if ctl := c.controllers.byName[l.Controller]; ctl != nil {
		ctl.leasesLost++
	}
	report.NeedsFence = true
	c.conclude(l, report)
}

// removeWorker is for a worker that holds nothing, or has said that it will start no further write.
func (c *Core) removeWorker(w *leases.Worker) {
	for _, l := range w.Leases() {
		c.takeBack(l)
	}
	c.declare(w, nil)
	c.stopAwaiting(w.ID)
	c.leases.Remove(w)
}
