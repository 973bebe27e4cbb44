package syncer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/builtin"
	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/hooks/internal/api"
	"github.com/crdbus/crdbus/workers/hooks/internal/wire"
)

// WaitingReason is the reason of the Events that name a missing kind.
const WaitingReason = "WaitingForKind"

// childKind is a kind of child, declared or not. One that is not usable has no objects.
type childKind struct {
	workers.Kind
	declared bool
	strategy api.UpdateStrategy
}

// waitError ends a sync until a kind becomes usable.
type waitError struct {
	name string
	kind workers.Kind
	// dispensable says that the sync could also go on if the kind turned out to be absent.
	dispensable bool
	// nameless says that it is absent, and that the sync lacks only its Kind.
	nameless bool
}

// lookAgainAfter is when a parent must look at a dispensable kind again. A kind's arrival wakes
// the parent, but its removal does not.
func (e *waitError) lookAgainAfter() time.Duration {
	if Unsettled(e.kind) {
		return time.Second
	}
	return 5 * time.Second
}

func (e *waitError) Error() string {
	text := "Waiting for " + Describe(e.name, e.kind)
	if e.nameless {
		text += fmt.Sprintf("; to finalize without it, give its Kind in the controller's annotation %s: %s=KIND", api.OptionalKindsAnnotation, e.name)
	}
	return text
}

// Unwrap tells the worker not to retry: asking about the kind has parked the key on it.
func (e *waitError) Unwrap() error { return &meta.NoKindMatchError{GroupKind: e.kind.GroupKind()} }

// Describe names a kind that is not usable, and says why.
func Describe(name string, kind workers.Kind) string {
	if Missing(kind) {
		return name + ", which is not installed"
	}
	return fmt.Sprintf("%s (%s)", name, cmp.Or(kind.Message, kind.Reason, fmt.Sprint(kind.State)))
}

// Unsettled reports whether a kind is unusable only for a moment, or while crdbus itself is down.
// That is not worth an Event.
func Unsettled(kind workers.Kind) bool {
	return kind.State == workers.KindUnknown || kind.Reason == "Listing"
}

// Served reports whether the API server has a kind, even if the watcher cannot follow it.
func Served(kind workers.Kind) bool {
	return kind.Usable() || kind.Reason == "Listing" || kind.State == workers.KindUnavailable && kind.Reason != "VersionNotServed"
}

// writable does not ask for a usable kind, since an undeclared child's need not be watched.
func (k childKind) writable() bool { return Served(k.Kind) }

// LacksStatus reports whether a kind cannot be the controller's parent until its CRD is changed.
func LacksStatus(definition *api.Definition, parent workers.Kind) bool {
	return definition.Kind == api.Composite && parent.Usable() && !parent.HasStatus && !builtin.IsGroup(parent.Group)
}

func (p *pass) announceWait(cause error) {
	if wait, ok := errors.AsType[*waitError](cause); !ok || !Unsettled(wait.kind) {
		p.announce(corev1.EventTypeNormal, WaitingReason, cause.Error())
	}
}

// Missing reports whether a kind is not installed, as opposed to unreadable or wrongly named. Only
// then is it known to have no objects.
func Missing(kind workers.Kind) bool { return kind.State == workers.KindAbsent && !Misnamed(kind) }

// Misnamed reports whether a kind exists, but under another plural than the one that was asked for.
func Misnamed(kind workers.Kind) bool { return kind.Reason == "Misnamed" }

// resolve finds a child or related kind and gives it its key in objects. It returns a kind that is
// not usable only if that is known to be absent and the sync can do without it. The key is made of
// the Kind, which a plural does not tell, so a kind that was never seen must be waited for.
func (p *pass) resolve(ctx context.Context, resource api.Resource, objects wire.Objects) (workers.Kind, error) {
	name := resource.String()
	// Parking the key would count the parent as held, though it may go on.
	kind, err := p.Worker.PeekKind(ctx, byPlural(resource))
	optional := p.definition.Optional[name]
	dispensable := optional != "" || p.finalizing && p.holds(p.parent)
	lastKnown := cmp.Or(optional, p.supervisor.Recall(name), kind.Kind)
	switch {
	case err != nil:
		return kind, err
	case kind.Usable():
		p.supervisor.Remember(name, kind.Kind)
	case Missing(kind) && dispensable && lastKnown != "":
		kind.GroupVersionKind = schema.FromAPIVersionAndKind(resource.APIVersion, lastKnown)
	default:
		if again, err := p.Worker.Kind(ctx, byPlural(resource)); err == nil && again.Usable() {
			return p.resolve(ctx, resource, objects) // it has just arrived, so the key is not parked
		}
		return kind, &waitError{name: name, kind: kind, dispensable: dispensable, nameless: dispensable && Missing(kind)}
	}
	objects.Declare(kind.GroupVersionKind)
	return kind, nil
}

func (p *pass) resolveChildKinds(ctx context.Context) error {
	p.children, p.declared = wire.Objects{}, map[schema.GroupVersionKind]childKind{}
	for _, rule := range p.definition.Children {
		kind, err := p.resolve(ctx, rule.Resource, p.children)
		if err != nil {
			return err
		}
		p.declared[kind.GroupVersionKind] = childKind{kind, true, rule.UpdateStrategy}
	}
	return nil
}

// kindOf finds the kind of a desired child. Another version of a declared kind counts as declared.
func (p *pass) kindOf(ctx context.Context, gvk schema.GroupVersionKind) (childKind, error) {
	if kind, ok := p.declared[gvk]; ok {
		return kind, nil
	}
	var kind childKind
	for declared, other := range p.declared {
		if declared.GroupKind() == gvk.GroupKind() {
			kind = other
		}
	}
	var err error
	kind.Kind, err = p.Worker.Kind(ctx, blank(gvk))
	kind.GroupVersionKind = gvk
	return kind, err
}
