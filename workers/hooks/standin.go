package hooks

import (
	"context"
	"errors"

	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/hooks/internal/api"
	"github.com/crdbus/crdbus/workers/hooks/internal/syncer"
)

// standIns take the names of a controller that cannot run, so that status and why can say what is
// wrong with it. They take no keys, which go to a replica that can run it, or wait.
type standIns struct {
	worker   *workers.Worker
	id       api.ID
	declared map[string]api.Resource // the parent kinds, by plural.group
}

// declare starts the stand-in for a parent kind, or changes its problem, which must be one that stops it.
func (s *standIns) declare(ctx context.Context, parent api.Resource, problem workers.Problem) error {
	name := syncer.Name(s.id, parent)
	if s.declared[parent.String()] == parent {
		s.worker.SetProblems(name, problem)
		return nil
	}
	if err := s.remove(ctx, parent); err != nil { // it may be there in another version
		return err
	}
	s.worker.SetProblems(name, problem)
	err := s.worker.Controller(name).For(workers.Resource(parent.APIVersion, parent.Resource)).Complete(
		reconcile.Func(func(context.Context, reconcile.Request) (reconcile.Result, error) {
			// A key that was on its way to the controller that ran before is tried again.
			return reconcile.Result{}, errors.New("the controller is not running")
		}))
	if err == nil {
		s.declared[parent.String()] = parent
	}
	return err
}

// remove stops the stand-in for a parent kind, if there is one.
func (s *standIns) remove(ctx context.Context, parent api.Resource) error {
	if _, declared := s.declared[parent.String()]; !declared {
		return nil
	}
	name := syncer.Name(s.id, parent)
	delete(s.declared, parent.String())
	err := s.worker.Remove(ctx, name)
	s.worker.SetProblems(name)
	return err
}
