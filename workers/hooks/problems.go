package hooks

import (
	"context"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/hooks/internal/api"
	"github.com/crdbus/crdbus/workers/hooks/internal/syncer"
)

// problem is for status to show on the part of a controller that serves one parent kind, or on all.
type problem struct {
	workers.Problem
	parent string // plural.group, or empty
}

// kindsState says what a controller's kinds keep it from doing.
type kindsState struct {
	awaited, without, withoutStatus []string
	unsettled                       bool
	problems                        []problem
}

func (r *runner) survey(ctx context.Context, definition *api.Definition) kindsState {
	var state kindsState
	for i, resource := range definition.Kinds() {
		kind, name, isParent := r.kind(ctx, resource), resource.String(), i < len(definition.Parents)
		if kind.Usable() {
			r.Remember(name, kind.Kind)
		}
		switch {
		case isParent && syncer.LacksStatus(definition, kind):
			state.withoutStatus = append(state.withoutStatus, name)
			state.problems = append(state.problems, problem{noStatusProblem(resource), name})
		case isParent && kind.Usable() && !kind.Namespaced && definition.Rolls():
			state.problems = append(state.problems, problem{cannotRollProblem(r.id), name})
		case kind.Usable():
		case syncer.Unsettled(kind):
			state.unsettled = true
		case syncer.Missing(kind) && !isParent && definition.Optional[name] != "":
			state.without = append(state.without, name)
		default:
			state.awaited = append(state.awaited, syncer.Describe(name, kind))
			if !isParent {
				// Where each sync waits for the kind by itself, the dispatcher does not know that all will.
				state.problems = append(state.problems, problem{Problem: workers.Problem{Effect: workers.ProblemWaits, Resource: name}})
			}
		}
	}
	return state
}

// problems lists what is wrong with a controller that has started.
func (r *runner) problems(definition *api.Definition, state kindsState) []problem {
	problems := state.problems
	if hooks := definition.Hooks; !hooks.Sync.Defined() && !hooks.Finalize.Defined() {
		problems = append(problems, problem{Problem: workers.Problem{
			Effect: workers.ProblemStops, Reason: "NoHook", Message: "it has neither a sync nor a finalize webhook",
			Remedy: "set spec.hooks.sync.webhook: " + editCommand(r.id),
		}})
	}
	if definition.Hooks.Finalize.Defined() && len(validation.IsQualifiedName(r.id.Finalizer())) > 0 {
		problems = append(problems, problem{Problem: nameTooLongProblem(r.id)})
	}
	if r.credentialsFault != nil {
		problems = append(problems, problem{Problem: workers.Problem{
			Reason: "StaleCredentials", Message: "it goes on with its old credentials: " + r.credentialsFault.Error(),
			Remedy: "repair the Secret or ConfigMap, or name another: " + editCommand(r.id),
		}})
	}
	if write, began := r.foreignWrites.recent(); write != nil {
		found := otherWriterProblem(*write)
		problems = append(problems, problem{Problem: found})
		if began {
			r.cluster.Event(definition.Object, corev1.EventTypeWarning, found.Reason, found.Message)
			r.log.Warn(found.Message)
		}
	}
	return problems
}

func editCommand(id api.ID) string {
	return fmt.Sprintf("`kubectl edit %s %s`", strings.ToLower(id.Kind), id.Name)
}

func cannotStartProblem(id api.ID, fault error) workers.Problem {
	remedy := "correct it: " + editCommand(id)
	switch {
	case apierrors.IsNotFound(fault):
		remedy = "create the Secret or ConfigMap that it names, or " + remedy
	case apierrors.IsForbidden(fault):
		remedy = "let the worker get the Secret or ConfigMap that it names, or " + remedy
	}
	return workers.Problem{Effect: workers.ProblemStops, Reason: "CannotStart", Message: fault.Error(), Remedy: remedy}
}

func nameTooLongProblem(id api.ID) workers.Problem {
	const longestFinalizer = 63 // after the slash
	return workers.Problem{
		Effect: workers.ProblemStops, Reason: "NameTooLong",
		Message: "Kubernetes would refuse its finalizer, " + id.Finalizer() + ", as too long",
		Remedy:  fmt.Sprintf("delete it, and create it with a name of at most %d characters", longestFinalizer-len(id.Kind+"-")),
	}
}

func noStatusProblem(parent api.Resource) workers.Problem {
	return workers.Problem{
		Effect: workers.ProblemStops, Reason: "NoStatusSubresource", Resource: parent.String(),
		Message: "the CRD " + parent.String() + " has no status subresource, which a CompositeController's parent needs",
		Remedy:  fmt.Sprintf("add `subresources: {status: {}}` to version %s of the CRD %s", parent.GroupVersionResource().Version, parent),
	}
}

func cannotRollProblem(id api.ID) workers.Problem {
	return workers.Problem{
		Effect: workers.ProblemStops, Reason: "CannotRoll",
		Message: syncer.ErrCannotRoll.Error(),
		Remedy:  "change each rolling updateStrategy.method to InPlace or Recreate: " + editCommand(id),
	}
}

// announceState says in an Event whether the controller has started, or what it waits for.
func (r *runner) announceState(object *unstructured.Unstructured, state kindsState, problems []problem) {
	started := "Started controller: " + r.id.Name
	for _, p := range problems {
		if p.Effect == workers.ProblemStops {
			r.announce(object, corev1.EventTypeWarning, "SyncError", "Sync error: "+p.Message)
			return
		}
	}
	switch {
	case len(state.awaited) > 0:
		r.announce(object, corev1.EventTypeNormal, syncer.WaitingReason, "Waiting for "+strings.Join(state.awaited, "; and for "))
	case state.unsettled:
	case len(state.without) > 0:
		r.announce(object, corev1.EventTypeNormal, "Started", started+", without the optional "+strings.Join(state.without, ", "))
	default:
		r.announce(object, corev1.EventTypeNormal, "Started", started)
	}
}
