package leases

import (
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/protocol"
)

// maxKeyFences bounds the keys of one controller that have a fence of their own. Past it, all share one.
const maxKeyFences = 4096

// Fences says which fences and floors each key's grants carry. Passing a fence costs the watcher a request to the
// API server, so as few are issued as will do: a fence that is required is issued only when a grant
// first carries it, and every key that requires one until then shares it.
type Fences struct {
	issued      protocol.Fence
	issuedAt    time.Time
	controllers map[string]*controllerFences
}

type controllerFences struct {
	// keyFences concerns the reads of every resource.
	keyFences
	byResource []*resourceFences
	floors     protocol.Floors
}

type resourceFences struct {
	resource schema.GroupResource
	keyFences
}

type keyFences struct {
	allKeys protocol.Fence
	byKey   map[protocol.Key]protocol.Fence
}

func (k *keyFences) require(key protocol.Key, fence protocol.Fence) {
	if k.byKey == nil {
		k.byKey = map[protocol.Key]protocol.Fence{}
	}
	k.byKey[key] = fence
	if len(k.byKey) > maxKeyFences {
		*k = keyFences{allKeys: fence}
	}
}

func (k *keyFences) of(key protocol.Key) protocol.Fence { return k.allKeys.Later(k.byKey[key]) }

// NewFences starts the term with the given epoch.
func NewFences(epoch uint64) *Fences {
	return &Fences{issued: protocol.Fence{Epoch: epoch}, controllers: map[string]*controllerFences{}}
}

// Issued is the last fence that was issued.
func (f *Fences) Issued() protocol.Fence { return f.issued }

// Require makes all later runs of a key see every write that has been made until now.
func (f *Fences) Require(controller string, key protocol.Key) {
	f.of(controller).require(key, f.next())
}

// RequireFor is Require for the writes to one resource. The key's reads of others are not held up.
func (f *Fences) RequireFor(controller string, key protocol.Key, resource schema.GroupResource) {
	fences := f.of(controller)
	i := slices.IndexFunc(fences.byResource, func(r *resourceFences) bool { return r.resource == resource })
	if i < 0 {
		i = len(fences.byResource)
		fences.byResource = append(fences.byResource, &resourceFences{resource: resource})
	}
	fences.byResource[i].require(key, f.next())
}

// Floors are those of all of a controller's grants. The caller raises them.
func (f *Fences) Floors(controller string) *protocol.Floors { return &f.of(controller).floors }

// RequireForAll makes all later runs of a controller see every write that was made until a time in the past.
func (f *Fences) RequireForAll(controller string, until, now time.Time) {
	if !f.issuedAt.After(until) {
		f.issue(now)
	}
	fences := f.of(controller)
	fences.allKeys = fences.allKeys.Later(f.issued)
}

// ForGrant gives the fences that a key's grant must carry. The first concerns every resource, and is
// zero if the key needs none.
func (f *Fences) ForGrant(controller string, key protocol.Key, now time.Time) (all protocol.Fence, some []protocol.ResourceFence) {
	fences := f.of(controller)
	all = fences.of(key)
	latest := all
	for _, r := range fences.byResource {
		if fence := r.of(key); fence.Compare(all) > 0 {
			some = append(some, protocol.ResourceFence{Resource: r.resource, Fence: fence})
			latest = latest.Later(fence)
		}
	}
	if latest == f.next() {
		f.issue(now)
	}
	return all, some
}

// Forget drops what a retired controller required.
func (f *Fences) Forget(controller string) { delete(f.controllers, controller) }

func (f *Fences) next() protocol.Fence {
	return protocol.Fence{Epoch: f.issued.Epoch, Count: f.issued.Count + 1}
}

func (f *Fences) issue(now time.Time) { f.issued, f.issuedAt = f.next(), now }

func (f *Fences) of(controller string) *controllerFences {
	if f.controllers[controller] == nil {
		f.controllers[controller] = &controllerFences{}
	}
	return f.controllers[controller]
}
