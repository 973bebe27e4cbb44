package scheduler

import (
	"context"
	"fmt"
	"slices"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

const (
	ownerIndex    = ".metadata.controller"
	pausedByIndex = ".spec.pausedBy"
	// finalizer keeps a Schedule until its Jobs are gone.
	finalizer = "batch.example.com/jobs"
)

// Reconciler runs unchanged on a controller-runtime manager.
type Reconciler struct{ client.Client }

// Reconcile starts the Job that is due, and sets a timer for the next.
func (r *Reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	var schedule Schedule
	if err := r.Get(ctx, request.NamespacedName, &schedule); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	var jobs batchv1.JobList
	if err := r.List(ctx, &jobs, client.InNamespace(schedule.Namespace), client.MatchingFields{ownerIndex: string(schedule.UID)}); err != nil {
		return reconcile.Result{}, err
	}
	if !schedule.DeletionTimestamp.IsZero() {
		return reconcile.Result{}, r.finalize(ctx, &schedule, jobs.Items)
	}
	if controllerutil.AddFinalizer(&schedule, finalizer) {
		if err := r.Update(ctx, &schedule); err != nil {
			return reconcile.Result{}, err
		}
	}

	finished := slices.DeleteFunc(slices.Clone(jobs.Items), isActive)
	slices.SortFunc(finished, func(a, b batchv1.Job) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	if err := r.deleteJobs(ctx, finished[:max(0, len(finished)-schedule.Spec.Keep)]); err != nil {
		return reconcile.Result{}, err
	}
	paused, err := r.isPaused(ctx, &schedule)
	if err != nil {
		return reconcile.Result{}, err
	}
	status := ScheduleStatus{LastRun: schedule.Status.LastRun, Active: len(jobs.Items) - len(finished), Paused: paused}
	every := time.Duration(schedule.Spec.EverySeconds) * time.Second
	due := time.Now().Truncate(every)
	if !paused && status.LastRun.Time.Before(due) {
		if err := r.startJob(ctx, &schedule, due); err != nil {
			return reconcile.Result{}, err
		}
		status.LastRun = metav1.NewTime(due)
	}
	if !equality.Semantic.DeepEqual(status, schedule.Status) {
		schedule.Status = status
		if err := r.Status().Update(ctx, &schedule); err != nil {
			return reconcile.Result{}, err
		}
	}
	if paused {
		return reconcile.Result{}, nil
	}
	return reconcile.Result{RequeueAfter: max(time.Until(due.Add(every)), time.Millisecond)}, nil
}

// startJob names the Job after its time, so that a repeated reconcile starts no second one.
func (r *Reconciler) startJob(ctx context.Context, schedule *Schedule, due time.Time) error {
	job := &batchv1.Job{
		ObjectMeta: metav1.ObjectMeta{Namespace: schedule.Namespace, Name: fmt.Sprintf("%s-%d", schedule.Name, due.Unix())},
		Spec:       schedule.Spec.Job,
	}
	if err := controllerutil.SetControllerReference(schedule, job, r.Scheme()); err != nil {
		return err
	}
	log.FromContext(ctx).Info("starting a Job", "job", job.Name)
	return client.IgnoreAlreadyExists(r.Create(ctx, job))
}

// finalize runs again as each Job goes.
func (r *Reconciler) finalize(ctx context.Context, schedule *Schedule, jobs []batchv1.Job) error {
	if len(jobs) == 0 && controllerutil.RemoveFinalizer(schedule, finalizer) {
		return r.Update(ctx, schedule)
	}
	return r.deleteJobs(ctx, jobs)
}

func (r *Reconciler) deleteJobs(ctx context.Context, jobs []batchv1.Job) error {
	for i := range jobs {
		if err := r.Delete(ctx, &jobs[i], client.PropagationPolicy(metav1.DeletePropagationBackground)); client.IgnoreNotFound(err) != nil {
			return err
		}
	}
	return nil
}

func (r *Reconciler) isPaused(ctx context.Context, schedule *Schedule) (bool, error) {
	if schedule.Spec.PausedBy == "" {
		return false, nil
	}
	var toggle corev1.ConfigMap
	err := r.Get(ctx, client.ObjectKey{Namespace: schedule.Namespace, Name: schedule.Spec.PausedBy}, &toggle)
	return toggle.Data["paused"] == "true", client.IgnoreNotFound(err)
}

func (r *Reconciler) schedulesPausedBy(ctx context.Context, toggle client.Object) (requests []reconcile.Request) {
	var schedules ScheduleList
	if err := r.List(ctx, &schedules, client.InNamespace(toggle.GetNamespace()), client.MatchingFields{pausedByIndex: toggle.GetName()}); err != nil {
		return nil
	}
	for i := range schedules.Items {
		requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(&schedules.Items[i])})
	}
	return requests
}

func isActive(job batchv1.Job) bool {
	return !slices.ContainsFunc(job.Status.Conditions, func(c batchv1.JobCondition) bool {
		return (c.Type == batchv1.JobComplete || c.Type == batchv1.JobFailed) && c.Status == corev1.ConditionTrue
	})
}

func scheduleOfJob(job client.Object) []string {
	if owner := metav1.GetControllerOf(job); owner != nil && owner.Kind == "Schedule" {
		return []string{string(owner.UID)}
	}
	return nil
}

func pausedBy(schedule client.Object) []string { return []string{schedule.(*Schedule).Spec.PausedBy} }
