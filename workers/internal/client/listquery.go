package client

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/selection"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/topics"
	"github.com/crdbus/crdbus/workers/internal/cache"
	"github.com/crdbus/crdbus/workers/internal/scope"
)

// continuePrefix marks our continue tokens, which hold the last key of a page. Unlike the API
// server's they pin no snapshot, and never expire.
const continuePrefix = "crdbus:"

// ControlledBy is a List option that selects by the UID of the controlling owner, or objects with none.
type ControlledBy types.UID

// ApplyToList does nothing, since ListOptions has no place for an owner. List looks for the option itself.
func (ControlledBy) ApplyToList(*ctrlclient.ListOptions) {}

// listQuery is a List's options and the worker's scope, sorted by who can evaluate them.
type listQuery struct {
	reading
	// filter is what the watcher and, but for the owner, the API server can evaluate.
	filter protocol.Filter
	// indexed are the terms on the user's indexes, which only a worker can evaluate.
	indexed []indexTerm
	// exactField is a term of filter.Fields by which the watcher can narrow its search, or nil.
	exactField *indexTerm
	// unsupportedField is one that the kind's CRD does not let selectors use, or "".
	unsupportedField string
	selectsNothing   bool
	// serverOnly is set by options that only the API server can answer.
	serverOnly bool
	// raw has the options for the API server. Its selectors are replaced by the filter's.
	raw metav1.ListOptions
	// after is the key in our own continue token.
	after string
}

func newListQuery(read reading, indexes *indexes, opts []ctrlclient.ListOption) (*listQuery, error) {
	options := (&ctrlclient.ListOptions{}).ApplyOptions(opts)
	q := &listQuery{reading: read, filter: read.scoped, selectsNothing: scope.SelectsNothing(options.LabelSelector, options.FieldSelector)}
	for _, opt := range opts {
		if owner, ok := opt.(ControlledBy); ok {
			q.filter.Owner = (*types.UID)(&owner)
		}
	}
	if options.Raw != nil {
		q.raw = *options.Raw
		q.serverOnly = q.raw.ResourceVersion+q.raw.LabelSelector+q.raw.FieldSelector != ""
	}
	q.setPage(options.Limit, options.Continue)
	if read.kind.Namespaced && options.Namespace != "" {
		if err := scope.Narrow(&q.filter, options.Namespace); err != nil {
			return nil, err
		}
		if problems := rest.IsValidPathSegmentName(options.Namespace); len(problems) > 0 {
			return nil, fmt.Errorf("invalid namespace %q: %v", options.Namespace, problems)
		}
	}

	// As in controller-runtime, a selector among the options replaces the one in Raw.
	if options.LabelSelector != nil {
		var err error
		if q.raw.LabelSelector, err = scope.LabelText(options.LabelSelector); err != nil {
			return nil, err
		}
	}
	q.filter.Labels = scope.Join(q.filter.Labels, q.raw.LabelSelector)
	if options.FieldSelector == nil {
		q.filter.Fields = scope.Join(q.filter.Fields, q.raw.FieldSelector)
		return q, nil
	}
	for _, requirement := range options.FieldSelector.Requirements() {
		q.addField(requirement, indexes.find(read.kind, requirement.Field))
	}
	return q, nil
}

func (q *listQuery) setPage(limit int64, token string) {
	q.raw.Limit, q.raw.Continue = limit, token
	if after, ours := strings.CutPrefix(token, continuePrefix); ours {
		q.after, q.raw.Continue = after, ""
	} else if token != "" {
		q.serverOnly = true
	}
}

// addField takes one term of the field selector. userIndex is nil unless the user has indexed the field.
func (q *listQuery) addField(requirement fields.Requirement, userIndex *index) {
	field, negated := requirement.Field, requirement.Operator == selection.NotEquals
	if userIndex != nil {
		q.indexed = append(q.indexed, indexTerm{userIndex, requirement.Value, negated})
		return
	}
	q.filter.Fields = scope.Join(q.filter.Fields, scope.FieldText(requirement))
	selectable := slices.Contains(document.SelectableFields(q.kind), field)
	hasCRD := q.kind.UID != ""
	switch {
	case !selectable && hasCRD:
		q.unsupportedField = cmp.Or(q.unsupportedField, field)
	case !selectable:
		q.serverOnly = true // A newer or aggregated API server may know the field.
	case q.exactField == nil && !negated && field != document.NamespaceField && scope.WatcherHas(q.kind, field):
		q.exactField = &indexTerm{index: fieldIndex(field), value: requirement.Value}
	}
}

// cacheQuery describes the List to the cache. matcher is that of its filter.
func (q *listQuery) cacheQuery(matcher document.Matcher) *cache.Query {
	namespace := ""
	if len(q.filter.Namespaces) == 1 && q.kind.Namespaced {
		namespace = q.filter.Namespaces[0]
	}
	query := &cache.Query{Kind: q.kind, Type: q.goType, Topics: []topics.Topic{topics.OfNamespace(namespace)}}
	for _, pair := range document.RequiredLabels(matcher.Labels()) {
		name, value, _ := strings.Cut(pair, "=")
		query.Topics = append(query.Topics, topics.OfLabel(namespace, name, value))
	}
	selection := fmt.Appendf(nil, "%q %q %q", q.filter.Namespaces, q.filter.Labels, q.filter.Fields)
	if owner := q.filter.Owner; owner != nil {
		query.Topics = append(query.Topics, topics.OfOwner(*owner))
		selection = fmt.Appendf(selection, " owner %q", *owner)
	}
	for _, term := range q.indexed {
		selection = fmt.Appendf(selection, " %q %t %q", term.index.name, term.negated, term.value)
	}
	query.Selection = string(selection)
	return query
}

// splitTerms picks the one index term by which the watcher narrows its search, if there is one.
// The worker evaluates the others.
func (q *listQuery) splitTerms() (narrowing *indexTerm, others []indexTerm) {
	if i := slices.IndexFunc(q.indexed, func(t indexTerm) bool { return !t.negated }); i >= 0 {
		return &q.indexed[i], slices.Delete(slices.Clone(q.indexed), i, i+1)
	}
	if q.filter.Owner != nil {
		return nil, q.indexed // The watcher has its own index of owners.
	}
	return q.exactField, q.indexed
}

// serverNamespaces gives the namespaces to list from the API server, where "" stands for all. It
// leaves out those that the worker's selectors rule out, since the worker may have no rights there.
func serverNamespaces(kind protocol.Kind, scoped protocol.Filter, wanted []string) ([]string, error) {
	if !kind.Namespaced {
		return []string{""}, nil
	}
	selectors, err := document.Compile(kind.KindID, protocol.Filter{Fields: scoped.Fields})
	if err != nil {
		return nil, err
	}
	if len(wanted) == 0 {
		return []string{selectors.RequiredNamespace()}, nil
	}
	return slices.DeleteFunc(slices.Clone(wanted), func(namespace string) bool { return !selectors.MayMatchIn(namespace) }), nil
}
