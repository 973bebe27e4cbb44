package hooks

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/hooks/internal/api"
	"github.com/crdbus/crdbus/workers/hooks/internal/syncer"
	"github.com/crdbus/crdbus/workers/hooks/internal/webhook"
)

// longestRetry bounds how long a controller stays down after, say, its credentials arrive.
const longestRetry = 10 * time.Second

// runner keeps one controller in step with its object. Each has its own goroutine, so that one
// which is slow to stop delays no other.
type runner struct {
	*Host
	id        api.ID
	log       *slog.Logger
	object    atomic.Pointer[unstructured.Unstructured] // nil once deleted
	poked     chan struct{}
	kindNames sync.Map // plural.group to Kind; also used by syncs

	// The rest belongs to the goroutine.
	controller *syncer.Controller // nil unless running
	definition *api.Definition    // that controller's
	revision   string
	record     controllerRecord
	saved      string // record as it was last stored
	announced  string // the last Event's message
}

func (r *runner) poke() {
	select {
	case r.poked <- struct{}{}:
	default:
	}
}

// Remember implements syncer.KindNames.
func (r *runner) Remember(resource, kind string) {
	if r.Recall(resource) != kind {
		r.kindNames.Store(resource, kind)
		r.poke()
	}
}

// Recall implements syncer.KindNames.
func (r *runner) Recall(resource string) string {
	stored, _ := r.kindNames.Load(resource)
	kind, _ := stored.(string)
	return kind
}

func (r *runner) run(ctx context.Context) {
	schedule, lastFailure := retrySchedule(longestRetry), ""
	for {
		kindsChanged := r.cluster.Worker.KindsChanged()
		var retry <-chan time.Time
		if err := r.step(ctx); err == nil {
			schedule.Reset()
			if lastFailure = ""; r.controller == nil && r.dismiss(r) {
				return
			}
		} else {
			retry = time.After(schedule.NextBackOff())
			if ctx.Err() == nil && err.Error() != lastFailure {
				lastFailure = err.Error()
				r.log.Warn("hook controller needs another try", "error", err)
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-r.poked:
		case <-kindsChanged:
		case <-retry:
		}
	}
}

func (r *runner) step(ctx context.Context) error {
	object := r.object.Load()
	if object == nil {
		if err := r.stop(ctx); err != nil {
			return err
		}
		return r.retire(ctx)
	}
	if !r.selector.Matches(labels.Set(object.GetLabels())) {
		return r.handOver(ctx)
	}
	definition, err := api.Parse(object)
	if err != nil {
		err = errors.Join(r.stop(ctx), err)
		r.announce(object, corev1.EventTypeWarning, "CreateError", "Cannot start: "+err.Error())
		return err
	}
	state := r.survey(ctx, definition)
	// The record is written before any finalizer is, but the controller runs even if that fails.
	r.record.note(definition)
	saveErr := r.save(ctx)
	// A parent that gains its status subresource needs a resync.
	if revision := fmt.Sprint(definition.Revision, "-", len(state.withoutStatus)); r.controller == nil || revision != r.revision {
		if err := r.restart(ctx, definition, revision); err != nil {
			r.announce(object, corev1.EventTypeWarning, "CreateError", "Cannot start: "+err.Error())
			return err
		}
	}
	r.report(object, state)
	if len(r.record.leftBehind(definition)) > 0 {
		return r.retire(ctx)
	}
	return saveErr
}

func (r *runner) restart(ctx context.Context, definition *api.Definition, revision string) error {
	if err := r.stop(ctx); err != nil {
		return err
	}
	controller, err := syncer.NewController(ctx, r.cluster, definition, r)
	if err != nil {
		return err
	}
	r.announce(definition.Object, corev1.EventTypeNormal, "Starting", "Starting controller: "+r.id.Name)
	if err := controller.Start(revision); err != nil {
		return errors.Join(err, controller.Stop(ctx))
	}
	r.controller, r.definition, r.revision = controller, definition, revision
	return nil
}

func (r *runner) stop(ctx context.Context) error {
	if r.controller == nil {
		return nil
	}
	r.announce(r.definition.Object, corev1.EventTypeNormal, "Stopping", "Stopping controller: "+r.id.Name)
	r.revision = "" // part of it may stop even if this fails
	if err := r.controller.Stop(ctx); err != nil {
		return err
	}
	r.controller = nil
	webhook.ForgetMetrics(r.id.Kind, r.id.Name)
	r.announce(r.definition.Object, corev1.EventTypeNormal, "Stopped", "Stopped controller: "+r.id.Name)
	return nil
}

// handOver stops a controller that has left the selector. Its finalizers are for whoever runs it next.
func (r *runner) handOver(ctx context.Context) error {
	if r.controller == nil {
		return nil
	}
	if err := r.stop(ctx); err != nil {
		return err
	}
	for _, rule := range r.definition.Parents {
		// This fails while another worker runs it, which is as it should be.
		_, _ = r.cluster.Worker.Forget(ctx, syncer.Name(r.id, rule.Resource))
	}
	r.record, r.saved = controllerRecord{}, ""
	return nil
}

// kindsState says what a controller's kinds keep it from doing.
type kindsState struct {
	awaited, without, withoutStatus []string
	unsettled                       bool
}

func (r *runner) survey(ctx context.Context, definition *api.Definition) kindsState {
	var state kindsState
	for i, resource := range definition.Kinds() {
		switch kind, name := r.kind(ctx, resource), resource.String(); {
		case i < len(definition.Parents) && syncer.LacksStatus(definition, kind):
			state.withoutStatus = append(state.withoutStatus, name)
		case kind.Usable():
			r.Remember(name, kind.Kind)
		case syncer.Unsettled(kind):
			state.unsettled = true
		case kind.State == workers.KindAbsent && i >= len(definition.Parents) && definition.Optional[name] != "":
			state.without = append(state.without, name)
		default:
			state.awaited = append(state.awaited, syncer.Describe(name, kind))
		}
	}
	return state
}

func (r *runner) report(object *unstructured.Unstructured, state kindsState) {
	started := "Started controller: " + r.id.Name
	switch {
	case len(state.withoutStatus) > 0:
		r.announce(object, corev1.EventTypeWarning, "SyncError", "Sync error: the parent's definition needs a status subresource: "+state.withoutStatus[0])
	case len(state.awaited) > 0:
		r.announce(object, corev1.EventTypeNormal, syncer.WaitingReason, "Waiting for "+strings.Join(state.awaited, "; and for "))
	case state.unsettled:
	case len(state.without) > 0:
		r.announce(object, corev1.EventTypeNormal, "Started", started+", without the optional "+strings.Join(state.without, ", "))
	default:
		r.announce(object, corev1.EventTypeNormal, "Started", started)
	}
}

// announce records an Event and a log line, unless they would repeat the last.
func (r *runner) announce(object *unstructured.Unstructured, eventType, reason, message string) {
	if message != r.announced {
		r.announced = message
		r.cluster.Event(object, eventType, reason, message)
		r.log.Info(message)
	}
}
