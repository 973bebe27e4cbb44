package workers

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	indexBatchBytes = 2 << 20
	indexPostBytes  = 256 << 10
	maxIndexValue   = 256
)

type index struct {
	ref       protocol.Ref
	field     string
	prototype client.Object
	// extract is nil for an index of the value at the path that field names.
	extract client.IndexerFunc
	// name is the index's at the watcher. Another build's function may give other values.
	name string
}

type indexes struct {
	mu  sync.RWMutex
	all []*index
}

// IndexField lets Lists of a kind select by client.MatchingFields on field. The watcher keeps the
// values if some controller declares the kind; otherwise each such List reads the whole kind.
func (w *Worker) IndexField(object client.Object, field string, extract client.IndexerFunc) error {
	ref, err := w.refOf(object)
	if err == nil && (field == "" || extract == nil) {
		err = errors.New("need a field name and a function")
	}
	if err != nil {
		return fmt.Errorf("index %q: %w", field, err)
	}
	w.indexes.mu.Lock()
	defer w.indexes.mu.Unlock()
	if slices.ContainsFunc(w.indexes.all, func(known *index) bool { return known.ref == ref && known.field == field }) {
		return fmt.Errorf("index %q: %s has one of that name", field, ref)
	}
	w.indexes.all = append(w.indexes.all, &index{
		ref: ref, field: field, prototype: object, extract: extract, name: digest(w.opts.Build, w.opts.Instance, field),
	})
	return nil
}

func (x *indexes) find(kind protocol.Kind, field string) *index {
	x.mu.RLock()
	defer x.mu.RUnlock()
	for _, known := range x.all {
		if known.field == field && names(known.ref, kind) {
			return known
		}
	}
	return nil
}

// indexTerm is one requirement on an index.
type indexTerm struct {
	index   *index
	value   string
	negated bool
}

func (t indexTerm) matches(values []string) bool {
	return slices.Contains(values, t.value) != t.negated
}

// indexValue is a value as the watcher keeps it: bounded, and safe in JSON.
func indexValue(value string) string {
	if quoted := fmt.Sprintf("%+q", value); len(quoted) <= maxIndexValue {
		return quoted[1 : len(quoted)-1]
	}
	return `\#` + digest(value) + digest(value, "")
}

// indexValues gives none for an object that the function cannot handle, so that it stalls no other.
func (w *Worker) indexValues(x *index, kind protocol.Kind, doc document.Document) (values []string) {
	if x.extract == nil {
		return []string{doc.Field(x.field)}
	}
	object, err := decodeLike(doc, kind, x.prototype)
	if err == nil {
		err = guarded(func() error {
			values = x.extract(object)
			return nil
		})
	}
	if err != nil && w.throttle.Allow("index "+x.field) {
		if kind.IsSecret() {
			err = errors.New("the function failed on a Secret")
		}
		w.log.Error("an object is left out of an index", "index", x.field, "object", doc.Summary().String(), "error", err)
	}
	return values
}

// catchUpIndex evaluates the objects that changed since they were indexed, posts their values, and
// returns those that match.
func (w *Worker) catchUpIndex(ctx context.Context, term indexTerm, kind protocol.Kind, answer protocol.Answer, docs []document.Document) (matching []document.Document) {
	post, size := protocol.IndexValues{Watch: answer.Watch}, 0
	for i, doc := range docs {
		values := w.indexValues(term.index, kind, doc)
		if term.matches(values) {
			matching = append(matching, doc)
		}
		entry := protocol.IndexEntry{Key: doc.Summary().Key, Serial: answer.Unindexed[i]}
		size += len(entry.Key.Namespace) + len(entry.Key.Name) + 64
		for _, value := range values {
			entry.Values = append(entry.Values, indexValue(value))
			size += 2*len(entry.Values[len(entry.Values)-1]) + 3
		}
		if post.Entries = append(post.Entries, entry); size > indexPostBytes || i == len(docs)-1 {
			post.Index = term.index.name
			// A lost post only means that the next List evaluates these objects again.
			_, _ = bus.Request[protocol.None](ctx, w.conn, bus.SubjectIndex, post, watcherTimeout)
			post.Entries, size = nil, 0
		}
	}
	return matching
}
