package hooks

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/retry"
	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/hooks/internal/api"
	"github.com/crdbus/crdbus/workers/hooks/internal/syncer"
	"github.com/crdbus/crdbus/workers/hooks/internal/webhook"
)

const (
	firstRetry = 100 * time.Millisecond
	// longestRetry bounds how long a controller stays down after, say, its credentials arrive.
	longestRetry = 10 * time.Second
	// recheckInterval is how often a runner looks at what sends it no event: credentials, finalizers
	// that were left behind, and the age of another program's last write.
	recheckInterval = 2 * time.Second
	// credentialsLifetime is how long credentials go unchecked while every call succeeds.
	credentialsLifetime = 10 * time.Second
)

// runner keeps one controller in step with its object. Each has its own goroutine, so that one
// which is slow to stop delays no other.
type runner struct {
	services
	id     api.ID
	log    *slog.Logger
	object atomic.Pointer[unstructured.Unstructured] // nil once deleted
	poked  notify.Signal

	// Syncs use these too.
	kindNames          sync.Map // plural.group to Kind
	recheckCredentials atomic.Bool
	foreignWrites      foreignWrites

	// The rest belongs to the goroutine.
	controller *syncer.Controller // nil unless running
	definition *api.Definition    // that controller's
	revision   string
	standIns   standIns
	carriers   map[string]carrier // by plural.group, an object that still has the finalizer
	record     controllerRecord
	saved      string // record as it was last stored
	announced  string // the last Event's message

	credentialsCheckedAt time.Time
	credentialsFault     error // why the running controller has not taken up new ones
}

func newRunner(s services, id api.ID) *runner {
	return &runner{
		services: s, id: id, log: s.logger.With("controller", id.String()), poked: notify.NewSignal(),
		standIns: standIns{worker: s.cluster.Worker, id: id, declared: map[string]api.Resource{}}, carriers: map[string]carrier{},
	}
}

// Remember implements syncer.Supervisor.
func (r *runner) Remember(resource, kind string) {
	if r.Recall(resource) != kind {
		r.kindNames.Store(resource, kind)
		r.poked.Send()
	}
}

// Recall implements syncer.Supervisor.
func (r *runner) Recall(resource string) string {
	stored, _ := r.kindNames.Load(resource)
	kind, _ := stored.(string)
	return kind
}

// RecheckCredentials implements syncer.Supervisor.
func (r *runner) RecheckCredentials() { r.recheckCredentials.Store(true) }

// NoticeForeignWrite implements syncer.Supervisor.
func (r *runner) NoticeForeignWrite(write syncer.ForeignWrite) {
	if r.foreignWrites.note(write) {
		r.poked.Send()
	}
}

// run returns when ctx ends, or when nothing is left to do and dismissed agrees.
func (r *runner) run(ctx context.Context, dismissed func() bool) {
	schedule, lastFailure := retry.Schedule(firstRetry, longestRetry), ""
	for {
		kindsChanged := r.cluster.Worker.KindsChanged()
		var again <-chan time.Time
		if err := r.step(ctx); err == nil {
			schedule.Reset()
			lastFailure = ""
			if r.controller == nil && len(r.standIns.declared) == 0 && dismissed() {
				return
			}
			if r.needsRecheck() {
				again = time.After(recheckInterval)
			}
		} else {
			again = time.After(schedule.NextBackOff())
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
		case <-again:
		}
	}
}

func (r *runner) needsRecheck() bool {
	return len(r.standIns.declared) > 0 || r.controller != nil && r.controller.HasCredentials() || r.foreignWrites.reported
}

func (r *runner) step(ctx context.Context) error {
	object := r.object.Load()
	if object == nil {
		if err := r.stop(ctx); err != nil {
			return err
		}
		r.foreignWrites.stopServing()
		return r.retire(ctx, nil)
	}
	if !r.selector.Matches(labels.Set(object.GetLabels())) {
		return r.handOver(ctx)
	}
	definition, fault := api.Parse(object)
	state := r.survey(ctx, definition)
	// The record is written before any finalizer is, but the controller runs even if that fails.
	r.record.note(definition)
	errs := []error{r.save(ctx)}
	if fault == nil {
		fault = r.serve(ctx, definition, state)
	}
	if fault != nil {
		errs = append(errs, fault, r.cannotStart(ctx, definition, fault))
	}
	if len(r.record.leftBehind(definition)) > 0 {
		errs = append(errs, r.retire(ctx, definition))
	}
	return errors.Join(errs...)
}

