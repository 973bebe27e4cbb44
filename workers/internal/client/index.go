package client

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"

	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/cache"
	"github.com/crdbus/crdbus/workers/internal/digest"
	"github.com/crdbus/crdbus/workers/internal/objects"
	"github.com/crdbus/crdbus/workers/internal/panics"
)

const (
	// indexBatchBytes is how much of the objects that have no index values yet one answer brings.
	indexBatchBytes = 2 << 20
	// indexPostBytes keeps a post of index values under the bus's payload limit.
	indexPostBytes = 256 << 10
	// maxIndexValue is the length above which the watcher keeps a value's digest instead.
	maxIndexValue = 256
)

// index is a function from objects to values. Workers run it, and the watcher keeps the values.
type index struct {
	// name is the one that the watcher keeps the values under.
	name   string
	values func(protocol.Kind, document.Document) []string
}

// fieldIndex indexes by a field that the API server can select by. Every worker computes the same
// values for it, so all share one name.
func fieldIndex(field string) *index {
	return &index{name: "field " + field, values: func(kind protocol.Kind, doc document.Document) []string {
		return []string{doc.SelectorValue(kind.KindID, field)}
	}}
}

// indexes holds the user's indexes.
type indexes struct {
	build, instance string
	log             *slog.Logger
	shouldLog       func(string) bool

	mu  sync.RWMutex
	all []userIndex
}

type userIndex struct {
	*index
	ref   protocol.Ref
	field string
}

// IndexField lets Lists of a kind select by the values that extract gives, under the name field.
func (c *Client) IndexField(object ctrlclient.Object, field string, extract ctrlclient.IndexerFunc) error {
	ref, err := objects.RefOf(c.scheme, object)
	if err == nil {
		err = c.indexes.add(ref, object, field, extract)
	}
	if err != nil {
		return fmt.Errorf("index %q: %w", field, err)
	}
	return nil
}

func (x *indexes) add(ref protocol.Ref, prototype ctrlclient.Object, field string, extract ctrlclient.IndexerFunc) error {
	if field == "" || extract == nil {
		return errors.New("need a field name and a function")
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	if slices.ContainsFunc(x.all, func(known userIndex) bool { return known.ref == ref && known.field == field }) {
		return fmt.Errorf("%s has one of that name", ref)
	}
	// An object that the function cannot handle gets no values, so that it stalls no List of the others.
	values := func(kind protocol.Kind, doc document.Document) (values []string) {
		err := panics.Catch(func() error {
			object, err := objects.DecodeLike(doc, kind, prototype)
			if err == nil {
				values = extract(object)
			}
			return err
		})
		if err != nil {
			x.logLeftOut(field, kind, doc, err)
		}
		return values
	}
	// The name includes the build, because another build's function may give other values.
	x.all = append(x.all, userIndex{&index{digest.Of(x.build, x.instance, field), values}, ref, field})
	return nil
}

func (x *indexes) logLeftOut(field string, kind protocol.Kind, doc document.Document, err error) {
	if !x.shouldLog("index " + field) {
		return
	}
	if kind.IsSecret() {
		err = errors.New("the function failed on a Secret")
	}
	x.log.Error("an object is left out of an index", "index", field, "object", doc.Summary().String(), "error", err)
}

// find gives nil if the user has no such index.
func (x *indexes) find(kind protocol.Kind, field string) *index {
	x.mu.RLock()
	defer x.mu.RUnlock()
	for _, known := range x.all {
		if known.field == field && kind.Is(known.ref) {
			return known.index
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

// storedValue is an index value as the watcher keeps it: bounded, and safe in JSON.
func storedValue(value string) string {
	if quoted := fmt.Sprintf("%+q", value); len(quoted) <= maxIndexValue {
		return quoted[1 : len(quoted)-1]
	}
	// No quoted value starts like this, and two digests make a collision as good as impossible.
	return `\#` + digest.Of(value) + digest.Of(value, "")
}

// catchUpIndex evaluates the objects that an answer lists as unindexed, posts their values, and
// returns those that match the term.
func (w *watcherSource) catchUpIndex(ctx context.Context, term indexTerm, kind protocol.Kind, answer protocol.Answer, unindexed []cache.Item) (matching []cache.Item) {
	const entryOverhead, valueOverhead = 128, 3 // These are the bytes that JSON puts around them, with the checksum.
	var entries []protocol.IndexEntry
	size := 0
	for i, item := range unindexed {
		values := term.index.values(kind, item.Doc)
		if term.matches(values) {
			matching = append(matching, item)
		}
		summary := item.Doc.Summary()
		entry := protocol.IndexEntry{Key: summary.Key, ResourceVersion: summary.ResourceVersion, Checksum: item.Doc.Checksum()}
		size += len(entry.Key.Namespace) + len(entry.Key.Name) + len(entry.ResourceVersion) + entryOverhead
		for _, value := range values {
			stored := storedValue(value)
			entry.Values = append(entry.Values, stored)
			size += 2*len(stored) + valueOverhead // JSON may escape every byte.
		}
		entries = append(entries, entry)
		if size > indexPostBytes || i == len(unindexed)-1 {
			// A lost post only means that the next List evaluates these objects again.
			_ = w.watcher.PostIndex(ctx, protocol.IndexValues{Watch: answer.Watch, Kind: kind.KindID, UID: kind.UID, Index: term.index.name, Entries: entries})
			entries, size = nil, 0
		}
	}
	return matching
}
