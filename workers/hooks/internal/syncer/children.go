package syncer

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/workers"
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
	stages
)

func stageOf(kind schema.GroupKind) int {
	switch {
	case kind == schema.GroupKind{Kind: "Namespace"}, kind == schema.GroupKind{Group: "apiextensions.k8s.io", Kind: "CustomResourceDefinition"}:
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
			missing = &waitError{c.kind.Kind.Kind + "." + c.kind.GroupVersion().String(), c.kind.Kind}
		}
	}
	if missing != nil {
		p.announceWait(missing)
	}
	for id, live := range p.observed {
		if !desired[id] && !terminating(live) {
			writes[deletions] = append(writes[deletions], func() error { return p.childFailure(id, p.remove(ctx, live)) })
		}
	}
	var failures []error
	for _, stage := range writes {
		failures = append(failures, concurrently(stage)...)
	}
	if more := len(failures) - reportedFailures; more > 0 {
		failures = append(failures[:reportedFailures], fmt.Errorf("and %d more", more))
	}
	return errors.Join(failures...)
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
		return p.createChild(ctx, c)
	}
	if terminating(live) || !method.Updates() && !method.Recreates() {
		return nil
	}
	live, err := p.inDesiredVersion(ctx, c)
	if err != nil {
		return ignoreRace(err)
	}
	if outdated, err := p.isOutdated(ctx, c, live); err != nil || !outdated {
		return ignoreRace(err)
	}
	if method.Recreates() {
		return p.remove(ctx, live)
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

func (p *pass) createChild(ctx context.Context, c *child) error {
	if c.kind.Namespaced && c.id.Namespace == "" {
		return errors.New("it needs a namespace, because its parent has none")
	}
	if c.kind.State == workers.KindTerminating {
		return nil // the server refuses new objects
	}
	// Where the name may well be in use, look first. A forced apply would take the object over.
	if _, taken := p.taken.Get(c.id); taken || !p.observable(c) || p.ServerSideApply {
		if exists, err := p.exists(ctx, c); exists || err != nil {
			return err
		}
	}
	written, err := p.create(ctx, c.desired.Object, nil)
	if apierrors.IsAlreadyExists(err) {
		p.taken.Put(c.id, struct{}{}, 0)
		p.wakeOnChange(ctx, c)
		return nil
	}
	p.stored(c, written)
	return err
}

// exists looks for an object that the parent does not observe.
func (p *pass) exists(ctx context.Context, c *child) (exists bool, err error) {
	if !p.observable(c) {
		p.wakeOnChange(ctx, c) // first, so that the watcher answers for an undeclared kind
	}
	_, err = p.get(ctx, c.kind.GroupVersionKind, c.id.ObjectKey, func(metav1.Object) bool {
		exists = true
		return false
	})
	if exists && p.observable(c) {
		p.wakeOnChange(ctx, c)
	}
	return exists, err
}

// wakeOnChange lets the parent replace an object that it does not observe. The garbage collector
// deletes those in other namespaces at once, so replacing them would never end.
func (p *pass) wakeOnChange(ctx context.Context, c *child) {
	if !c.kind.Namespaced || p.withinReach(c) {
		// This fails only past thousands of such children. The rest are replaced by the next sync.
		_ = workers.WakeOn(ctx, blank(c.kind.GroupVersionKind), workers.Match{Namespace: c.id.Namespace, Names: []string{c.id.Name}})
	}
}
