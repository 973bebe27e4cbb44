// Package document reads parts of a Kubernetes object's JSON without decoding it.
//
// The watcher and the workers select objects through it, so they cannot disagree on a match.
package document

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Document is an object's JSON, as the API server sent it. What its methods return shares its memory.
type Document string

// Summary describes the object, with the values at paths and without labels.
func (d Document) Summary(paths ...string) protocol.Object {
	var object protocol.Object
	gjson.Get(string(d), "metadata").ForEach(func(name, value gjson.Result) bool {
		switch name.Str {
		case "name":
			object.Name = value.Str
		case "namespace":
			object.Namespace = value.Str
		case "uid":
			object.UID = types.UID(value.Str)
		case "resourceVersion":
			object.ResourceVersion = value.Str
		case "generation":
			object.Generation = value.Int()
		case "deletionTimestamp":
			object.Deleting = value.Str != ""
		case "finalizers":
			for _, finalizer := range value.Array() {
				object.Finalizers = append(object.Finalizers, finalizer.Str)
			}
		case "ownerReferences":
			object.Owner = controllingOwner(value)
		}
		return true
	})
	if len(paths) > 0 {
		object.Fields = make(map[string]string, len(paths))
		for _, path := range paths {
			object.Fields[path] = d.Field(path)
		}
	}
	return object
}

func controllingOwner(references gjson.Result) protocol.Owner {
	for _, reference := range references.Array() {
		if reference.Get("controller").Bool() {
			owner := protocol.Owner{Kind: reference.Get("kind").Str, Name: reference.Get("name").Str, UID: types.UID(reference.Get("uid").Str)}
			if group, _, grouped := strings.Cut(reference.Get("apiVersion").Str, "/"); grouped {
				owner.Group = group
			}
			return owner
		}
	}
	return protocol.Owner{}
}

// Labels returns the object's labels.
func (d Document) Labels() labels.Set {
	var set labels.Set
	gjson.Get(string(d), "metadata.labels").ForEach(func(name, value gjson.Result) bool {
		if set == nil {
			set = labels.Set{}
		}
		set[name.Str] = value.Str
		return true
	})
	return set
}

// A path's steps are parted by dots; a backslash keeps a dot within a step.
var pathStep = regexp.MustCompile(`(?:\\\.|[^.])+`)

// Field returns the scalar at a dotted path as text, or "" if there is none.
func (d Document) Field(path string) string {
	steps := pathStep.FindAllString(path, -1)
	for i, step := range steps {
		steps[i] = gjson.Escape(strings.ReplaceAll(step, `\.`, "."))
	}
	value := gjson.Get(string(d), strings.Join(steps, "."))
	if value.Type == gjson.JSON {
		return ""
	}
	return value.String()
}

// Matcher is a compiled filter.
type Matcher struct {
	filter protocol.Filter
	labels labels.Selector
	fields fields.Requirements
}

// Compile parses a filter's selectors.
func Compile(filter protocol.Filter) (Matcher, error) {
	byLabel, err := labels.Parse(filter.Labels)
	if err != nil {
		return Matcher{}, fmt.Errorf("label selector: %w", err)
	}
	byField, err := fields.ParseSelector(filter.Fields)
	if err != nil {
		return Matcher{}, fmt.Errorf("field selector: %w", err)
	}
	return Matcher{filter: filter, labels: byLabel, fields: byField.Requirements()}, nil
}

// Labels is the filter's label selector.
func (m Matcher) Labels() labels.Selector { return m.labels }

// Matches reports whether the filter selects d. Namespaces never exclude a cluster-scoped object.
func (m Matcher) Matches(d Document) bool {
	if len(m.filter.Namespaces) > 0 || m.filter.Owner != nil {
		object := d.Summary()
		if object.Namespace != "" && len(m.filter.Namespaces) > 0 && !slices.Contains(m.filter.Namespaces, object.Namespace) {
			return false
		}
		if m.filter.Owner != nil && *m.filter.Owner != object.Owner.UID {
			return false
		}
	}
	for _, requirement := range m.fields {
		if (d.Field(requirement.Field) == requirement.Value) == (requirement.Operator == selection.NotEquals) {
			return false
		}
	}
	return m.labels.Empty() || m.labels.Matches(d.Labels())
}

// RequiredLabels lists, as key=value, the labels that every object matching selector has.
func RequiredLabels(selector labels.Selector) []string {
	requirements, _ := selector.Requirements()
	var pairs []string
	for _, requirement := range requirements {
		if value, exact := selector.RequiresExactMatch(requirement.Key()); exact {
			pairs = append(pairs, requirement.Key()+"="+value)
		}
	}
	return pairs
}
