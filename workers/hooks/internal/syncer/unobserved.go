package syncer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/hooks/internal/api"
	"github.com/crdbus/crdbus/workers/hooks/internal/merge"
)

// The reasons of the Events about children that a sync cannot make the parent's own. No retry would
// help, so they do not fail the sync.
const (
	nameTakenReason     = "ChildNameTaken"
	cannotBeOwnedReason = "ChildCannotBeOwned"
)

var errNoNamespace = errors.New("it needs a namespace, because its parent has none")

// writeUnobserved writes a desired child that is not among those that the parent observes. It may
// be new, of an undeclared kind, out of the parent's reach, or have the name of another's object.
func (p *pass) writeUnobserved(ctx context.Context, c *child) error {
	if c.kind.Namespaced && c.id.Namespace == "" {
		return errNoNamespace
	}
	if c.kind.State == workers.KindTerminating {
		return nil // the server refuses new objects
	}
	// Where the name may well be in use, look first. A forced apply would take any object over.
	if _, taken := p.taken.Get(c.id); taken || !p.observable(c) || p.ServerSideApply {
		if found, err := p.writeExisting(ctx, c); found || err != nil {
			return err
		}
	}
	written, err := p.create(ctx, c.desired.Object, nil)
	c.invalid = apierrors.IsInvalid(err)
	if apierrors.IsAlreadyExists(err) {
		p.taken.Put(c.id, struct{}{}, 0)
		p.wakeOnChange(ctx, c)
		_, err = p.writeExisting(ctx, c)
	}
	p.stored(c, written)
	return err
}

// writeExisting looks for an object with the child's name, and writes it if the strategy allows.
func (p *pass) writeExisting(ctx context.Context, c *child) (found bool, err error) {
	if !p.observable(c) {
		p.wakeOnChange(ctx, c) // first, so that the watcher answers for an undeclared kind
	}
	var holder metav1.Object
	body, err := p.get(ctx, c.kind.GroupVersionKind, c.id.ObjectKey, func(o metav1.Object) bool {
		holder = o
		return p.ServerSideApply && p.owns(o)
	})
	if holder == nil || err != nil {
		return false, err
	}
	if body != nil {
		holder = body // the metadata of a Secret may lack annotations
	}
	if p.observable(c) {
		p.wakeOnChange(ctx, c)
	}
	if terminating(holder) {
		return true, nil
	}
	c.nameTaken = p.describeHolder(c, holder)
	switch {
	case !p.ServerSideApply:
	case c.nameTaken == "" && body != nil:
		return true, p.updateInPlace(ctx, c, body)
	case c.nameTaken != "" && metav1.GetControllerOfNoCopy(holder) == nil && p.withinReach(c):
		// Out of reach, the new owner would have the garbage collector delete someone's object.
		return true, p.takeOver(ctx, c, holder)
	}
	return true, nil
}

func (p *pass) owns(object metav1.Object) bool {
	return slices.ContainsFunc(object.GetOwnerReferences(), p.isParent)
}

// describeHolder says whose object has the child's name. It is empty if that is the child itself.
func (p *pass) describeHolder(c *child, holder metav1.Object) string {
	controller := metav1.GetControllerOfNoCopy(holder)
	decorator := holder.GetAnnotations()[api.DecoratorAnnotation]
	switch {
	case controller != nil && !p.isParent(*controller):
		return fmt.Sprintf("belongs to %s %s, and is left as it is", controller.Kind, controller.Name)
	case !p.owns(holder):
		return "exists already with no controller, and is left as it is"
	case controller != nil && p.definition.Kind == api.Decorator && decorator != p.definition.Name && (c.kind.declared || p.ServerSideApply):
		return "belongs to another controller of this object, and is left as it is"
	}
	return ""
}

// takeOver applies the child onto an object that has no controller, as Metacontroller does.
func (p *pass) takeOver(ctx context.Context, c *child, holder metav1.Object) error {
	c.nameTaken = ""
	if err := p.confirmParent(ctx); err != nil {
		return err
	}
	if live, ok := holder.(*unstructured.Unstructured); ok && c.id.GroupKind == crdKind {
		if err := p.checkCRDChange(ctx, c, live); err != nil {
			return ignoreRace(err)
		}
	}
	object := p.owned(merge.Intent(c.desired.Object))
	object.SetResourceVersion(holder.GetResourceVersion())
	written, err := p.apply(ctx, object, nil)
	if err == nil {
		c.nameTaken = "existed already with no controller, and was taken over"
	}
	p.stored(c, written)
	return ignoreRace(err)
}

// wakeOnChange lets the parent replace an object that it does not observe. The garbage collector
// deletes those in other namespaces at once, so replacing them would never end.
func (p *pass) wakeOnChange(ctx context.Context, c *child) {
	if !c.kind.Namespaced || p.withinReach(c) {
		// This fails only past thousands of such children. The rest are replaced by the next sync.
		_ = workers.WakeOn(ctx, blank(c.kind.GroupVersionKind), workers.Match{Namespace: c.id.Namespace, Names: []string{c.id.Name}})
	}
}

// announceOwnership records at most two Events: for the names that others held, and for the
// children that Kubernetes does not let this parent own.
func (p *pass) announceOwnership(children []*child) {
	var taken, outOfReach []string
	for _, c := range children {
		if c.nameTaken != "" {
			taken = append(taken, c.id.String()+" "+c.nameTaken)
		}
		switch {
		case !c.kind.writable() || p.withinReach(c):
		case c.kind.Namespaced:
			outOfReach = append(outOfReach, c.id.String()+" is outside its parent's namespace, so the garbage collector deletes it")
		default:
			outOfReach = append(outOfReach, c.id.String()+" is cluster-scoped and its parent is not, so the garbage collector never deletes it")
		}
	}
	for reason, lines := range map[string][]string{nameTakenReason: taken, cannotBeOwnedReason: outOfReach} {
		if len(lines) > 0 {
			p.announce(corev1.EventTypeWarning, reason, strings.Join(lines, "; "))
		}
	}
}
