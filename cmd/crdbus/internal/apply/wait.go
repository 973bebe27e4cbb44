package apply

import (
	"context"
	"fmt"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crdbus/crdbus/internal/manifest"
	"github.com/crdbus/crdbus/internal/wrapper"
)

const (
	pollPeriod = 500 * time.Millisecond
	// workerPatience is how long a wrapper may go without a status before that is reported.
	workerPatience = 5 * time.Second
)

// awaited is a deferred object, and what was last reported of it.
type awaited struct {
	manifest.Object
	reported string
}

// Wait follows deferred objects until each is applied, superseded or failed, and reports every change.
// It outlasts an API server that is away for a while.
func (a *Applier) Wait(ctx context.Context, deferred []manifest.Object) error {
	var pending []*awaited
	for _, object := range deferred {
		pending = append(pending, &awaited{Object: object})
	}
	began, failures := time.Now(), 0
	for {
		round := &waitRound{Applier: a, listed: map[string]map[string]*wrapper.Deferred{}, overdue: time.Since(began) > workerPatience}
		a.kinds.forget()
		var trouble error
		pending = slices.DeleteFunc(pending, func(object *awaited) bool {
			if trouble != nil {
				return false
			}
			var result Result
			if result, trouble = round.inspect(ctx, object.Object); trouble != nil {
				return false
			}
			if result.Action != Deferred || result.Detail != object.reported {
				object.reported = result.Detail
				a.options.Report(result)
			}
			if result.Action == Failed {
				failures++
			}
			return result.Action != Deferred
		})
		switch {
		case len(pending) == 0 && failures > 0:
			return fmt.Errorf("%d of %d deferred objects failed", failures, len(deferred))
		case len(pending) == 0:
			return nil
		case apierrors.IsForbidden(trouble) || apierrors.IsUnauthorized(trouble):
			return fmt.Errorf("following the deferred objects: %w", trouble)
		}
		select {
		case <-time.After(pollPeriod):
		case <-ctx.Done():
			if trouble == nil {
				trouble = context.Cause(ctx)
			}
			return fmt.Errorf("%d of %d objects are still deferred, and will be applied when they can be: %w", len(pending), len(deferred), trouble)
		}
	}
}

// waitRound lists each namespace once.
type waitRound struct {
	*Applier
	listed  map[string]map[string]*wrapper.Deferred
	overdue bool
	// paused is true once the round has given discovery time to catch up.
	paused bool
}

func (r *waitRound) inspect(ctx context.Context, object manifest.Object) (_ Result, err error) {
	namespace := r.namespaceOf(object)
	if r.listed[namespace] == nil {
		if r.listed[namespace], err = r.wrappers.list(ctx, namespace); err != nil {
			return Result{}, err
		}
	}
	d := r.listed[namespace][wrapperName(object)]
	if d == nil {
		return r.inspectUnwrapped(ctx, object)
	}
	switch condition := d.Current(); {
	case condition == nil && r.overdue:
		return Result{Object: object, Action: Deferred, Detail: "no worker has seen it; is `crdbus worker` or `crdbus run` running?"}, nil
	case condition == nil || condition.Reason == "KindAbsent":
		// Apply has said which kind it waits for.
		return Result{Object: object, Action: Deferred}, nil
	case condition.Type == wrapper.Rejected:
		return Result{Object: object, Action: Failed, Detail: condition.Message}, nil
	default:
		return Result{Object: object, Action: Deferred, Detail: condition.Message}, nil
	}
}

// inspectUnwrapped tells a wrapper that has done its work from one that yielded or was deleted.
func (r *waitRound) inspectUnwrapped(ctx context.Context, object manifest.Object) (Result, error) {
	cancelled := Result{Object: object, Action: Failed, Detail: "its wrapper is gone, and the object does not exist"}
	kind, err := r.kinds.find(object.GroupVersionKind())
	if err == nil && !kind.served {
		if !r.paused {
			r.paused = true
			time.Sleep(pollPeriod)
		}
		kind, err = r.kinds.recheck(object.GroupVersionKind())
	}
	if err != nil || !kind.served {
		return cancelled, err
	}
	api := r.client(object, kind)
	switch existing, err := api.Get(ctx, object.GetName(), metav1.GetOptions{}); {
	case apierrors.IsNotFound(err):
		return cancelled, nil
	case err != nil:
		return Result{}, err
	case !r.wrappers.wrote(r.namespaceOf(object), object, existing):
		return Result{Object: object, Action: Superseded, Detail: "another submission wrote the object, and that copy stays"}, nil
	}
	return Result{Object: object, Action: Applied}, nil
}