// serve makes the running controller that of the definition and of the current credentials.
func (r *runner) serve(ctx context.Context, definition *api.Definition, state kindsState) error {
	// A parent that gains its status subresource needs a resync.
	revision := fmt.Sprint(definition.Revision, "-", len(state.withoutStatus))
	if r.controller == nil || revision != r.revision || r.hasNewCredentials(ctx) {
		if err := r.restart(ctx, definition, revision, state); err != nil {
			return err
		}
	}
	problems := r.problems(definition, state)
	r.setProblems(definition, problems...)
	r.announceState(definition.Object, state, problems)
	return nil
}

// hasNewCredentials asks the API server only now and then, and sooner after a call has failed. New
// credentials that cannot be used do not count, since the old ones may well still work.
func (r *runner) hasNewCredentials(ctx context.Context) bool {
	age := time.Since(r.credentialsCheckedAt)
	if age < recheckInterval || age < credentialsLifetime && !r.recheckCredentials.Load() && r.credentialsFault == nil {
		return false
	}
	r.recheckCredentials.Store(false)
	r.credentialsCheckedAt, r.credentialsFault = time.Now(), nil
	if !r.controller.CredentialsChanged(ctx) {
		return false
	}
	trial, err := syncer.NewController(ctx, r.cluster, r.definition, r)
	r.credentialsFault = err
	return err == nil && trial.CredentialsVersion() != r.controller.CredentialsVersion()
}

func (r *runner) restart(ctx context.Context, definition *api.Definition, revision string, state kindsState) error {
	if err := r.stop(ctx); err != nil {
		return err
	}
	controller, err := syncer.NewController(ctx, r.cluster, definition, r)
	if err != nil {
		return err
	}
	for _, rule := range definition.Parents {
		delete(r.carriers, rule.String())
		if err := r.standIns.remove(ctx, rule.Resource); err != nil {
			return err
		}
	}
	r.credentialsCheckedAt, r.credentialsFault = time.Now(), nil
	r.foreignWrites.startServing()
	r.setProblems(definition, r.problems(definition, state)...) // first, so that it never looks healthy when it is not
	r.announce(definition.Object, corev1.EventTypeNormal, "Starting", "Starting controller: "+r.id.Name)
	// New credentials end the back-off of the parents that failed with the old ones.
	if err := controller.Start(revision + controller.CredentialsVersion()); err != nil {
		return errors.Join(err, controller.Stop(ctx))
	}
	r.controller, r.definition, r.revision = controller, definition, revision
	return nil
}

// cannotStart stops what ran before, and has status show the fault in the controller's place.
func (r *runner) cannotStart(ctx context.Context, definition *api.Definition, fault error) error {
	if err := r.stop(ctx); err != nil {
		return err
	}
	r.announce(definition.Object, corev1.EventTypeWarning, "CreateError", "Cannot start: "+fault.Error())
	var errs []error
	for _, rule := range definition.Parents {
		delete(r.carriers, rule.String())
		errs = append(errs, r.standIns.declare(ctx, rule.Resource, cannotStartProblem(r.id, fault)))
	}
	return errors.Join(errs...)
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
	r.setProblems(r.definition)
	webhook.ForgetMetrics(r.id.Kind, r.id.Name)
	r.announce(r.definition.Object, corev1.EventTypeNormal, "Stopped", "Stopped controller: "+r.id.Name)
	return nil
}

// handOver stops a controller that has left the selector. Its finalizers are for whoever runs it next.
func (r *runner) handOver(ctx context.Context) error {
	if r.controller == nil && len(r.standIns.declared) == 0 {
		return nil
	}
	if err := r.stop(ctx); err != nil {
		return err
	}
	r.foreignWrites.stopServing()
	for _, parent := range r.record.Parents {
		if err := r.standIns.remove(ctx, parent); err != nil {
			return err
		}
		// This fails while another worker runs it, which is as it should be.
		_, _ = r.cluster.Worker.Forget(ctx, syncer.Name(r.id, parent))
	}
	r.record, r.saved = controllerRecord{}, ""
	clear(r.carriers)
	return nil
}

// setProblems gives each of the controller's parent kinds the problems that concern it.
func (r *runner) setProblems(definition *api.Definition, problems ...problem) {
	for _, rule := range definition.Parents {
		var own []workers.Problem
		for _, p := range problems {
			if p.parent == "" || p.parent == rule.String() {
				own = append(own, p.Problem)
			}
		}
		r.cluster.Worker.SetProblems(syncer.Name(r.id, rule.Resource), own...)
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
