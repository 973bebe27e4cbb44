package syncer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/workers/hooks/internal/api"
)

const (
	concurrentWrites = 16 // for one parent
	reportedFailures = 5
)

// child is an object that a hook asked for.
type child struct {
	id      childID
	kind    childKind
	desired *unstructured.Unstructured // with its namespace and marks, but no owner
	// outdated is set once the child has been compared with the observed one.
	outdated *bool
	// nameTaken says what became of another's object that has the child's name, if there is one.
	nameTaken string
	// written says that this sync has stored the child, and invalid that its creation was refused as invalid.
	written, invalid bool
}

// desire turns a reply's objects into children, in order. Among duplicates the last wins.
func (p *pass) desire(ctx context.Context, objects []map[string]any, mark func(*unstructured.Unstructured)) ([]*child, error) {
	children := make([]*child, 0, len(objects))
	positions := make(map[childID]int, len(objects))
	for _, fields := range objects {
		desired := &unstructured.Unstructured{Object: fields}
		if home := p.parent.GetNamespace(); home != "" && desired.GetNamespace() == "" {
			desired.SetNamespace(home)
		}
		mark(desired)
		kind, err := p.kindOf(ctx, desired.GroupVersionKind())
		if err != nil {
			return nil, err
		}
		c := &child{id: childID{kind.GroupKind(), client.ObjectKeyFromObject(desired)}, kind: kind, desired: desired}
		if kind.writable() && !kind.Namespaced {
			c.id.Namespace = ""
		}
		if p.ServerSideApply && !p.observable(c) {
			c.kind.strategy = api.UpdateStrategy{Method: api.InPlace} // Metacontroller applies these on every sync
		}
		if position, repeated := positions[c.id]; repeated {
			children[position] = c
			continue
		}
		positions[c.id] = len(children)
		children = append(children, c)
	}
	return children, nil
}

// observable reports whether the child, once created, is among those that the parent observes.
func (p *pass) observable(c *child) bool { return c.kind.declared && p.withinReach(c) }

func (p *pass) withinReach(c *child) bool {
	return !p.parentKind.Namespaced || c.id.Namespace == p.parent.GetNamespace()
}

// The stages of a sync's writes. Those of one stage do not depend on each other.
const (
	deletions = iota
	containers
	configuration
	workloads
	departures // the deletions of children that the reply has moved to another namespace, and of CRDs, whose objects may be children too
	stages
)

func stageOf(kind schema.GroupKind) int {
	switch {
	case kind == schema.GroupKind{Kind: "Namespace"}, kind == crdKind:
		return containers
	case kind.Group == corev1.GroupName && kind.Kind != "Pod", kind.Group == rbacv1.GroupName && (kind.Kind == "Role" || kind.Kind == "ClusterRole"):
		return configuration
	default:
		return workloads
	}
}

// reconcileChildren makes the observed children the desired ones. One failure stops no other write.
func (p *pass) reconcileChildren(ctx context.Context, children []*child) error {
	var writes [stages][]func() error
	desired := make(map[childID]bool, len(children))
	var missing *waitError
	for _, c := range children {
		desired[c.id] = true
		if c.kind.writable() {
			stage := stageOf(c.id.GroupKind)
			writes[stage] = append(writes[stage], func() error { return p.childFailure(c.id, p.reconcileChild(ctx, c)) })
		} else if _, optional := p.declared[c.kind.GroupVersionKind]; !optional {
			missing = &waitError{name: c.kind.Kind.Kind + "." + c.kind.GroupVersion().String(), kind: c.kind.Kind}
		}
	}
	if missing != nil {
		p.announceWait(missing)
	}
	newcomers := p.newcomers(children)
	omitted := map[schema.GroupKind][]*unstructured.Unstructured{}
	for id, live := range p.observed {
		if !desired[id] && !newcomers.misspell(id) {
			omitted[id.GroupKind] = append(omitted[id.GroupKind], live)
		}
	}
	for kind, old := range omitted {
		checkReplacements := sync.OnceValue(func() error { return p.checkReplacements(ctx, newcomers.ofKind[kind], old) })
		for _, live := range old {
			id := childID{kind, client.ObjectKeyFromObject(live)}
			if terminating(live) {
				continue
			}
			stage, check := deletions, checkReplacements
			if namesakes := newcomers.moves(id); len(namesakes) > 0 {
				stage, check = departures, func() error { return p.checkMove(ctx, namesakes, old) }
			} else if kind == crdKind {
				stage = departures
			}
			writes[stage] = append(writes[stage], func() error {
				if err := check(); err != nil {
					return p.childFailure(id, err)
				}
				return p.childFailure(id, p.removeOmitted(ctx, live))
			})
		}
	}
	var failures []error
	for _, stage := range writes {
		failures = append(failures, concurrently(stage)...)
	}
	p.announceOwnership(children)
	if more := len(failures) - reportedFailures; more > 0 {
		failures = append(failures[:reportedFailures], fmt.Errorf("and %d more", more))
	}
	return errors.Join(failures...)
}

