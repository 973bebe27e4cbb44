package workers

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

// Selector confines a worker to some objects of a kind. The others wake nothing, and read as not found.
type Selector struct {
	Object client.Object
	Labels labels.Selector
	Fields fields.Selector
}

// scope is the part of the cluster that a worker sees.
type scope struct {
	namespaces []string
	selectors  []kindSelector
}

type kindSelector struct {
	ref            protocol.Ref
	labels, fields string
}

func (w *Worker) newScope(opts Options) (s scope, err error) {
	s.namespaces = slices.Compact(slices.Sorted(slices.Values(opts.Namespaces)))
	for _, namespace := range s.namespaces {
		if problems := validation.IsDNS1123Label(namespace); len(problems) > 0 {
			return s, fmt.Errorf("the namespace %q in Options.Namespaces: %s", namespace, problems[0])
		}
	}
	for i, selector := range opts.Selectors {
		var compiled kindSelector
		if compiled.ref, err = w.refOf(selector.Object); err == nil && selector.Labels != nil {
			compiled.labels, err = labelText(selector.Labels)
		}
		if err == nil && selectsNothing(selector.Labels, selector.Fields) {
			err = errors.New("it selects nothing")
		}
		if err != nil {
			return s, fmt.Errorf("selector %d in Options.Selectors: %w", i, err)
		}
		if selector.Fields != nil {
			compiled.fields = sortedFields(selector.Fields)
		}
		s.selectors = append(s.selectors, compiled)
	}
	return s, nil
}

// sortedFields gives every replica the same text for a selector that was made from a map.
func sortedFields(selector fields.Selector) string {
	var terms []string
	for _, requirement := range selector.Requirements() {
		terms = append(terms, fieldText(requirement))
	}
	slices.Sort(terms)
	return joinTerms(terms...)
}

func fieldText(requirement fields.Requirement) string {
	return requirement.Field + string(requirement.Operator) + fields.EscapeValue(requirement.Value)
}

// name is "" for the whole cluster, and otherwise differs between scopes.
func (s scope) name() string {
	if len(s.namespaces)+len(s.selectors) == 0 {
		return ""
	}
	selectors := make([]string, len(s.selectors))
	for i, selector := range s.selectors {
		selectors[i] = fmt.Sprint(selector)
	}
	slices.Sort(selectors)
	return "scope-" + digest(append(selectors, s.namespaces...)...)[:8]
}

// maySelect errs towards true when one side names the kind by its plural, and the other does not.
func (s scope) maySelect(ref protocol.Ref) bool {
	return slices.ContainsFunc(s.selectors, func(selector kindSelector) bool {
		other := selector.ref
		return other == ref || (other.Group == ref.Group && other.Version == ref.Version && (other.Kind == "") != (ref.Kind == ""))
	})
}

func (s scope) filter(kind protocol.Kind) (filter protocol.Filter) {
	if kind.Namespaced {
		filter.Namespaces = s.namespaces
	}
	for _, selector := range s.selectors {
		if names(selector.ref, kind) {
			filter.Labels, filter.Fields = joinTerms(filter.Labels, selector.labels), joinTerms(filter.Fields, selector.fields)
		}
	}
	return filter
}

// withinSelectors drops the keys of objects that belong to another install. The reconciler would
// find them missing, and might clean up after them.
func (c *controller) withinSelectors(ctx context.Context, wakes []protocol.Wake) []protocol.Wake {
	w := c.worker
	kind, _ := w.kinds.lookup(c.spec.Sources[0].Ref)
	filter := w.scope.filter(kind)
	if kind.IsSecret() {
		filter.Fields = "" // the watcher has only their metadata
	}
	matcher, err := document.Compile(filter)
	if err != nil || filter.Labels+filter.Fields == "" {
		return wakes
	}
	var kept []protocol.Wake
	for len(wakes) > 0 {
		read := protocol.Read{Scan: true}
		for _, wake := range wakes[:min(len(wakes), wakesPerMessage)] {
			read.Keys = append(read.Keys, wake.Key)
		}
		_, docs, err := w.readWatcher(ctx, kind, read)
		if err != nil || len(docs) == 0 || len(docs) > len(read.Keys) {
			break // a wake-up too many is the lesser fault
		}
		for i, doc := range docs {
			if doc == "" || matcher.Matches(doc) {
				kept = append(kept, wakes[i])
			}
		}
		wakes = wakes[len(docs):]
	}
	return append(kept, wakes...)
}

// narrow confines a filter to one namespace, which must be within it.
func narrow(filter *protocol.Filter, namespace string) error {
	if len(filter.Namespaces) > 0 && !slices.Contains(filter.Namespaces, namespace) {
		return fmt.Errorf("namespace %q is outside this worker's Options.Namespaces; use APIReader to read it", namespace)
	}
	filter.Namespaces = []string{namespace}
	return nil
}

func joinTerms(terms ...string) string {
	return strings.Join(slices.DeleteFunc(terms, func(term string) bool { return term == "" }), ",")
}

// labelText refuses a selector whose text would mean something else, as when a value holds a comma.
func labelText(selector labels.Selector) (string, error) {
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
