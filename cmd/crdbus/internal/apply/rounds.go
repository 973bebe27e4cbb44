package apply

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/crdbus/crdbus/internal/manifest"
	"github.com/crdbus/crdbus/internal/retry"
	"github.com/crdbus/crdbus/internal/serverside"
)

const (
	// cacheLag is how long the API server's admission, authorization and schemas may trail a write.
	cacheLag = 2 * time.Second
	// defaultPatience is how long an obstacle that should pass is waited out, unless a deadline is set.
	defaultPatience = 30 * time.Second
)

// task is an object that has not been applied or deferred yet.
type task struct {
	manifest.Object
	// err is why the last try, which began at triedAt, failed.
	err       error
	triedAt   time.Time
	announced bool
}

// rounds tries every object, and then again each one that may have failed only for being early.
type rounds struct {
	applier  *Applier
	deferred []manifest.Object
	// settledAt is when the API server is sure to reflect all that has been applied.
	settledAt time.Time
}

// run returns the objects that were neither applied nor deferred.
func (r *rounds) run(ctx context.Context, objects []manifest.Object) []*task {
	var others, gates []*task
	for _, object := range objects {
		if isGate(kindOf(object)) {
			gates = append(gates, &task{Object: object})
		} else {
			others = append(others, &task{Object: object})
		}
	}
	if len(gates) > 0 {
		// What fails here gets another try afterwards, since a new gate may mend a broken one.
		others = r.repeat(ctx, others, 0)
	}
	patience := defaultPatience
	if deadline, ok := ctx.Deadline(); ok {
		patience = time.Until(deadline)
	}
	return r.withoutFailedCRDs(ctx, r.repeat(ctx, slices.Concat(gates, others), patience))
}

// withoutFailedCRDs tries the objects that waited in vain for their CRD, under the one that is served.
func (r *rounds) withoutFailedCRDs(ctx context.Context, tasks []*task) []*task {
	if ctx.Err() != nil {
		return tasks
	}
	r.applier.gaveUpOnCRDs = true
	var crds, others []*task
	for _, t := range tasks {
		if errors.Is(t.err, errCRDNotApplied) {
			t.err = nil
		}
		if kindOf(t.Object) == serverside.CRDKind {
			crds = append(crds, t)
		} else {
			others = append(others, t)
		}
	}
	return append(crds, r.repeat(ctx, others, 0)...)
}

func (r *rounds) repeat(ctx context.Context, tasks []*task, patience time.Duration) []*task {
	var giveUpAt time.Time
	for pauses := retry.Schedule(200*time.Millisecond, 2*time.Second); ; {
		patient := func(t *task) bool { return mayPass(t.err) && t.triedAt.Before(giveUpAt) }
		due := func(t *task) bool { return t.err == nil || t.triedAt.Before(r.settledAt) || patient(t) }
		tasks = r.round(ctx, tasks, due)
		if giveUpAt.IsZero() && patience > 0 {
			giveUpAt = time.Now().Add(patience)
		}
		if ctx.Err() != nil || !slices.ContainsFunc(tasks, due) {
			return tasks
		}
		for _, t := range tasks {
			if patient(t) && !t.announced {
				t.announced = true
				r.applier.options.Report(Result{Object: t.Object, Action: Retrying, Detail: t.err.Error()})
			}
		}
		retry.Sleep(ctx, pauses.NextBackOff())
	}
}

// round tries the tasks that are due, and returns those that are left.
func (r *rounds) round(ctx context.Context, tasks []*task, due func(*task) bool) (left []*task) {
	a := r.applier
	if slices.ContainsFunc(tasks, func(t *task) bool { return t.err != nil }) {
		a.kinds.forget()
		a.containers.forget()
		clear(a.slowWebhooks)
	}
	// CRDs are next to each other. All are written before the first is awaited.
	type written struct {
		*task
		result Result
	}
	var crds []written
	awaitCRDs := func() {
		deadline := time.Now().Add(establishPatience)
		for _, crd := range crds {
			result, err := a.awaitCRD(ctx, crd.result, deadline)
			if !r.settle(ctx, crd.task, result, err) {
				left = append(left, crd.task)
			}
		}
		crds = nil
	}
	for _, t := range tasks {
		isCRD := kindOf(t.Object) == serverside.CRDKind
		if !isCRD {
			awaitCRDs()
		}
		if ctx.Err() != nil || !due(t) {
			left = append(left, t)
			continue
		}
		a.shaping.await(ctx, kindOf(t.Object))
		t.triedAt = time.Now()
		result, err := a.attempt(ctx, t.Object)
		if err == nil && isCRD {
			crds = append(crds, written{t, result})
		} else if !r.settle(ctx, t, result, err) {
			left = append(left, t)
		}
	}
	awaitCRDs()
	return left
}

// settle records how a try ended, and reports whether the task is done.
func (r *rounds) settle(ctx context.Context, t *task, result Result, err error) bool {
	if err != nil {
		// A try that the deadline cut short says less than the one before.
		if ctx.Err() == nil || t.err == nil {
			t.err = err
		}
		return false
	}
	r.applier.options.Report(result)
	switch {
	case result.Action == Deferred:
		r.deferred = append(r.deferred, t.Object)
	case r.applier.dryRun():
		r.settledAt = time.Now()
	default:
		r.settledAt = time.Now().Add(cacheLag)
		r.applier.shaping.changed(takeDefaultsFrom[kindOf(t.Object)]...)
	}
	return true
}
