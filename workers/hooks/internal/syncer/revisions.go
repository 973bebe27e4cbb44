package syncer

import (
	"bytes"
	"context"
	"errors"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/workers/hooks/internal/api"
	"github.com/crdbus/crdbus/workers/hooks/internal/merge"
	"github.com/crdbus/crdbus/workers/hooks/internal/rollout"
)

var revisionKind = api.GroupVersion.WithKind("ControllerRevision")

// ErrCannotRoll is the fault of a controller that has a rolling method and a cluster-scoped parent.
var ErrCannotRoll = errors.New("a cluster-scoped parent cannot use a rolling update method: its ControllerRevisions would have no namespace")

// roll takes one step of a rolling update. It returns the latest revision's answer, in which the
// children that have not moved yet are as their own revisions want them.
func (p *pass) roll(ctx context.Context, selector labels.Selector) (answer, error) {
	if !p.parentKind.Namespaced {
		return answer{}, ErrCannotRoll
	}
	revisions, err := p.revisions(ctx, selector)
	if err != nil {
		return answer{}, err
	}
	answers, err := p.askEach(ctx, revisions)
	if err != nil {
		return answer{}, err
	}
	latest := answers[rollout.Latest]
	if latest.Status == nil {
		return answer{}, errors.New("the hook's reply has no status, which a rolling update needs")
	}
	rolling, err := p.rollingChildren(ctx, latest.children)
	if err != nil {
		return answer{}, err
	}
	stored := make([][]rollout.Claim, len(revisions))
	for i, revision := range revisions {
		stored[i] = rollout.ClaimsOf(revision)
	}
	step := rollout.Plan(revisions[rollout.Latest].GetName(), stored, rolling)
	// The latest goes first: should the rest fail, it wins the duplicate claims.
	for i, revision := range revisions {
		if err := p.saveRevision(ctx, revision, step.Claims[i], i == rollout.Latest); err != nil {
			return answer{}, p.failure("ControllerRevision "+revision.GetName(), err)
		}
	}
	return combine(answers, step), nil
}

func (p *pass) fieldPaths() []string {
	if paths := p.rule.RevisionHistory.FieldPaths; len(paths) > 0 {
		return paths
	}
	return []string{"spec"}
}

// revisions returns the parent's revisions. The first is the latest, which may not be stored yet.
func (p *pass) revisions(ctx context.Context, selector labels.Selector) ([]*unstructured.Unstructured, error) {
	if kind, err := p.Worker.Kind(ctx, blank(revisionKind)); err != nil {
		return nil, err
	} else if !kind.Usable() && !terminating(p.parent) {
		return nil, &waitError{name: api.RevisionResource.String(), kind: kind}
	}
	parentType := p.rule.GroupVersionResource().GroupResource()
	stored, err := p.controlled(ctx, revisionKind)
	if err != nil {
		return nil, err
	}
	// A revision's labels need not match the selector, so none is released. Only orphans are
	// judged by it, and Metacontroller's releases are undone by the name, which has the parent's UID.
	if !terminating(p.parent) {
		adopted, err := p.adopt(ctx, revisionKind, labels.SelectorFromValidatedSet(rollout.TypeLabels(parentType)), func(o metav1.Object) bool {
			return selector.Matches(labels.Set(o.GetLabels())) ||
				o.GetName() == rollout.Name(parentType, p.parent.GetUID(), rollout.PatchOf(o.(*unstructured.Unstructured)))
		})
		if err != nil {
			return nil, err
		}
		stored = append(stored, adopted...)
	}
	patch, err := rollout.Patch(p.parent.Object, p.fieldPaths())
	if err != nil {
		return nil, err
	}
	encoded := merge.Encode(patch)
	for i, revision := range stored {
		if bytes.Equal(merge.Encode(rollout.PatchOf(revision)), encoded) {
			stored[rollout.Latest], stored[i] = revision, stored[rollout.Latest]
			return stored, nil
		}
	}
	own := map[string]string{api.ControllerUIDLabel: string(p.parent.GetUID())}
	if !p.definition.GenerateSelector {
		own, _, _ = unstructured.NestedStringMap(p.parent.Object, "spec", "template", "metadata", "labels")
	}
	latest := p.owned(map[string]any{"parentPatch": patch})
	latest.SetGroupVersionKind(revisionKind)
	latest.SetNamespace(p.parent.GetNamespace())
	latest.SetName(rollout.Name(parentType, p.parent.GetUID(), patch))
	latest.SetLabels(labels.Merge(own, rollout.TypeLabels(parentType)))
	return slices.Insert(stored, rollout.Latest, latest), nil
}

