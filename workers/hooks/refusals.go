package hooks

import (
	"context"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/retry"
	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/hooks/internal/api"
	"github.com/crdbus/crdbus/workers/hooks/internal/syncer"
)

// everyController stands in status for the controllers whose names the worker cannot learn. No
// object can have this name.
const everyController = "_all"

// reportRefusals has status show it for as long as the worker may not follow a kind of controller.
// It looks once at the start, to clear what an earlier worker reported, and whenever the informer has failed.
func (h *Host) reportRefusals(ctx context.Context, kind string, failed notify.Signal) {
	id, resource := api.ID{Kind: kind, Name: everyController}, api.ResourceOf(kind)
	standIn := standIns{worker: h.cluster.Worker, id: id, declared: map[string]api.Resource{}}
	for {
		var err error
		refusal := h.tryToFollow(ctx, resource)
		refused := apierrors.IsForbidden(refusal) && h.kind(ctx, resource).State != workers.KindAbsent
		if refused {
			err = standIn.declare(ctx, resource, cannotFollowProblem(resource, refusal))
		} else if err = standIn.remove(ctx, resource); err == nil {
			// This fails if nothing was reported, or while another worker is still refused.
			_, _ = h.cluster.Worker.Forget(ctx, syncer.Name(id, resource))
		}
		if err != nil && ctx.Err() == nil {
			h.logger.Warn("cannot report whether hook controllers can be listed", "kind", kind, "error", err)
		}
		if refused && !retry.Sleep(ctx, recheckInterval) || !refused && !failed.Await(ctx) {
			return
		}
	}
}

// tryToFollow makes the two requests that an informer needs.
func (h *Host) tryToFollow(ctx context.Context, resource api.Resource) error {
	objects := h.metadata.Resource(resource.GroupVersionResource())
	list, err := objects.List(ctx, metav1.ListOptions{Limit: 1})
	if err != nil {
		return err
	}
	watch, err := objects.Watch(ctx, metav1.ListOptions{ResourceVersion: list.ResourceVersion})
	if err == nil {
		watch.Stop()
	}
	return err
}

func cannotFollowProblem(resource api.Resource, refusal error) workers.Problem {
	return workers.Problem{
		Effect: workers.ProblemStops, Reason: "CannotListControllers", Message: refusal.Error(),
		Remedy: fmt.Sprintf("let the worker get, list and watch %s, or start it with --hooks=false and retire this with `crdbus forget`", resource),
	}
}
