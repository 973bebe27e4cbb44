package operator

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/bench/load"
)

// follow is the reconcile of the work load.Follow.
func (r *reconciler) follow(ctx context.Context, request ctrl.Request) error {
	run := load.Run{Name: request.Name, Build: r.Build, PID: os.Getpid(), Began: time.Now()}
	widget := &load.Widget{}
	err := r.client.Get(ctx, request.NamespacedName, widget)
	run.SentAt = widget.Spec.SentAt
	gone := apierrors.IsNotFound(err)
	if err == nil && widget.Status.SentAt != widget.Spec.SentAt {
		err = r.carryOut(ctx, widget, run)
	}
	switch {
	case gone:
		run.Outcome = load.Gone
	case ctx.Err() != nil:
		run.Outcome = load.Cancelled
	case err != nil:
		run.Outcome = load.Failed
	default:
		run.Outcome = load.Done
	}
	run.Ended = time.Now()
	r.record(run)
	return client.IgnoreNotFound(err)
}

func (r *reconciler) carryOut(ctx context.Context, widget *load.Widget, run load.Run) error {
	edit := widget.Spec.Edit
	if edit.Trouble == load.Kills {
		os.Exit(2)
	}
	listed := &unstructured.UnstructuredList{}
	listed.SetGroupVersionKind(r.listedKind().GroupVersionKind())
	if err := r.client.List(ctx, listed, client.MatchingLabels{load.ListedLabel: "true"}); err != nil {
		return err
	}
	if edit.Takes > 0 {
		run.Outcome = load.Running
		r.record(run)
		cancelled := ctx.Done()
		if edit.Trouble == load.Hangs {
			cancelled = nil
		}
		select {
		case <-time.After(edit.Takes):
		case <-cancelled:
			return ctx.Err()
		}
	}
	// A patch cannot conflict, so a cache that lags costs no retry.
	patch := fmt.Appendf(nil, `{"status":{"sentAt":%d}}`, edit.SentAt)
	return r.client.Status().Patch(ctx, widget, client.RawPatch(types.MergePatchType, patch))
}

func (r *reconciler) listedKind() *unstructured.Unstructured {
	object := &unstructured.Unstructured{}
	object.SetGroupVersionKind(schema.GroupVersionKind{Group: r.Group, Version: "v1", Kind: load.ListedKind})
	return object
}

// record makes one unbuffered write, which survives a kill and does not mix with other processes' lines.
func (r *reconciler) record(run load.Run) {
	if err := json.NewEncoder(r.journal).Encode(run); err != nil {
		panic(err)
	}
}
