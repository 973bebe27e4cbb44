package protocol

import (
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
)

// Mark says how to recognise some acknowledged writes to one resource, so that the watcher can
// tell when it has seen them.
type Mark struct {
	Group    string `json:"group,omitempty"`
	Resource string `json:"resource"`
	// Version is the highest resourceVersion written.
	Version uint64 `json:"version,omitempty"`
	// Gone lists the objects that the writes removed.
	Gone []types.UID `json:"gone,omitempty"`
}

// GroupResource is the resource that was written.
func (m Mark) GroupResource() schema.GroupResource {
	return schema.GroupResource{Group: m.Group, Resource: m.Resource}
}

// Floors gives, for some resources, a resourceVersion that reads must reflect. It has at most one
// element for each, and is short enough to be searched.
type Floors []ResourceFloor

// ResourceFloor is an element of Floors.
type ResourceFloor struct {
	Group    string `json:"group,omitempty"`
	Resource string `json:"resource"`
	Version  uint64 `json:"version"`
}

// Of gives a resource's floor, or zero if it has none.
func (f Floors) Of(resource schema.GroupResource) uint64 {
	for i := range f {
		if f[i].Resource == resource.Resource && f[i].Group == resource.Group {
			return f[i].Version
		}
	}
	return 0
}

// Raise makes a resource's floor at least version.
func (f *Floors) Raise(resource schema.GroupResource, version uint64) {
	for i := range *f {
		if floor := &(*f)[i]; floor.Resource == resource.Resource && floor.Group == resource.Group {
			floor.Version = max(floor.Version, version)
			return
		}
	}
	if version > 0 {
		*f = append(*f, ResourceFloor{resource.Group, resource.Resource, version})
	}
}

// RaiseAll makes every floor at least what it is in other.
func (f *Floors) RaiseAll(other Floors) {
	for _, floor := range other {
		f.Raise(schema.GroupResource{Group: floor.Group, Resource: floor.Resource}, floor.Version)
	}
}

// Floor is a resourceVersion that a read must reflect, whichever watcher answers it. It may be one
// that no event will bring: a bookmark's, or one from before etcd was restored. So a watcher may
// also settle it by checking its store against the API server, and Epoch, that of the reader's
// catalog, keeps such a check from counting after another watcher has led.
type Floor struct {
	Epoch   uint64 `json:"epoch"`
	Version uint64 `json:"version"`
}

// Covers reports whether settling f settles other too.
func (f Floor) Covers(other Floor) bool { return f.Epoch >= other.Epoch && f.Version >= other.Version }

// Join gives the least floor that covers both.
func (f Floor) Join(other Floor) Floor {
	return Floor{Epoch: max(f.Epoch, other.Epoch), Version: max(f.Version, other.Version)}
}

// ResourceFence is a fence that concerns only the reads of one resource.
type ResourceFence struct {
	Resource schema.GroupResource `json:"resource"`
	Fence    Fence                `json:"fence"`
}

// FenceFor gives the fence that the task's reads of a resource carry.
func (t *Task) FenceFor(resource schema.GroupResource) Fence {
	for _, fenced := range t.ResourceFences {
		if fenced.Resource == resource {
			return t.Fence.Later(fenced.Fence)
		}
	}
	return t.Fence
}
