package chaos

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/chaos/history"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/protocol"
)

const busTimeout = 2 * time.Second

var quiet = slog.New(slog.DiscardHandler)

type collector func(context.Context, *history.Checkpoint) error

// checkpoint only reads. Its parts are not one snapshot, so it settles only once nothing moves.
func (r *run) checkpoint(healedAt history.Time, collectors ...collector) (*history.Checkpoint, error) {
	ctx, cancel := context.WithTimeout(r.t.Context(), 15*busTimeout)
	defer cancel()
	at := &history.Checkpoint{HealedAt: healedAt, Release: r.Release(), Waits: map[string]history.Wait{}}
	for _, collect := range collectors {
		if err := collect(ctx, at); err != nil {
			return nil, err
		}
	}
	return at, nil
}

// list also searches what it finds, since crdbus writes into these objects.
func (r *run) list(ctx context.Context, resource schema.GroupVersionResource) ([]unstructured.Unstructured, error) {
	list, err := r.Cluster.Dynamic.Resource(resource).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, fmt.Errorf("list %s: %w", resource.Resource, err)
	}
	return list.Items, json.NewEncoder(r.search.tapOf(history.Statuses)()).Encode(list)
}

func (r *run) collectWidgets(ctx context.Context, at *history.Checkpoint) error {
	s := secret()
	objects, widgetsErr := r.list(ctx, widgets)
	configMaps, childrenErr := r.list(ctx, children)
	if err := errors.Join(widgetsErr, childrenErr, r.Cluster.Client.Get(ctx, client.ObjectKeyFromObject(s), s)); err != nil {
		return err
	}
	at.SecretValue = string(s.Data["value"])
	for i := range objects {
		widget, err := history.WidgetOf(&objects[i])
		if err != nil {
			return err
		}
		for j := range configMaps {
			if metav1.IsControlledBy(&configMaps[j], &objects[i]) {
				widget.Children = append(widget.Children, history.Describe(&configMaps[j]))
			}
		}
		at.Widgets = append(at.Widgets, widget)
	}
	return nil
}

func (r *run) collectBundles(ctx context.Context, at *history.Checkpoint) error {
	objects, bundlesErr := r.list(ctx, bundles)
	configMaps, childrenErr := r.list(ctx, children)
	for i := range objects {
		parent := &objects[i]
		bundle := history.Bundle{
			Name: parent.GetName(), Deleting: parent.GetDeletionTimestamp() != nil,
			Spec: history.Text(parent, "spec", "value"), Status: history.Text(parent, "status", "value"),
			Annotation: parent.GetAnnotations()[history.DecoratedAnnotation],
		}
		for j := range configMaps {
			if metav1.IsControlledBy(&configMaps[j], parent) {
				bundle.Child = history.Describe(&configMaps[j]).Value
			}
		}
		at.Bundles = append(at.Bundles, bundle)
	}
	return errors.Join(bundlesErr, childrenErr)
}

func (r *run) collectTickets(ctx context.Context, at *history.Checkpoint) error {
	objects, err := r.list(ctx, tickets)
	for i := range objects {
		at.Tickets = append(at.Tickets, objects[i].GetName())
	}
	return err
}

func (r *run) collectGadgets(ctx context.Context, at *history.Checkpoint) error {
	crd := gadgetCRD.DeepCopy()
	switch err := r.Cluster.Client.Get(ctx, client.ObjectKeyFromObject(crd), crd); {
	case apierrors.IsNotFound(err):
		return nil
	case err != nil:
		return err
	case crd.DeletionTimestamp != nil || !apihelpers.IsCRDConditionTrue(crd, apiextensionsv1.Established):
		return fmt.Errorf("%s is coming or going: %v", crd.Name, crd.Status.Conditions)
	}
	objects, err := r.list(ctx, gadgets)
	at.Gadgets = map[string]history.Gadget{}
	for i := range objects {
		gadget := &objects[i]
		at.Gadgets[gadget.GetName()] = history.Gadget{Spec: history.Text(gadget, "spec", "value"), Status: history.Text(gadget, "status", "value")}
	}
	return err
}

