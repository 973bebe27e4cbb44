// Package scope describes the part of the cluster that a worker sees: some namespaces, and some
// objects of certain kinds. It guarantees:
//
//   - A selector selects what the API server would select, or is an error. It never silently
//     selects nothing, which would make live objects read as deleted.
//   - Replicas with the same options get the same name for their scope.
//
// A Scope never changes, and does no I/O.
package scope

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/builtin"
	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/digest"
	"github.com/crdbus/crdbus/workers/internal/objects"
)

// Selector confines one kind. The public workers.Selector converts to it.
type Selector struct {
	Object client.Object
	Labels labels.Selector
	Fields fields.Selector
}

// Scope is the part of the cluster that a worker sees. Its zero value is the whole cluster.
type Scope struct {
	namespaces []string
	selectors  []kindSelector
}

type kindSelector struct {
	ref            protocol.Ref
	labels, fields string
	// requirements are the terms of fields.
	requirements fields.Requirements
}

// New checks a worker's options.
func New(scheme *runtime.Scheme, namespaces []string, selectors []Selector) (Scope, error) {
	s := Scope{namespaces: slices.Compact(slices.Sorted(slices.Values(namespaces)))}
	for _, namespace := range s.namespaces {
		if problems := validation.IsDNS1123Label(namespace); len(problems) > 0 {
			return Scope{}, fmt.Errorf("the namespace %q in Options.Namespaces: %s", namespace, problems[0])
		}
	}
	for i, selector := range selectors {
		checked, err := newKindSelector(scheme, selector)
		if err != nil {
			return Scope{}, fmt.Errorf("selector %d in Options.Selectors: %w", i, err)
		}
		s.selectors = append(s.selectors, checked)
	}
	return s, nil
}

func newKindSelector(scheme *runtime.Scheme, selector Selector) (k kindSelector, err error) {
	if k.ref, err = objects.RefOf(scheme, selector.Object); err != nil {
		return k, err
	}
	if k.labels, err = LabelText(selector.Labels); err != nil {
		return k, err
	}
	if SelectsNothing(selector.Labels, selector.Fields) {
		return k, errors.New("it selects nothing")
	}
	if selector.Fields == nil {
		return k, nil
	}
	k.requirements = selector.Fields.Requirements()
	k.fields = sortedFieldText(k.requirements)
	if !builtin.IsKnownVersion(schema.GroupVersion{Group: k.ref.Group, Version: k.ref.Version}) {
		return k, nil // Its CRD may not exist yet, so Filter checks the fields.
	}
	id := protocol.KindID{Group: k.ref.Group, Version: k.ref.Version, Resource: k.ref.Resource}
	return k, k.checkFields(protocol.Kind{KindID: id, Kind: k.ref.Kind})
}

func (k kindSelector) checkFields(kind protocol.Kind) error {
	if len(k.requirements) == 0 {
		return nil
	}
	selectable := document.SelectableFields(kind)
	for _, requirement := range k.requirements {
		if slices.Contains(selectable, requirement.Field) {
			continue
		}
		remedy := "use a label"
		if kind.UID != "" {
			remedy = "add the field to the CRD's selectableFields, or use a label"
		}
		return fmt.Errorf("%s cannot be selected by the field %q, only by %s; %s", k.ref, requirement.Field, strings.Join(selectable, ", "), remedy)
	}
	return nil
}

// Namespaces is sorted, and empty for the whole cluster. The caller must not change it.
func (s Scope) Namespaces() []string { return s.namespaces }

// Name is "" for the whole cluster, and otherwise differs between scopes. It becomes part of
// controllers' names, which are stored, so the way that it is computed must not change.
func (s Scope) Name() string {
	if len(s.namespaces)+len(s.selectors) == 0 {
		return ""
	}
	parts := make([]string, len(s.selectors))
	for i, selector := range s.selectors {
		ref := selector.ref
		parts[i] = fmt.Sprintf("{{%s %s %s %s} %s %s}", ref.Group, ref.Version, ref.Kind, ref.Resource, selector.labels, selector.fields)
	}
	slices.Sort(parts)
	return "scope-" + digest.Of(append(parts, s.namespaces...)...)[:8]
}

// MaySelect reports whether a selector may apply to a kind that need not exist yet. If one side
// names the kind by its plural and the other by its Kind, nobody can tell, and the answer is yes.
func (s Scope) MaySelect(ref protocol.Ref) bool {
	return slices.ContainsFunc(s.selectors, func(selector kindSelector) bool {
		other := selector.ref
		return other == ref || (other.Group == ref.Group && other.Version == ref.Version && (other.Kind == "") != (ref.Kind == ""))
	})
}

// Filter selects the objects of a kind that are in scope. It fails if a selector names a field
// that the kind cannot be selected by.
func (s Scope) Filter(kind protocol.Kind) (protocol.Filter, error) {
	var filter protocol.Filter
	if kind.Namespaced {
		filter.Namespaces = s.namespaces
	}
	for _, selector := range s.selectors {
		if !kind.Is(selector.ref) {
			continue
		}
		// Only the watcher's record of a served kind says which fields its CRD has made selectable.
		if kind.Served() {
			if err := selector.checkFields(kind); err != nil {
				return protocol.Filter{}, fmt.Errorf("a selector in Options.Selectors: %w", err)
			}
		}
		filter.Labels = Join(filter.Labels, selector.labels)
		filter.Fields = Join(filter.Fields, selector.fields)
	}
	return filter, nil
}

// WatcherFilter is the part of Filter that can be decided from the watcher's copy of an object.
// Unless it is complete, an object that matches must be fetched and matched against Filter too.
func (s Scope) WatcherFilter(kind protocol.Kind) (_ protocol.Filter, complete bool, _ error) {
	filter, err := s.Filter(kind)
	if err != nil || !kind.IsSecret() {
		return filter, true, err
	}
	filter.Fields = ""
	complete = true
	for _, selector := range s.selectors {
		if !kind.Is(selector.ref) {
			continue
		}
		for _, requirement := range selector.requirements {
			if WatcherHas(kind, requirement.Field) {
				filter.Fields = Join(filter.Fields, FieldText(requirement))
			} else {
				complete = false
			}
		}
	}
	return filter, complete, nil
}

// WatcherHas reports whether the watcher's copy of an object has a field. Of a Secret it keeps only metadata.
func WatcherHas(kind protocol.Kind, field string) bool {
	return !kind.IsSecret() || field == document.NameField || field == document.NamespaceField
}

// Narrow confines a filter to one namespace, which must be within it.
func Narrow(filter *protocol.Filter, namespace string) error {
	if len(filter.Namespaces) > 0 && !slices.Contains(filter.Namespaces, namespace) {
		return fmt.Errorf("namespace %q is outside this worker's Options.Namespaces; use APIReader to read it", namespace)
	}
	filter.Namespaces = []string{namespace}
	return nil
}
