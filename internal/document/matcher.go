package document

import (
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Matcher is a filter that has been compiled for one kind.
type Matcher struct {
	filter protocol.Filter
	labels labels.Selector
	fields []fieldTerm
}

// fieldTerm is one requirement of a field selector.
type fieldTerm struct {
	fields.Requirement
	field selectorField
}

func (t fieldTerm) accepts(value string) bool {
	return (value == t.Value) != (t.Operator == selection.NotEquals)
}

// Compile parses a filter's selectors. The kind decides what the names in its field selector mean.
func Compile(kind protocol.KindID, filter protocol.Filter) (Matcher, error) {
	byLabel, err := labels.Parse(filter.Labels)
	if err != nil {
		return Matcher{}, fmt.Errorf("label selector: %w", err)
	}
	byField, err := fields.ParseSelector(filter.Fields)
	if err != nil {
		return Matcher{}, fmt.Errorf("field selector: %w", err)
	}
	m := Matcher{filter: filter, labels: byLabel}
	for _, requirement := range byField.Requirements() {
		m.fields = append(m.fields, fieldTerm{requirement, selectorFieldOf(kind, requirement.Field)})
	}
	return m, nil
}

// Labels is the filter's label selector.
func (m Matcher) Labels() labels.Selector { return m.labels }

// Matches reports whether the filter selects d. Namespaces never exclude a cluster-scoped object.
func (m Matcher) Matches(d Document) bool {
	return (len(m.filter.Namespaces) == 0 || m.covers(d.Summary().Namespace)) && m.matchesBeyondNamespace(d)
}

// MatchesKeyed is Matches for a caller that has d's key, as protocol.Key prints it. A filter by namespace
// alone then needs no look at d.
func (m Matcher) MatchesKeyed(key string, d Document) bool {
	namespace, _, namespaced := strings.Cut(key, "/")
	return (!namespaced || m.covers(namespace)) && m.matchesBeyondNamespace(d)
}

func (m Matcher) matchesBeyondNamespace(d Document) bool {
	if m.filter.Owner != nil && *m.filter.Owner != d.Summary().Owner.UID {
		return false
	}
	for _, term := range m.fields {
		if !term.accepts(term.field.valueIn(d)) {
			return false
		}
	}
	return m.labels.Empty() || m.labels.Matches(d.Labels())
}

// MayMatchKey reports whether the filter could select an object with this key.
func (m Matcher) MayMatchKey(key protocol.Key) bool {
	return m.MayMatchIn(key.Namespace) && m.allows(NameField, key.Name)
}

// MayMatchIn reports whether the filter could select an object in this namespace.
func (m Matcher) MayMatchIn(namespace string) bool {
	return m.covers(namespace) && m.allows(NamespaceField, namespace)
}

// RequiredNamespace gives the one namespace that the field selector asks for, or "" if it names none.
func (m Matcher) RequiredNamespace() string {
	for _, term := range m.fields {
		if term.Field == NamespaceField && term.Operator != selection.NotEquals {
			return term.Value
		}
	}
	return ""
}

func (m Matcher) covers(namespace string) bool {
	return namespace == "" || len(m.filter.Namespaces) == 0 || slices.Contains(m.filter.Namespaces, namespace)
}

// allows reports whether every requirement on one field accepts a value.
func (m Matcher) allows(field, value string) bool {
	return !slices.ContainsFunc(m.fields, func(term fieldTerm) bool { return term.Field == field && !term.accepts(value) })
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
