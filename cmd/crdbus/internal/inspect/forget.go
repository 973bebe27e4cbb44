package inspect

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/tools/pager"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/controllerstatus"
	"github.com/crdbus/crdbus/internal/protocol"
)

// Retired is a controller that has been forgotten, with the finalizers that it put on its kind.
type Retired struct {
	Name       string
	Kind       protocol.KindID
	Finalizers []string
}

// Forget retires a controller by asking the dispatcher over the bus.
func (s *Session) Forget(ctx context.Context, name string) (Retired, error) {
	answer, err := ask[protocol.Forgotten](ctx, s, bus.SubjectForget, protocol.Forget{Controller: name})
	if err == nil && answer.Running && s.leftFinalizers(ctx, name) {
		err = fmt.Errorf("controller %q: %w", name, errFinalizersLeft)
	} else if err == nil && answer.Error != "" {
		err = fmt.Errorf("controller %q: %s", name, answer.Error)
	}
	return Retired{name, answer.Kind.KindID, answer.Finalizers}, err
}

func (s *Session) leftFinalizers(ctx context.Context, name string) bool {
	status, _ := ask[protocol.Status](ctx, s, bus.SubjectStatus, protocol.None{}) // it only chooses the words of an error
	return slices.ContainsFunc(status.Controllers, func(c protocol.ControllerStatus) bool {
		return c.Name == name && leftFinalizer(controllerstatus.Describe(c, status.WatcherUp)) != ""
	})
}

// Forget retires the controller that query names, by asking the dispatcher through its object.
// If several buses have one of that name, lease says which.
func (c *Cluster) Forget(ctx context.Context, query Query, lease string) (Retired, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	object, err := c.currentObject(ctx, query, lease)
	if err != nil {
		return Retired{}, err
	}
	if leftFinalizer(object.Status) != "" {
		err = errFinalizersLeft
	} else {
		object, err = c.askToForget(ctx, object)
	}
	if err != nil {
		return Retired{}, fmt.Errorf("controller %q: %w", query.Names[0], err)
	}
	return Retired{object.Spec.Name, object.Status.ForKind(), object.Status.Finalizers}, nil
}

// currentObject finds the one controller that is meant, and fails if no dispatcher keeps its object up to date.
func (c *Cluster) currentObject(ctx context.Context, query Query, lease string) (*controllerstatus.Object, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	objects, err := c.Controllers(ctx, query)
	if err != nil {
		return nil, err
	}
	var leases []string
	for _, object := range objects {
		leases = append(leases, object.Spec.Lease)
	}
	chosen := slices.Index(leases, lease)
	if lease == "" && len(objects) == 1 {
		chosen = 0
	}
	if chosen < 0 {
		return nil, fmt.Errorf("pass --lease with the bus that is meant: %s", strings.Join(leases, " or "))
	}
	object := objects[chosen]
	if state, message := c.check(ctx, object.Spec.Lease); state == BusDown || state == BusUnreported {
		return nil, fmt.Errorf("%s\nIf that bus is gone for good, `kubectl delete %s %s` removes the record",
			message, controllerstatus.Resource.GroupResource(), object.Name)
	}
	return object, nil
}

// askToForget returns the object as it was last seen.
func (c *Cluster) askToForget(ctx context.Context, object *controllerstatus.Object) (*controllerstatus.Object, error) {
	client := c.dynamic.Resource(controllerstatus.Resource)
	annotate := func(ctx context.Context, value string) error {
		patch := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:%s}}}`, controllerstatus.ForgetAnnotation, value)
		_, err := client.Patch(ctx, object.Name, types.MergePatchType, patch, metav1.PatchOptions{})
		return err
	}
	if err := annotate(ctx, `"true"`); err != nil {
		return nil, err
	}
	err := wait.PollUntilContextCancel(ctx, 100*time.Millisecond, false, func(ctx context.Context) (bool, error) {
		raw, err := client.Get(ctx, object.Name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) || (err == nil && raw.GetUID() != object.UID) {
			return true, nil
		}
		if err != nil {
			return false, err
		}
		seen, err := controllerstatus.Decode(raw)
		if err != nil {
			return false, err
		}
		object = seen
		if !metav1.HasAnnotation(object.ObjectMeta, controllerstatus.ForgetAnnotation) {
			return false, errors.New("a worker still runs it; stop its workers first")
		}
		return false, nil
	})
	if err != nil && ctx.Err() != nil {
		// A request left standing would take effect unannounced, whenever a dispatcher returns.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), busTimeout)
		defer cancel()
		return nil, errors.Join(errors.New("the dispatcher did not answer; see `crdbus status`"), annotate(ctx, "null"))
	}
	return object, err
}

// PrintLeftovers lists a retired controller's finalizers, and the objects that still carry them.
func (c *Cluster) PrintLeftovers(ctx context.Context, retired Retired, out io.Writer) error {
	if len(retired.Finalizers) == 0 {
		_, err := fmt.Fprintf(out, "Forgot %s. It is not known to leave any finalizer.\n", columns(retired.Name))
		return err
	}
	var text strings.Builder
	fmt.Fprintf(&text, "Forgot %s. Nothing removes its finalizers now, and an object that carries one cannot be deleted.\n", columns(retired.Name))
	carriers, listErr := c.carriers(ctx, retired.Kind)
	for _, finalizer := range retired.Finalizers {
		if listErr != nil {
			fmt.Fprintln(&text, columns(finalizer))
			continue
		}
		fmt.Fprintf(&text, "%s: %s\n", columns(finalizer), counted(len(carriers[finalizer]), "object"))
		for _, key := range carriers[finalizer] {
			fmt.Fprintln(&text, " ", columns(retired.Kind.GroupResource().String(), key.String()))
		}
	}
	_, err := io.WriteString(out, text.String())
	return errors.Join(err, listErr)
}

// carriers returns a kind's objects by finalizer.
func (c *Cluster) carriers(ctx context.Context, kind protocol.KindID) (map[string][]protocol.Key, error) {
	client, err := metadata.NewForConfig(c.config)
	if err != nil {
		return nil, err
	}
	carriers := map[string][]protocol.Key{}
	err = pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return client.Resource(schema.GroupVersionResource(kind)).List(ctx, options)
	}).EachListItem(ctx, metav1.ListOptions{}, func(item runtime.Object) error {
		if object, ok := item.(metav1.Object); ok {
			for _, finalizer := range object.GetFinalizers() {
				carriers[finalizer] = append(carriers[finalizer], protocol.Key{Namespace: object.GetNamespace(), Name: object.GetName()})
			}
		}
		return nil
	})
	if gone := apierrors.IsNotFound(err) && c.kindIsGone(ctx, kind); err != nil && !gone {
		return nil, fmt.Errorf("list the %s that carry them: %w", kind.GroupResource(), err)
	}
	return carriers, nil
}

// kindIsGone tells a deleted CRD, which leaves no objects, from a version that is no longer served.
func (c *Cluster) kindIsGone(ctx context.Context, kind protocol.KindID) bool {
	_, err := c.metadata(ctx, protocol.CRDs, protocol.Key{Name: kind.GroupResource().String()})
	return apierrors.IsNotFound(err)
}