func (r *run) collectDeferred(ctx context.Context, at *history.Checkpoint) error {
	objects, err := r.list(ctx, deferreds)
	at.Deferred = map[string]string{}
	for i := range objects {
		wrapper := &objects[i]
		if wrapper.GetDeletionTimestamp() != nil {
			return fmt.Errorf("%s keeps its finalizer: %v", wrapper.GetName(), wrapper.Object["status"])
		}
		at.Deferred[wrapper.GetName()] = history.Text(wrapper, "spec", "object", "spec", "value")
		conditions, _, _ := unstructured.NestedSlice(wrapper.Object, "status", "conditions")
		for _, item := range conditions {
			if condition, _ := item.(map[string]any); condition["status"] == string(metav1.ConditionTrue) {
				at.Waits["deferred/"+wrapper.GetName()] = history.Wait{State: fmt.Sprint(condition["type"]), Reason: fmt.Sprint(condition["message"])}
			}
		}
	}
	return err
}

// collectWaits asks what `crdbus status` and `crdbus why` ask.
func (r *run) collectWaits(ctx context.Context, at *history.Checkpoint) error {
	status, err := bus.Request[protocol.Status](ctx, r.bus, bus.SubjectStatus, protocol.None{}, busTimeout)
	if err != nil {
		return err
	}
	said := r.search.tapOf(history.Statuses)()
	_, _ = said.Write(protocol.Encode(status))
	for _, controller := range status.Controllers {
		wait := history.Wait{State: string(controller.State)}
		for _, kind := range controller.Kinds {
			if kind.State == protocol.Absent {
				wait.Reason += kind.GroupResource().String() + " "
			}
		}
		at.Waits[controller.Name] = wait
	}
	for _, widget := range at.Widgets {
		question := protocol.Explain{Group: widgets.Group, Resource: widgets.Resource, Key: protocol.Key{Namespace: history.Namespace, Name: widget.Name}}
		answer, err := bus.Request[protocol.Explanation](ctx, r.bus, bus.SubjectExplain, question, busTimeout)
		if err != nil {
			return err
		}
		_, _ = said.Write(protocol.Encode(answer))
		for _, key := range answer.Keys {
			wait := history.Wait{State: string(key.State), Reason: key.Error, Attempts: key.Attempts}
			if len(key.Missing) > 0 {
				wait.Reason = fmt.Sprint(key.Missing)
			} else if !key.TimerAt.IsZero() {
				wait.Reason = key.TimerAt.String()
			}
			at.Waits[key.Controller+"/"+widget.Name] = wait
		}
	}
	return nil
}

// searchOwnKinds goes through every object of crdbus's API group.
func (r *run) searchOwnKinds(ctx context.Context, _ *history.Checkpoint) error {
	crds := &apiextensionsv1.CustomResourceDefinitionList{}
	err := r.Cluster.Client.List(ctx, crds)
	for i := range crds.Items {
		if crd := (testbed.CRD{CustomResourceDefinition: &crds.Items[i]}); crd.Spec.Group == deferreds.Group && err == nil {
			_, err = r.list(ctx, crd.GVR())
		}
	}
	return err
}

func (r *run) collectStreams(ctx context.Context, at *history.Checkpoint) error {
	ctx, cancel := context.WithTimeout(ctx, busTimeout)
	defer cancel()
	stored, err := r.bus.LoadHeld(ctx)
	if err != nil {
		return fmt.Errorf("read %s: %w", bus.StreamHeld, err)
	}
	at.Held = map[string]int{}
	for _, record := range stored.Keys {
		at.Held[record.Controller+"/"+record.Key.Name] = record.Attempts
	}
	conn, err := nats.Connect(r.NATS.URL)
	if err != nil {
		return err
	}
	defer conn.Close()
	js, err := jetstream.New(conn)
	if err != nil {
		return err
	}
	names := js.StreamNames(ctx)
	for name := range names.Name() {
		at.Streams = append(at.Streams, name)
	}
	return names.Err()
}

func (r *run) collectProcesses(_ context.Context, at *history.Checkpoint) (err error) {
	at.Processes, err = r.Sample()
	return err
}
