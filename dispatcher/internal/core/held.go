package core

import (
	"math"
	"slices"
	"time"

	"github.com/crdbus/crdbus/dispatcher/internal/sources"
	"github.com/crdbus/crdbus/internal/protocol"
)

// storePatience is how long scans wait for HELD to be read. It outlasts an election in JetStream, since
// going on without the checkpoints means a resync. A first leader has none to wait for.
const storePatience = 10 * time.Second

// loading is how far a leader has come with the keys' records, which follow the checkpoints.
type loading struct {
	done bool
	// holdsScans is set until then, or until patience has run out. A resync that went first would cut
	// back-offs short, and a survey could not tell which of the stored keys have lost their objects.
	holdsScans bool
}

func (c *Core) holdScans(held bool) {
	c.loading.holdsScans = held
	c.feeds.HoldScans(held)
}

// tickLoading ends the wait for HELD when it has lasted too long.
func (c *Core) tickLoading() {
	if !c.loading.holdsScans {
		return
	}
	if c.now.Sub(c.takeover.started) >= storePatience || (c.takeover.first && !c.takeover.restored && !c.takeover.awaitingHeld(c.now)) {
		c.holdScans(false)
		c.endWaitForInterests()
	}
}

func (c *Core) endWaitForInterests() {
	for _, ctl := range c.controllers.ordered {
		ctl.sources.InterestsRestored()
		ctl.sources.RefreshInterests("", ctl.queue, c.now)
		c.controllers.activate(ctl)
	}
}

// TakeHeld gives the changes that HELD needs, with at most limit keys, and counts them as written.
// Write each result before taking the next.
func (c *Core) TakeHeld(limit int) (change protocol.Stored) {
	all := &c.controllers
	change.Forgotten, all.forgotten = all.forgotten, nil
	for ctl := range all.allDeclared() {
		if ctl.unsaved {
			ctl.unsaved, ctl.checkpointed = false, checkpointed{}
			change.Controllers = append(change.Controllers, ctl.sources.Record())
		}
	}
	// The controllers take turns at going first, so that a busy one cannot keep the others unsaved.
	for i := 0; i < len(all.ordered) && len(change.Keys) < limit; i++ {
		all.savedLast = (all.savedLast + 1) % len(all.ordered)
		change.Keys = all.ordered[all.savedLast].queue.TakeUnsaved(change.Keys, limit)
	}
	for ctl := range all.allDeclared() {
		if checkpoint, due := c.takeCheckpoint(ctl); due {
			change.Checkpoints = append(change.Checkpoints, checkpoint)
		}
	}
	return change
}

// HeldLost says that HELD is empty again, so that everything must be written anew.
func (c *Core) HeldLost() {
	for _, ctl := range c.controllers.ordered {
		ctl.unsaved = true
		ctl.queue.MarkAllUnsaved()
	}
}

// Restore takes the controllers and checkpoints that earlier leaders left in HELD. What this one has
// learned meanwhile stands. Keys then run at once, and RestoreKeys brings their records.
func (c *Core) Restore(stored protocol.Stored) {
	c.takeover.restored = true
	checkpoints := map[string]*protocol.Checkpoint{}
	for i := range stored.Checkpoints {
		checkpoints[stored.Checkpoints[i].Controller] = &stored.Checkpoints[i]
	}
	var resync []*controller
	for i := range stored.Controllers {
		if record := &stored.Controllers[i]; record.Valid() {
			ctl := c.controller(record.Name)
			if c.restoreController(ctl, record, checkpoints[record.Name]) {
				resync = append(resync, ctl)
			}
		}
	}
	c.refreshAll("")
	for _, ctl := range resync {
		c.resync(ctl, "its checkpoint is out of date", "")
	}
}

// restoreController reports whether a controller needs a resync in spite of its checkpoint, which may be nil.
func (c *Core) restoreController(ctl *controller, record *protocol.ControllerRecord, checkpoint *protocol.Checkpoint) (resync bool) {
	known := []string{record.Digest}
	if checkpoint != nil {
		known = append(known, checkpoint.Builds...)
	}
	if slices.ContainsFunc(ctl.sources.Builds(), func(b *sources.Build) bool { return !slices.Contains(known, b.Digest) }) {
		ctl.queue.RetryNow(c.now) // A new build may mend what failed.
	}
	ctl.longestLease = max(ctl.longestLease, record.Lease)
	added := ctl.sources.Restore(record)
	ctl.unsaved = ctl.unsaved || added
	if checkpoint == nil {
		return false // Its sources have no positions, so they ask for one themselves.
	}
	c.resume(ctl, checkpoint)
	// The record is written first, so it may tell of a change of builds that the checkpoint does not.
	outdated := len(checkpoint.Builds) == 0 || checkpoint.Builds[len(checkpoint.Builds)-1] != record.Digest
	newFinalizer := slices.ContainsFunc(ctl.sources.Finalizers(), func(name string) bool { return !slices.Contains(record.Finalizers, name) })
	return outdated || (newFinalizer && record.Claim != nil)
}

// RestoreKeys takes some of the keys' records that earlier leaders left in HELD. It follows Restore.
func (c *Core) RestoreKeys(records []protocol.KeyRecord) {
	for i := range records {
		record := &records[i]
		ctl := c.controllers.declared(record.Controller)
		if ctl == nil {
			continue
		}
		c.controllers.activate(ctl)
		current := ctl.queue.Restore(record, c.now)
		if current && ctl.sources.RestoreInterests(record.Key, record.Interests) {
			ctl.queue.Resync(record.Key, "", c.now)
		}
	}
}

// KeysRestored says that RestoreKeys has had every record.
func (c *Core) KeysRestored() {
	late := !c.loading.holdsScans
	c.loading.done = true
	c.holdScans(false)
	c.endWaitForInterests()
	for _, ctl := range c.controllers.ordered {
		ctl.queue.EndRestore()
		if late {
			ctl.sources.Survey()
		}
		if ctl.sources.Newest() != nil && ctl.sources.KindAbsent() {
			c.wakeAsDeleted(ctl)
		}
	}
}

// wakeAsDeleted is for a controller whose kind went while no dispatcher was there to hear of its objects.
func (c *Core) wakeAsDeleted(ctl *controller) {
	for _, wake := range ctl.queue.Unmet(math.MaxUint64) {
		if wake.Gone {
			ctl.queue.Wake(wake, c.now)
		}
	}
}
