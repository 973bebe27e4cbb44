package core

import (
	"cmp"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// savedState is the part of a key's record whose change is worth a write. Zero means no record.
type savedState struct {
	state             protocol.KeyState
	retryAt, timerAt  int64
	attempts, missing int
}

func (e *entry) gated() bool { return e.ctl.gated && e.state == protocol.KeyQueued && !e.deleting() }

func stateOf(state protocol.KeyState, retryAt, timerAt time.Time, attempts, missing int) savedState {
	return savedState{state, retryAt.UnixMilli(), timerAt.UnixMilli(), attempts, missing}
}

// toSave is what HELD should say of a key.
func (e *entry) toSave() savedState {
	state := e.state
	switch {
	case e.gated():
		state = protocol.KeyGated
	case state == protocol.KeyQueued || state == protocol.KeyRunning:
		// The old record stays until the run ends, so that a new leader would still make it.
		if !e.kept && e.attempts <= e.saved.attempts && (e.timerAt.IsZero() || e.timerAt.UnixMilli() == e.saved.timerAt) {
			return e.saved
		}
		state = protocol.KeyQueued
	case state == protocol.KeyFailed && !e.timerAt.IsZero():
		state = protocol.KeyTimed
	case state == protocol.KeyIdle || state == protocol.KeyFailed:
		return savedState{}
	}
	return stateOf(state, e.retryAt, e.timerAt, e.attempts, len(e.missing))
}

func (c *Core) noteUnsaved(e *entry) {
	if !e.unsaved && e.toSave() != e.saved {
		e.unsaved = true
		c.unsaved = append(c.unsaved, e)
	}
}

// TakeHeld returns up to limit keys' changes to HELD, and counts them as written. Write each
// result before taking the next.
func (c *Core) TakeHeld(limit int) (change protocol.Stored) {
	change.Forgotten, c.forgotten = c.forgotten, nil
	for _, ctl := range c.ordered {
		if v := ctl.newest(); ctl.unsaved && v != nil {
			ctl.unsaved = false
			change.Controllers = append(change.Controllers, protocol.ControllerRecord{
				Controller: *v.Controller, ClaimedSince: v.claimedSince, Finalizers: ctl.finalizers[:len(ctl.finalizers):len(ctl.finalizers)],
			})
		}
	}
	for len(c.unsaved) > 0 && len(change.Keys) < limit {
		e := c.unsaved[0]
		c.unsaved[0], c.unsaved = nil, c.unsaved[1:]
		if !e.unsaved {
			continue // its controller was forgotten
		}
		if state := e.toSave(); state != e.saved {
			record := e.record()
			if record.State, record.Worker = state.state, ""; state == (savedState{}) {
				record.State = protocol.KeyIdle
			}
			change.Keys, e.saved = append(change.Keys, record), state
		}
		e.unsaved = false
		c.settle(e)
	}
	return change
}

func (e *entry) record() protocol.KeyRecord {
	record := protocol.KeyRecord{
		Controller: e.ctl.name, Key: e.key, State: e.state, Missing: e.missing, RetryAt: e.retryAt, TimerAt: e.timerAt,
		Attempts: e.attempts, Error: e.lastError, UID: e.uid, Generation: e.generation, Gone: e.gone, Since: e.since,
		BackoffCap: e.backoffCap,
	}
	if e.gated() {
		record.State, record.WaitsFor = protocol.KeyGated, e.ctl.newest().waitsFor
	}
	if e.lease != nil {
		record.Worker = e.lease.worker.id
	}
	if len(e.causes) > 0 {
		record.Trace = e.causes[0]
	}
	return record
}

// HeldLost says that HELD is empty again, so that everything must be written anew.
func (c *Core) HeldLost() {
	for _, ctl := range c.ordered {
		ctl.unsaved = true
		for _, e := range ctl.entries {
			e.saved = savedState{}
			c.noteUnsaved(e)
		}
	}
}

// Restore takes what earlier leaders left in HELD. What this one has learned meanwhile stands.
func (c *Core) Restore(stored protocol.Stored) {
	c.restored = true
	for _, record := range stored.Controllers {
		if !record.Valid() {
			continue
		}
		ctl := c.controller(record.Name)
		ctl.longestLease = max(ctl.longestLease, record.Lease)
		if ctl.newest() == nil {
			c.addVariant(ctl, record.Controller, record.ClaimedSince)
		}
		for _, v := range ctl.variants {
			if sameClaim(v.Claim, record.Claim) {
				v.claimedSince = earliest(v.claimedSince, record.ClaimedSince)
			}
		}
		c.learn(ctl, record.Finalizers)
	}
	c.refreshAll("")
	for i := range stored.Keys {
		if ctl := c.controllers[stored.Keys[i].Controller]; ctl != nil && ctl.newest() != nil {
			c.restoreKey(ctl.entry(stored.Keys[i].Key), &stored.Keys[i])
		}
	}
}

func (c *Core) restoreKey(e *entry, record *protocol.KeyRecord) {
	defer c.settle(e)
	e.saved = stateOf(record.State, record.RetryAt, record.TimerAt, record.Attempts, len(record.Missing))
	if e.uid != "" && record.UID != "" && e.uid != record.UID {
		return
	}
	if e.uid == "" {
		e.uid, e.generation, e.gone = record.UID, record.Generation, record.Gone
	}
	e.backoffCap = cmp.Or(e.backoffCap, record.BackoffCap)
	e.attempts, e.timerAt = max(e.attempts, record.Attempts), earliest(e.timerAt, record.TimerAt)
	if e.lease != nil && record.State == protocol.KeyQueued && record.Attempts == 0 && record.TimerAt.IsZero() {
		c.markDirty(e, false, "") // it may have been woken after this run began
	}
	if e.lease != nil || e.dirty {
		return
	}
	e.lastError, e.retryAt = record.Error, earliest(e.retryAt, record.RetryAt)
	if c.park(e, record.Missing) || record.State == protocol.KeyGated || record.State == protocol.KeyQueued {
		c.markDirty(e, false, "")
	}
	if e.since = record.Since; record.Trace != "" {
		e.causes = []string{record.Trace}
	}
}
