package scope

import (
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
)

// SelectsNothing finds the selectors that match no object. They cannot be sent as text, because
// their text is empty and would match every object. Either selector may be nil.
func SelectsNothing(byLabel labels.Selector, byField fields.Selector) bool {
	if byLabel != nil {
		if _, selects := byLabel.Requirements(); !selects {
			return true
		}
	}
	return byField != nil && !byField.Empty() && len(byField.Requirements()) == 0
}

// LabelText gives a selector's text, or "" for nil. It refuses a selector whose text would mean
// something else, as when a value holds a comma.
func LabelText(selector labels.Selector) (string, error) {
	if selector == nil {
		return "", nil
	}
	text := selector.String()
	parsed, err := labels.ParseToRequirements(text)
	if err != nil {
		return "", apierrors.NewBadRequest(err.Error())
	}
	if requirements, _ := selector.Requirements(); len(parsed) != len(requirements) {
		return "", apierrors.NewBadRequest(fmt.Sprintf("label selector %q: a key or value is not a valid label", text))
	}
	return text, nil
}

// FieldText gives the text of one term of a field selector.
func FieldText(requirement fields.Requirement) string {
	return requirement.Field + string(requirement.Operator) + fields.EscapeValue(requirement.Value)
}

// Join gives the text of the selector that requires all of the given ones.
func Join(selectors ...string) string {
	return strings.Join(slices.DeleteFunc(selectors, func(text string) bool { return text == "" }), ",")
}

// sortedFieldText gives every replica the same text, even for a selector that was made from a map.
func sortedFieldText(requirements fields.Requirements) string {
	terms := make([]string, len(requirements))
	for i, requirement := range requirements {
		terms[i] = FieldText(requirement)
	}
	slices.Sort(terms)
	return Join(terms...)
}
