package workers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/selection"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

// continuePrefix marks our continue tokens, which hold the last key. Unlike the API server's they
// pin no snapshot, and never expire.
const continuePrefix = "crdbus:"

// ControlledBy lists only the objects whose controlling owner has a UID or, given "", that have
// none. It needs no IndexField. Other clients ignore it.
func ControlledBy(owner types.UID) client.ListOption { return controlledBy(owner) }

type controlledBy types.UID

func (controlledBy) ApplyToList(*client.ListOptions) {}

// listQuery is a List's options, sorted by who can evaluate them.
type listQuery struct {
	kind protocol.Kind
	protocol.Filter
	indexed []indexTerm
	// exact is a term of Fields by which the watcher can keep an index of its own.
	exact *indexTerm
	// unsupported is a field that the kind's CRD does not let selectors use.
	unsupported string
	nothing     bool
	// serverOnly is set by options that only the API server can answer.
	serverOnly bool
	raw        metav1.ListOptions
	after      string
}

type listResult struct {
	docs          []document.Document
	version, next string
	remaining     int64
}

func (r reader) List(ctx context.Context, list client.ObjectList, opts ...client.ListOption) error {
	_, metadataOnly := list.(*metav1.PartialObjectMetadataList)
	r.outlines = metadataOnly && slices.Contains(opts, client.ListOption(SecretOutlines{}))
	err := r.read(ctx, list, func(s *session, kind protocol.Kind) error {
		query, err := r.newListQuery(kind, opts)
		if err != nil {
			return err
		}
		switch {
		case query.nothing:
			return fill(list, kind, listResult{})
		case query.unsupported != "" && !query.serverOnly && r.usesWatcher(s, kind):
			return apierrors.NewBadRequest("field label not supported: " + query.unsupported)
		}
		result, ok := r.listFromWatcher(ctx, s, query)
		if !ok {
			if result, err = r.listFromServer(ctx, s, query); err != nil {
				return err
			}
		}
		return fill(list, kind, result)
	})
	if _, gone := errors.AsType[*goneKindError](err); gone {
		return meta.SetList(list, nil)
	}
	return err
}

func (r reader) newListQuery(kind protocol.Kind, opts []client.ListOption) (*listQuery, error) {
	options := (&client.ListOptions{}).ApplyOptions(opts)
	q := &listQuery{kind: kind, Filter: r.filter(kind), nothing: selectsNothing(options.LabelSelector, options.FieldSelector)}
	for _, opt := range opts {
		if owner, ok := opt.(controlledBy); ok {
			q.Owner = (*types.UID)(&owner)
		}
	}
	if options.Raw != nil {
		q.raw = *options.Raw
		q.serverOnly = q.raw.ResourceVersion+q.raw.LabelSelector+q.raw.FieldSelector != ""
	}
	q.raw.Limit, q.raw.Continue = options.Limit, options.Continue
	if after, ours := strings.CutPrefix(options.Continue, continuePrefix); ours {
		q.after, q.raw.Continue = after, ""
	}
	q.serverOnly = q.serverOnly || q.raw.Continue != ""
	if kind.Namespaced && options.Namespace != "" {
		if err := narrow(&q.Filter, options.Namespace); err != nil {
			return nil, err
		}
		if problems := rest.IsValidPathSegmentName(options.Namespace); len(problems) > 0 {
			return nil, fmt.Errorf("invalid namespace %q: %v", options.Namespace, problems)
		}
	}
	if options.LabelSelector != nil {
		var err error
		if q.raw.LabelSelector, err = labelText(options.LabelSelector); err != nil {
			return nil, err
		}
	}
	q.Labels = joinTerms(q.Labels, q.raw.LabelSelector)
	if options.FieldSelector == nil {
		q.Fields = joinTerms(q.Fields, q.raw.FieldSelector)
		return q, nil
	}
	for _, requirement := range options.FieldSelector.Requirements() {
		if index := r.worker.indexes.find(kind, requirement.Field); index != nil && !r.uncached {
			q.indexed = append(q.indexed, indexTerm{index, requirement.Value, requirement.Operator == selection.NotEquals})
			continue
		}
		q.Fields = joinTerms(q.Fields, fieldText(requirement))
		switch selects := watcherSelects(kind, requirement.Field); {
		case !selects && kind.UID == "":
			q.serverOnly = true
		case !selects:
			q.unsupported = cmp.Or(q.unsupported, requirement.Field)
		case q.exact == nil && requirement.Operator != selection.NotEquals && requirement.Field != "metadata.namespace":
			q.exact = &indexTerm{index: &index{field: requirement.Field, name: "field " + requirement.Field}, value: requirement.Value}
		}
	}
	return q, nil
}

