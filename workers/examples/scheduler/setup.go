// Package scheduler is an operator in the usual kubebuilder shape. It starts a Job for each Schedule
// at a fixed interval. Only this file knows of crdbus.
//
//	go run ./workers/examples/scheduler/cmd &
//	kubectl apply -f workers/examples/scheduler/crd.yaml
//	kubectl apply -f workers/examples/scheduler/sample.yaml
package scheduler

import (
	"context"
	"errors"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clientgoscheme "k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/controller-runtime/pkg/handler"

	"github.com/crdbus/crdbus/workers"
)

// Run runs one replica until ctx ends.
func Run(ctx context.Context, options workers.Options) error {
	options.Scheme = runtime.NewScheme()
	if err := errors.Join(clientgoscheme.AddToScheme(options.Scheme), AddToScheme(options.Scheme)); err != nil {
		return err
	}
	w, err := workers.New(options)
	if err != nil {
		return err
	}
	if err := (&Reconciler{Client: w.Client()}).SetupWithWorker(w); err != nil {
		return err
	}
	return w.Run(ctx)
}

// SetupWithWorker takes the place of SetupWithManager.
func (r *Reconciler) SetupWithWorker(w *workers.Worker) error {
	return errors.Join(
		w.IndexField(&batchv1.Job{}, ownerIndex, scheduleOfJob),
		w.IndexField(&Schedule{}, pausedByIndex, pausedBy),
		w.Controller("scheduler").
			For(&Schedule{}).
			Owns(&batchv1.Job{}).
			Watches(&corev1.ConfigMap{}, handler.EnqueueRequestsFromMapFunc(r.schedulesPausedBy)).
			Concurrency(4).
			Complete(r),
	)
}
