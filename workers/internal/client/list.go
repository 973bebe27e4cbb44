package client

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/cache"
	"github.com/crdbus/crdbus/workers/internal/objects"
)

// page is the answer to one List.
type page struct {
	items []cache.Item
	// version is the list's resourceVersion, and next its continue token.
	version, next string
	remaining     int64
}

func (r *reader) List(ctx context.Context, list ctrlclient.ObjectList, opts ...ctrlclient.ListOption) error {
	_, metadataOnly := list.(*metav1.PartialObjectMetadataList)
	acceptsOutlines := metadataOnly && slices.Contains(opts, ctrlclient.ListOption(r.secretOutlines))
	err := r.read(ctx, list, acceptsOutlines, func(read reading) error {
		var err error
		if read.goType, err = objects.ItemType(list); err != nil {
			return err
		}
		query, err := newListQuery(read, r.indexes, opts)
		if err != nil {
			return err
		}
		result, err := r.list(ctx, query)
		if err != nil {
			return err
		}
		return result.decodeInto(list, read.kind)
	})
	if _, gone := errors.AsType[*goneKindError](err); gone {
		return meta.SetList(list, nil)
	}
	return err
}

func (r *reader) list(ctx context.Context, q *listQuery) (page, error) {
	if q.selectsNothing {
		return page{}, nil
	}
	if q.serverOnly || (!q.viaWatcher && !r.admitUndeclaredList(ctx, q)) {
		return r.listFromServer(ctx, q)
	}
	if q.kind.IsSecret() {
		return r.listSecrets(ctx, q)
	}
	return r.listServed(ctx, q)
}

// listServed is for a List that is the watcher's to answer.
func (r *reader) listServed(ctx context.Context, q *listQuery) (page, error) {
	if q.unsupportedField != "" {
		if q.kind.Watch == 0 || !r.watcher.catalog.WatcherUp() {
			return r.listFromServer(ctx, q) // The record of the kind may be out of date.
		}
		return page{}, apierrors.NewBadRequest("field label not supported: " + q.unsupportedField)
	}
	matcher, err := document.Compile(q.kind.KindID, q.filter)
	if err != nil {
		return r.listFromServer(ctx, q) // The API server has the right words for a bad selector.
	}
	return r.listPatiently(ctx, q, matcher)
}

// listPatiently asks the watcher until it answers, or until waiting for it is of no more use.
func (r *reader) listPatiently(ctx context.Context, q *listQuery, matcher document.Matcher) (page, error) {
	wait := delayedRead{watcher: r.watcher, began: time.Now(), waiter: waiter{resource: q.kind.GroupResource()}}
	defer wait.end()
	if task := q.who.task; task != nil {
		wait.waiter.controller, wait.waiter.inSlot = task.task.Controller, task.task.Route == nil
		wait.permit = task.task.Permit
	}
	for {
		result, refusal, answered := r.listFromWatcher(ctx, q, matcher)
		if answered {
			r.standIns.drop(q.kind.KindID)
			return result, nil
		}
		delay := wait.diagnose(&q.kind, refusal)
		// A List of an undeclared kind is not the watcher's to answer, so it does not wait for one.
		if refusal == "" || delay == "" || !q.viaWatcher {
			return r.listFromServer(ctx, q)
		}
		overdue := wait.overdue(ctx, delay)
		// Only a task says how fresh its reads must be. No Secret is fetched or kept that nobody asked for.
		if q.who.task != nil && !q.kind.IsSecret() && delay != protocol.DelayCatchingUp {
			result, found, err := r.listFromStandIn(ctx, q, matcher, wait.began, overdue)
			if apierrors.IsForbidden(err) {
				return r.listFromServer(ctx, q) // The worker may have the right to this narrower list.
			} else if found || err != nil {
				return result, err
			}
		} else if overdue {
			return r.listFromServer(ctx, q)
		}
		if err := wait.pause(ctx, delay); err != nil {
			return page{}, fmt.Errorf("waiting for the watcher to serve %s: %w", q.kind.GroupResource(), err)
		}
	}
}

func (r *reader) listFromStandIn(ctx context.Context, q *listQuery, matcher document.Matcher, askedAt time.Time, mayList bool) (_ page, found bool, _ error) {
	items, version, found, err := r.standIns.find(ctx, q, askedAt, mayList)
	if !found {
		return page{}, false, err
	}
	result := page{version: strconv.FormatUint(version, 10)}
	for _, item := range items {
		if matcher.Matches(item.Doc) {
			result.items = append(result.items, item)
		}
	}
	result.finishLocally(q, q.indexed)
	return result, true, nil
}

// listFromWatcher asks once, unless the cache has the answer. The delay is that of a refusal.
func (r *reader) listFromWatcher(ctx context.Context, q *listQuery, matcher document.Matcher) (result page, delay protocol.Delay, answered bool) {
	fresh, ok := r.watcher.newFreshRead(q.who, q.kind, protocol.Read{Filter: q.filter, After: q.after})
	if !ok {
		return page{}, "", false
	}
	// A page can gain an object that has not changed, so only a whole answer is cached.
	whole := q.after == "" && q.raw.Limit == 0
	if whole {
		if items, version, hit := fresh.lookUp(q.cacheQuery(matcher)); hit {
			return page{items: items, version: strconv.FormatUint(version, 10)}, "", true
		}
	}
	narrowing, others := q.splitTerms()
	fresh.needsJSON = len(others) > 0
	if narrowing != nil {
		result, delay, answered = r.listByIndex(ctx, &fresh, *narrowing, matcher)
	} else {
		// The watcher can cut the page only if the worker drops none of its objects afterwards.
		if len(others) == 0 {
			fresh.read.Limit = int(q.raw.Limit)
		}
		result, delay, answered = listPage(ctx, &fresh)
	}
	if narrowing != nil || len(others) > 0 {
		result.finishLocally(q, others)
	}
	if whole && answered {
		fresh.reading.Keep(result.items)
	}
	return result, delay, answered
}

