package inspect

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/controllerstatus"
	"github.com/crdbus/crdbus/internal/protocol"
)

// Leftovers are the objects that carry a finalizer which nothing will remove.
type Leftovers struct {
	Finalizer string         `json:"finalizer"`
	Objects   []protocol.Key `json:"objects,omitempty"`
	// Error says why they could not be listed.
	Error string `json:"error,omitempty"`
}

// leftFinalizer is the finalizer that a controller's workers say it has left behind, or "".
func leftFinalizer(status controllerstatus.Status) string {
	i := slices.IndexFunc(status.Problems, func(p protocol.Problem) bool { return p.Finalizer != "" })
	if i < 0 || status.State != protocol.ControllerStopped {
		return ""
	}
	return status.Problems[i].Finalizer
}

// leftovers returns nil, and makes no request, for a controller that has left no finalizer.
func (c *Cluster) leftovers(ctx context.Context, status controllerstatus.Status) *Leftovers {
	finalizer := leftFinalizer(status)
	if finalizer == "" {
		return nil
	}
	carriers, err := c.carriers(ctx, status.ForKind())
	if err != nil {
		return &Leftovers{Finalizer: finalizer, Error: err.Error()}
	}
	return &Leftovers{Finalizer: finalizer, Objects: carriers[finalizer]}
}

var errFinalizersLeft = errors.New("objects still carry its finalizer, and it is forgotten once none does. " +
	"`crdbus status` lists them, and --release-finalizers removes it from them without any clean-up")

// Release removes, with the caller's own rights, the finalizer that the controller which query names
// has left behind, and lists the objects on out. It refuses a controller that might still finalize them.
func (c *Cluster) Release(ctx context.Context, query Query, lease string, out io.Writer) error {
	object, err := c.currentObject(ctx, query, lease)
	if err != nil {
		return err
	}
	// A report that may be out of date could be from before the controller came back.
	if state, message := c.check(ctx, object.Spec.Lease); state != BusUp && state != BusNoWatcher {
		return errors.New(message)
	}
	finalizer, kind := leftFinalizer(object.Status), object.Status.ForKind()
	if finalizer == "" {
		return fmt.Errorf("controller %q is %s, and has not left finalizers behind: only those of a hook controller that "+
			"has been deleted, or no longer serves the kind, can be released", object.Spec.Name, object.Status.State)
	}
	carriers, err := c.carriers(ctx, kind)
	if err != nil {
		return err
	}
	objects, err := metadata.NewForConfig(c.config)
	if err != nil {
		return err
	}
	var errs []error
	for _, key := range carriers[finalizer] {
		name := columns(kind.GroupResource().String(), key.String())
		if err := removeFinalizer(ctx, objects.Resource(schema.GroupVersionResource(kind)).Namespace(key.Namespace), key.Name, finalizer); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", name, err)) // the others are released all the same
		} else if _, err := fmt.Fprintln(out, "released ", name); err != nil {
			return err
		}
	}
	if len(errs) > 0 {
		return errors.Join(errs...)
	}
	_, err = fmt.Fprintf(out, "No object carries %s now. Its workers forget the controller in a moment.\n", columns(finalizer))
	return err
}

func removeFinalizer(ctx context.Context, objects metadata.ResourceInterface, name, finalizer string) error {
	return client.IgnoreNotFound(retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		before, err := objects.Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		after := before.DeepCopy()
		after.Finalizers = slices.DeleteFunc(after.Finalizers, func(f string) bool { return f == finalizer })
		patch, err := client.MergeFromWithOptions(before, client.MergeFromWithOptimisticLock{}).Data(after)
		if err == nil {
			_, err = objects.Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
		}
		return err
	}))
}