// askEach calls the hook with the parent as it was at each revision.
func (p *pass) askEach(ctx context.Context, revisions []*unstructured.Unstructured) ([]answer, error) {
	answers := make([]answer, len(revisions))
	calls := make([]func() error, len(revisions))
	for i, revision := range revisions {
		calls[i] = func() (err error) {
			parent := p.parent
			if i != rollout.Latest {
				parent = parent.DeepCopy()
				if err := rollout.Overlay(parent.Object, rollout.PatchOf(revision), p.fieldPaths()); err != nil {
					return err
				}
			}
			answers[i], err = p.ask(ctx, parent.Object)
			return err
		}
	}
	if failures := concurrently(calls); len(failures) > 0 {
		return nil, failures[0]
	}
	return answers, nil
}

func claimOf(c *child) rollout.Claim {
	return rollout.Claim{GroupKind: c.id.GroupKind, Name: c.id.Name}
}

func (p *pass) rollingChildren(ctx context.Context, children []*child) ([]rollout.Child, error) {
	var rolling []rollout.Child
	for _, c := range children {
		if !c.kind.strategy.Method.Rolls() || !c.kind.Usable() || !p.observable(c) {
			continue
		}
		entry := rollout.Child{Claim: claimOf(c), Strategy: c.kind.strategy, Observed: p.observed[c.id]}
		if entry.Observed != nil {
			live, err := p.inDesiredVersion(ctx, c)
			outdated := true
			if err == nil {
				outdated, err = p.isOutdated(ctx, c, live)
			}
			if err := p.childFailure(c.id, ignoreRace(err)); err != nil {
				return nil, err
			}
			entry.UpToDate = err == nil && !outdated
		}
		rolling = append(rolling, entry)
	}
	return rolling, nil
}

func (p *pass) saveRevision(ctx context.Context, revision *unstructured.Unstructured, claims []rollout.Claim, latest bool) (err error) {
	switch {
	case !latest && len(claims) == 0:
		return p.remove(ctx, revision)
	case revision.GetUID() == "":
		rollout.SetClaims(revision, claims)
		_, err = p.send(ctx, revision, func(o client.Object) error { return p.client.Create(ctx, o) })
	case !sets.New(claims...).Equal(sets.New(rollout.ClaimsOf(revision)...)):
		rollout.SetClaims(revision, claims)
		_, err = p.update(ctx, revision)
	}
	return err
}

func combine(answers []answer, step rollout.Step) answer {
	combined := answers[rollout.Latest]
	held := map[childID]*child{}
	for i, older := range answers {
		if i == rollout.Latest {
			continue
		}
		claims := sets.New(step.Claims[i]...)
		for _, c := range older.children {
			if claims.Has(claimOf(c)) {
				held[c.id] = c
			}
		}
		combined.Finalized = combined.Finalized && older.Finalized
		if after := older.ResyncAfterSeconds; after > 0 && (combined.ResyncAfterSeconds <= 0 || after < combined.ResyncAfterSeconds) {
			combined.ResyncAfterSeconds = after
		}
	}
	for i, c := range combined.children {
		if older, ok := held[c.id]; ok {
			combined.children[i] = older
		}
	}
	if rollout.FindCondition(combined.Status, "Updated") == nil {
		conditions, _ := combined.Status["conditions"].([]any)
		combined.Status["conditions"] = append(conditions, step.Condition)
	}
	return combined
}