func listPage(ctx context.Context, fresh *freshRead) (_ page, _ protocol.Delay, answered bool) {
	answer, items, answered := fresh.ask(ctx)
	result := page{items: items, version: strconv.FormatUint(answer.Version, 10)}
	if answer.Next != "" {
		result.next, result.remaining = continuePrefix+answer.Next, answer.Remaining
	}
	return result, answer.Delay, answered
}

// listByIndex gives, in no order, all the objects that match both a read's filter and an index term.
func (r *reader) listByIndex(ctx context.Context, fresh *freshRead, term indexTerm, filter document.Matcher) (_ page, _ protocol.Delay, answered bool) {
	read := &fresh.read
	read.Index, read.IndexValue, read.IndexBytes = term.index.name, storedValue(term.value), indexBatchBytes
	// A new index is built in batches, which Lists that run at once share between them.
	for lastBacklog := math.MaxInt; ; {
		answer, items, answered := fresh.ask(ctx)
		if !answered {
			return page{}, answer.Delay, false
		}
		indexed := len(items) - answer.Unindexed
		matching := r.watcher.catchUpIndex(ctx, term, fresh.kind, answer, items[indexed:])
		if answer.Backlog <= 0 {
			// The watcher applies no filter to the objects that it has no index values for.
			matching = slices.DeleteFunc(matching, func(item cache.Item) bool { return !filter.Matches(item.Doc) })
			return page{items: append(items[:indexed], matching...), version: strconv.FormatUint(answer.Version, 10)}, "", true
		}
		if answer.Backlog >= lastBacklog {
			read.IndexBytes *= 2 // Otherwise a kind that changes faster than it is indexed would never be done.
		}
		lastBacklog = answer.Backlog
	}
}

func (r *reader) listFromServer(ctx context.Context, q *listQuery) (result page, _ error) {
	namespaces, err := serverNamespaces(q.kind, q.scoped, q.filter.Namespaces)
	if err != nil {
		return page{}, err
	}
	options := q.raw
	options.LabelSelector, options.FieldSelector = q.filter.Labels, q.filter.Fields
	// The API server can cut the page only if its one answer is the whole result.
	pagedLocally := q.filter.Owner != nil || len(q.indexed) > 0 || q.after != "" || len(namespaces) > 1
	if pagedLocally {
		options.Limit = 0
	}
	whole := r.lists != nil && options.Limit == 0 && options.ResourceVersion == "" && options.Continue == ""
	for _, namespace := range namespaces {
		if whole {
			list, err := r.lists.list(ctx, q.kind, namespace, q.filter)
			if err != nil {
				return page{}, err
			}
			result.items, result.version = append(result.items, list.items...), list.version
			continue
		}
		list, err := fetch(ctx, r.api.getRequest(q.kind, namespace, &options))
		if err != nil {
			return page{}, err
		}
		result.add(list)
	}
	if owner := q.filter.Owner; owner != nil {
		result.items = slices.DeleteFunc(result.items, func(item cache.Item) bool { return item.Doc.Summary().Owner.UID != *owner })
	}
	if pagedLocally {
		result.finishLocally(q, q.indexed)
	}
	if q.kind.IsSecret() {
		for _, item := range result.items {
			q.who.noteSecret(item.Doc)
		}
	}
	return result, nil
}

// add takes the items and the metadata of the API server's answer.
func (p *page) add(list document.Document) {
	gjson.Parse(string(list)).ForEach(func(name, value gjson.Result) bool {
		switch name.Str {
		case "metadata":
			// These end up in the user's list, and would keep the whole answer in memory unless copied.
			p.version = strings.Clone(value.Get("resourceVersion").String())
			p.next = strings.Clone(value.Get("continue").String())
			p.remaining = value.Get("remainingItemCount").Int()
		case "items":
			for _, item := range value.Array() {
				p.items = append(p.items, cache.Item{Doc: document.Document(item.Raw)})
			}
		}
		return true
	})
}

// finishLocally turns a superset of the answer into the answer: it applies index terms, sorts by
// key, and cuts the page.
func (p *page) finishLocally(q *listQuery, terms []indexTerm) {
	byKey := make(map[string]cache.Item, len(p.items))
	keys := make([]string, 0, len(p.items))
	for _, item := range p.items {
		rejects := func(t indexTerm) bool { return !t.matches(t.index.values(q.kind, item.Doc)) }
		if key := item.Key(); key > q.after && !slices.ContainsFunc(terms, rejects) {
			byKey[key] = item
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	if limit := int(q.raw.Limit); limit > 0 && len(keys) > limit {
		keys = keys[:limit]
		p.next = continuePrefix + keys[limit-1]
	}
	p.items = p.items[:0]
	for _, key := range keys {
		p.items = append(p.items, byKey[key])
	}
}

func (p *page) decodeInto(list ctrlclient.ObjectList, kind protocol.Kind) error {
	fill := func(i int, item runtime.Object) error { return p.items[i].Into(item, kind) }
	if err := objects.FillItems(list, len(p.items), fill); err != nil {
		return err
	}
	list.SetResourceVersion(p.version)
	list.SetContinue(p.next)
	list.SetRemainingItemCount(nil)
	if p.remaining > 0 {
		list.SetRemainingItemCount(new(p.remaining))
	}
	return nil
}
