package core

import (
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	// A checkpoint lists every owed key, so the next one waits pausePerOwedKey for each of them. That
	// keeps checkpoints to a few percent of the time that the keys take to run.
	pausePerOwedKey = 20 * time.Microsecond
	// positionInterval is how often a checkpoint is written when only its versions have moved. Those
	// changes woke no key, so replaying them would run none.
	positionInterval = 5 * time.Second
)

// checkpointed is what is known of a controller's last checkpoint. Its zero value makes the next one due.
type checkpointed struct {
	// last is without its owed keys, which were those of owedRevision.
	last         protocol.Checkpoint
	owedRevision uint64
	// stored is the last that is known to have been written, also without its owed keys.
	stored protocol.Checkpoint
	// No checkpoint is taken before pausedUntil, and none for the sake of versions before versionsDue.
	pausedUntil, versionsDue time.Time
}

// HurryCheckpoints makes the next TakeHeld give every checkpoint that has changed at all.
func (c *Core) HurryCheckpoints() {
	for _, ctl := range c.controllers.ordered {
		ctl.checkpointed.pausedUntil, ctl.checkpointed.versionsDue = time.Time{}, time.Time{}
	}
}

func (cs *controllers) storedCheckpoints(yield func(*protocol.Checkpoint) bool) {
	for _, ctl := range cs.ordered {
		if !yield(&ctl.checkpointed.stored) {
			return
		}
	}
}

// takeCheckpoint gives a controller's checkpoint if one is due.
func (c *Core) takeCheckpoint(ctl *controller) (_ protocol.Checkpoint, due bool) {
	saved := &ctl.checkpointed
	if saved.last.Controller != "" {
		saved.stored = saved.last // Nothing is taken until what was taken before has been written.
	}
	if c.now.Before(saved.pausedUntil) {
		return protocol.Checkpoint{}, false
	}
	checkpoint := ctl.sources.Checkpoint()
	checkpoint.ResyncedAt, checkpoint.Singleton = ctl.resyncedAt, ctl.singleton
	if ctl.queue.OwedRevision() == saved.owedRevision && checkpoint.Repeats(&saved.last, c.now.Before(saved.versionsDue)) {
		return protocol.Checkpoint{}, false
	}
	saved.last, saved.owedRevision = checkpoint, ctl.queue.OwedRevision()
	checkpoint.Owed = ctl.queue.Owed(func(key protocol.Key) protocol.Token { return c.leases.OnKey(ctl.name, key).Token })
	saved.pausedUntil, saved.versionsDue = c.now.Add(time.Duration(len(checkpoint.Owed))*pausePerOwedKey), c.now.Add(positionInterval)
	return checkpoint, true
}

// resume carries on from a checkpoint, once the controller's record has been restored.
func (c *Core) resume(ctl *controller, checkpoint *protocol.Checkpoint) {
	ctl.sources.Resume(checkpoint)
	ctl.checkpointed.stored = protocol.Checkpoint{Sources: checkpoint.Sources, Followed: checkpoint.Followed}
	ctl.resyncs, ctl.resyncedAt, ctl.resyncReason = 0, checkpoint.ResyncedAt, ""
	if ctl.singleton == "" {
		ctl.singleton = checkpoint.Singleton
	}
	if ctl.sources.Resyncing() {
		ctl.queue.BeginResync()
	}
	for i := range checkpoint.Owed {
		key := &checkpoint.Owed[i]
		ctl.queue.RestoreOwed(key, c.now)
		if key.Urgent {
			ctl.sources.LookUp(key.Key)
		}
	}
}