func (r reader) listFromWatcher(ctx context.Context, s *session, q *listQuery) (result listResult, ok bool) {
	matcher, err := document.Compile(q.Filter)
	if q.serverOnly || q.unsupported != "" || err != nil {
		return result, false
	}
	read, unchecked := protocol.Read{Filter: q.Filter, After: q.after}, q.indexed
	var narrowing indexTerm
	if i := slices.IndexFunc(q.indexed, func(t indexTerm) bool { return !t.negated }); i >= 0 {
		narrowing, unchecked = q.indexed[i], slices.Delete(slices.Clone(q.indexed), i, i+1)
	} else if q.exact != nil && q.Owner == nil {
		narrowing = *q.exact
	}
	whole := narrowing.index == nil && len(unchecked) == 0
	if narrowing.index != nil {
		read.Index, read.IndexValue, read.IndexBytes = narrowing.index.name, indexValue(narrowing.value), indexBatchBytes
	} else if whole {
		read.Limit = int(q.raw.Limit)
	}
	answer, docs, ok := r.askWatcher(ctx, s, q.kind, read)
	// A new index is built in batches, which Lists that run at once share between them.
	for backlog := math.MaxInt; ok && answer.Backlog > 0; answer, docs, ok = r.askWatcher(ctx, s, q.kind, read) {
		r.worker.catchUpIndex(ctx, narrowing, q.kind, answer, docs)
		if answer.Backlog >= backlog {
			read.IndexBytes *= 2 // or a kind that changes faster would keep this going for ever
		}
		backlog = answer.Backlog
	}
	if !ok {
		return result, false
	}
	result.version = strconv.FormatUint(answer.Version, 10)
	if whole {
		if result.docs = docs; answer.Next != "" {
			result.next, result.remaining = continuePrefix+answer.Next, answer.Remaining
		}
		return result, true
	}
	split := len(docs) - len(answer.Unindexed)
	result.docs = docs[:split:split]
	for _, doc := range r.worker.catchUpIndex(ctx, narrowing, q.kind, answer, docs[split:]) {
		if matcher.Matches(doc) {
			result.docs = append(result.docs, doc)
		}
	}
	r.finishLocally(&result, q, unchecked)
	return result, true
}

func (r reader) listFromServer(ctx context.Context, s *session, q *listQuery) (result listResult, err error) {
	options, namespaces := q.raw, q.Namespaces
	options.LabelSelector, options.FieldSelector = q.Labels, q.Fields
	local := q.Owner != nil || len(q.indexed) > 0 || q.after != "" || len(namespaces) > 1
	if local {
		options.Limit = 0
	}
	if len(namespaces) == 0 {
		namespaces = []string{""}
	}
	for _, namespace := range namespaces {
		list, err := fetch(ctx, r.worker.api.get(q.kind, namespace).SpecificallyVersionedParams(&options, metav1.ParameterCodec, metav1.SchemeGroupVersion))
		if err != nil {
			return result, err
		}
		gjson.Parse(string(list)).ForEach(func(name, value gjson.Result) bool {
			switch name.Str {
			case "metadata":
				result.version, result.next = value.Get("resourceVersion").String(), value.Get("continue").String()
				result.remaining = value.Get("remainingItemCount").Int()
			case "items":
				for _, item := range value.Array() {
					if doc := document.Document(item.Raw); q.Owner == nil || doc.Summary().Owner.UID == *q.Owner {
						result.docs = append(result.docs, doc)
					}
				}
			}
			return true
		})
	}
	if local {
		r.finishLocally(&result, q, q.indexed)
	}
	if q.kind.IsSecret() {
		for _, doc := range result.docs {
			s.noteSecret(doc)
		}
	}
	result.version, result.next = strings.Clone(result.version), strings.Clone(result.next)
	return result, nil
}

// finishLocally applies index terms, then the order and the page, to a superset of the answer.
func (r reader) finishLocally(result *listResult, q *listQuery, terms []indexTerm) {
	byKey := make(map[string]document.Document, len(result.docs))
	keys := make([]string, 0, len(result.docs))
	for _, doc := range result.docs {
		rejects := func(t indexTerm) bool { return !t.matches(r.worker.indexValues(t.index, q.kind, doc)) }
		if key := doc.Summary().String(); key > q.after && !slices.ContainsFunc(terms, rejects) {
			byKey[key], keys = doc, append(keys, key)
		}
	}
	slices.Sort(keys)
	if limit := int(q.raw.Limit); limit > 0 && len(keys) > limit {
		keys, result.next = keys[:limit], continuePrefix+keys[limit-1]
	}
	result.docs = result.docs[:0]
	for _, key := range keys {
		result.docs = append(result.docs, byKey[key])
	}
}

// fill fails on an object that does not decode. Leaving it out could make a reconciler prune.
func fill(list client.ObjectList, kind protocol.Kind, result listResult) error {
	itemsPointer, err := meta.GetItemsPtr(list)
	if err != nil {
		return err
	}
	field := reflect.ValueOf(itemsPointer).Elem()
	items := reflect.MakeSlice(field.Type(), len(result.docs), len(result.docs))
	for i, doc := range result.docs {
		item := items.Index(i)
		if item.Kind() == reflect.Pointer {
			item.Set(reflect.New(item.Type().Elem()))
			item = item.Elem()
		}
		if err := decode(doc, kind, item.Addr().Interface().(runtime.Object)); err != nil {
			return err
		}
	}
	field.Set(items)
	list.SetResourceVersion(result.version)
	list.SetContinue(result.next)
	if list.SetRemainingItemCount(nil); result.remaining > 0 {
		list.SetRemainingItemCount(&result.remaining)
	}
	return nil
}
