package hooks

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v4"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/dynamic/dynamicinformer"
	"k8s.io/client-go/tools/cache"

	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/retry"
	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/hooks/internal/api"
	"github.com/crdbus/crdbus/workers/hooks/internal/syncer"
)

// follow keeps an informer on a kind of controller for as long as the kind exists. A reconciler
// would not do: it runs on one replica, and every replica must know every controller.
func (h *Host) follow(ctx context.Context, kind string) {
	resource, failed := api.ResourceOf(kind), notify.NewSignal()
	h.running.Go(func() { h.reportRefusals(ctx, kind, failed) })
	for h.awaitKind(ctx, resource, syncer.Served) {
		informer := dynamicinformer.NewFilteredDynamicInformer(h.dynamic, resource.GroupVersionResource(), "", 0, nil, nil).Informer()
		changed := func(object any) {
			current := object.(*unstructured.Unstructured)
			h.notify(ctx, api.ID{Kind: kind, Name: current.GetName()}, current)
		}
		// Only an informer that has stopped refuses a handler.
		_, _ = informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
			AddFunc:    changed,
			UpdateFunc: func(_, object any) { changed(object) },
			DeleteFunc: func(object any) {
				name, _ := cache.DeletionHandlingMetaNamespaceKeyFunc(object)
				h.notify(ctx, api.ID{Kind: kind, Name: name}, nil)
			},
		})
		// Only an informer that has started refuses this one.
		_ = informer.SetWatchErrorHandlerWithContext(func(ctx context.Context, reflector *cache.Reflector, err error) {
			cache.DefaultWatchErrorHandler(ctx, reflector, err)
			failed.Send()
		})
		whileInstalled, stop := context.WithCancel(ctx)
		h.running.Go(func() {
			defer stop()
			h.awaitKind(ctx, resource, func(k workers.Kind) bool { return k.State == workers.KindAbsent })
		})
		informer.RunWithContext(whileInstalled)
		for _, id := range h.known(kind) {
			h.notify(ctx, id, nil)
		}
	}
}

// awaitKind returns false if ctx ends first.
func (h *Host) awaitKind(ctx context.Context, resource api.Resource, ready func(workers.Kind) bool) bool {
	for ctx.Err() == nil {
		changed := h.cluster.Worker.KindsChanged()
		if ready(h.kind(ctx, resource)) {
			return true
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
	return false
}

// kind gives the state of a kind, which is Unknown if the worker cannot tell.
func (s services) kind(ctx context.Context, resource api.Resource) workers.Kind {
	kind, err := s.cluster.Worker.Kind(ctx, workers.Resource(resource.APIVersion, resource.Resource))
	if err != nil {
		return workers.Kind{State: workers.KindUnknown, Message: err.Error()}
	}
	return kind
}

// revisit looks at every recorded controller once, to find those deleted while no worker ran.
func (h *Host) revisit(ctx context.Context) {
	ids, _ := backoff.RetryNotifyWithData(
		func() ([]api.ID, error) { return h.records.list(ctx) },
		retry.Until(ctx, firstRetry, 5*time.Minute),
		func(err error, _ time.Duration) {
			h.logger.Warn("cannot list the records of hook controllers", "error", err)
		},
	)
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, id := range ids {
		h.runnerOf(ctx, id)
	}
}

// notify hands a controller's object, or nil if it has gone, to its runner.
func (h *Host) notify(ctx context.Context, id api.ID, object *unstructured.Unstructured) {
	if ctx.Err() != nil {
		return // shutting down deletes nothing
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	r := h.runnerOf(ctx, id)
	r.object.Store(object)
	r.poked.Send()
}

// runnerOf starts the controller's runner if it has none. h.mu must be held.
func (h *Host) runnerOf(ctx context.Context, id api.ID) *runner {
	r := h.runners[id]
	if r == nil {
		r = newRunner(h.services, id)
		h.runners[id] = r
		h.running.Go(func() { r.run(ctx, func() bool { return h.dismiss(r) }) })
	}
	return r
}

// dismiss forgets a runner, unless its object has come back.
func (h *Host) dismiss(r *runner) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if r.object.Load() != nil || len(r.poked) > 0 {
		return false
	}
	delete(h.runners, r.id)
	return true
}

func (h *Host) known(kind string) []api.ID {
	h.mu.Lock()
	defer h.mu.Unlock()
	var ids []api.ID
	for id := range h.runners {
		if id.Kind == kind {
			ids = append(ids, id)
		}
	}
	return ids
}
