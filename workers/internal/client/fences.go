package client

import (
	"context"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/protocol"
)

// fenceHints foresees which reads will have to wait for a fence. Reads carry their fences whatever it
// says, so a wrong hint costs only time. It is safe for concurrent use.
type fenceHints struct {
	mu sync.RWMutex
	// passed has the latest fence behind which a watcher has answered a read of each resource.
	passed map[schema.GroupResource]protocol.Fence
	// listed has the resources that each controller's reconciles have had to List behind a new fence.
	listed map[string][]schema.GroupResource
}

func (h *fenceHints) passedBy(resource schema.GroupResource) protocol.Fence {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return h.passed[resource]
}

// isNew reports whether the watcher may have yet to pass a fence.
func (h *fenceHints) isNew(resource schema.GroupResource, fence protocol.Fence) bool {
	return fence != protocol.Fence{} && fence.Compare(h.passedBy(resource)) > 0
}

func (h *fenceHints) notePassed(resource schema.GroupResource, fence protocol.Fence) {
	if !h.isNew(resource, fence) {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.passed[resource] = h.passed[resource].Later(fence)
}

func (h *fenceHints) noteList(controller string, resource schema.GroupResource, fence protocol.Fence) {
	if !h.isNew(resource, fence) {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if !slices.Contains(h.listed[controller], resource) {
		h.listed[controller] = append(h.listed[controller], resource)
	}
}

// fencedResources gives the resources whose reads a task is likely to make, and to wait for.
func (h *fenceHints) fencedResources(task *protocol.Task) (resources []schema.GroupResource) {
	h.mu.RLock()
	defer h.mu.RUnlock()
	add := func(resource schema.GroupResource) {
		if task.FenceFor(resource).Compare(h.passed[resource]) > 0 && !slices.Contains(resources, resource) {
			resources = append(resources, resource)
		}
	}
	for _, fenced := range task.ResourceFences {
		add(fenced.Resource)
	}
	for _, resource := range h.listed[task.Controller] {
		add(resource)
	}
	return resources
}

// FencedKinds gives the kinds of which a task's reads are likely to wait for a fence.
func (c *Client) FencedKinds(task *protocol.Task) (kinds []protocol.Kind) {
	resources := c.watcher.fences.fencedResources(task)
	if len(resources) == 0 {
		return nil
	}
	for _, ref := range c.watcher.declaredRefs() {
		kind, current := c.catalog.Lookup(ref)
		if current && kind.Watch != 0 && slices.Contains(resources, kind.GroupResource()) {
			kinds = append(kinds, kind)
		}
	}
	return kinds
}

// AwaitFences waits until the watcher has passed a task's fences for some kinds, or is not about to.
// The task's reads of those kinds then need not wait in its slot.
func (c *Client) AwaitFences(ctx context.Context, task *protocol.Task, kinds []protocol.Kind) {
	var waits sync.WaitGroup
	for _, kind := range kinds {
		waits.Go(func() { c.watcher.awaitFence(ctx, task, kind) })
	}
	waits.Wait()
}

func (w *watcherSource) awaitFence(ctx context.Context, task *protocol.Task, kind protocol.Kind) {
	wait := delayedRead{watcher: w, began: time.Now(), waiter: waiter{controller: task.Controller, resource: kind.GroupResource()}}
	defer wait.end()
	read := protocol.Read{Limit: 1, Scan: true, Fence: task.FenceFor(kind.GroupResource())}
	wait.expect(protocol.DelayCatchingUp)
	for {
		answer, _, err := w.read(ctx, kind, read)
		if err == nil {
			return
		}
		// With no watcher, the task's Gets can still go to the API server.
		if delay := wait.diagnose(&kind, answer.Delay); delay == "" || delay == protocol.DelayNoWatcher || wait.pause(ctx, delay) != nil {
			return
		}
	}
}
