package leases

import (
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// maxKeyFences bounds the keys of one controller that have a fence of their own. Past it, all share one.
const maxKeyFences = 4096

// Fences says which fence each key's grants carry. Passing a fence costs the watcher a request to the
// API server, so as few are issued as will do: a fence that is required is issued only when a grant
// first carries it, and every key that requires one until then shares it.
type Fences struct {
	issued      protocol.Fence
	issuedAt    time.Time
	controllers map[string]*controllerFences
}

type controllerFences struct {
	allKeys protocol.Fence
	byKey   map[protocol.Key]protocol.Fence
}

// NewFences starts the term with the given epoch.
func NewFences(epoch uint64) *Fences {
	return &Fences{issued: protocol.Fence{Epoch: epoch}, controllers: map[string]*controllerFences{}}
}

// Issued is the last fence that was issued.
func (f *Fences) Issued() protocol.Fence { return f.issued }

// Require makes all later runs of a key see every write that has been made until now.
func (f *Fences) Require(controller string, key protocol.Key) {
	fences := f.of(controller)
	fences.byKey[key] = f.next()
	if len(fences.byKey) > maxKeyFences {
		fences.allKeys, fences.byKey = f.next(), map[protocol.Key]protocol.Fence{}
	}
}

// RequireForAll makes all later runs of a controller see every write that was made until a time in the past.
func (f *Fences) RequireForAll(controller string, until, now time.Time) {
	if !f.issuedAt.After(until) {
		f.issue(now)
	}
	fences := f.of(controller)
	fences.allKeys = fences.allKeys.Later(f.issued)
}

// ForGrant gives the fence that a key's grant must carry, or zero if it needs none.
func (f *Fences) ForGrant(controller string, key protocol.Key, now time.Time) protocol.Fence {
	fences := f.controllers[controller]
	if fences == nil {
		return protocol.Fence{}
	}
	fence := fences.allKeys.Later(fences.byKey[key])
	if fence == f.next() {
		f.issue(now)
	}
	return fence
}

// Forget drops what a retired controller required.
func (f *Fences) Forget(controller string) { delete(f.controllers, controller) }

func (f *Fences) next() protocol.Fence {
	return protocol.Fence{Epoch: f.issued.Epoch, Count: f.issued.Count + 1}
}

func (f *Fences) issue(now time.Time) { f.issued, f.issuedAt = f.next(), now }

func (f *Fences) of(controller string) *controllerFences {
	if f.controllers[controller] == nil {
		f.controllers[controller] = &controllerFences{byKey: map[protocol.Key]protocol.Fence{}}
	}
	return f.controllers[controller]
}