// removeOmitted deletes a child that the reply leaves out. A CRD with objects goes only once the parent
// is being deleted: the garbage collector would take it then anyway, and a finalize hook may wait for it.
func (p *pass) removeOmitted(ctx context.Context, live *unstructured.Unstructured) error {
	if live.GroupVersionKind().GroupKind() == crdKind && !terminating(p.parent) {
		if err := p.checkCRDIsEmpty(ctx, live, "delete them, or put it back in the reply"); err != nil {
			return err
		}
	}
	return p.remove(ctx, live)
}

// concurrently runs every task and returns the errors, in order.
func concurrently(tasks []func() error) []error {
	errs := make([]error, len(tasks))
	var group errgroup.Group
	group.SetLimit(concurrentWrites)
	for i, task := range tasks {
		if i == len(tasks)-1 {
			errs[i] = task() // this goroutine's stack has already grown
			break
		}
		group.Go(func() error {
			errs[i] = task()
			return nil
		})
	}
	_ = group.Wait()
	return slices.DeleteFunc(errs, func(err error) bool { return err == nil })
}

func (p *pass) childFailure(id childID, err error) error {
	if meta.IsNoMatchError(err) {
		return nil // the kind has just gone, and the parent wakes when it returns
	}
	if id.GroupKind == secretKind.GroupKind() {
		err = withoutValues(err)
	}
	return p.failure(id.String(), err)
}

func (p *pass) reconcileChild(ctx context.Context, c *child) error {
	live, method := p.observed[c.id], c.kind.strategy.Method
	if live == nil {
		return p.writeUnobserved(ctx, c)
	}
	if terminating(live) || !method.Updates() && !method.Recreates() {
		return nil
	}
	live, err := p.inDesiredVersion(ctx, c)
	if err != nil {
		return ignoreRace(err)
	}
	if method.Updates() {
		return p.updateInPlace(ctx, c, live)
	}
	if outdated, err := p.isOutdated(ctx, c, live); err != nil || !outdated {
		return ignoreRace(err)
	}
	return p.recreate(ctx, c, live)
}

func (p *pass) updateInPlace(ctx context.Context, c *child, live *unstructured.Unstructured) error {
	if outdated, err := p.isOutdated(ctx, c, live); err != nil || !outdated {
		return ignoreRace(err)
	}
	if c.id.GroupKind == crdKind {
		if err := p.checkCRDChange(ctx, c, live); err != nil {
			return ignoreRace(err)
		}
	}
	written, err := p.change(ctx, c, live, nil)
	p.stored(c, written)
	return ignoreRace(err)
}

// inDesiredVersion gives an observed child in the API version that the hook used for it.
func (p *pass) inDesiredVersion(ctx context.Context, c *child) (*unstructured.Unstructured, error) {
	live := p.observed[c.id]
	if live.GetAPIVersion() == c.desired.GetAPIVersion() {
		return live, nil
	}
	return p.reread(ctx, c.kind.GroupVersionKind, live)
}
