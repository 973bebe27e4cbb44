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
	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/objects"
)

// page is the answer to one List.
type page struct {
	docs []document.Document
	// version is the list's resourceVersion, and next its continue token.
	version, next string
	remaining     int64
}

func (r *reader) List(ctx context.Context, list ctrlclient.ObjectList, opts ...ctrlclient.ListOption) error {
	_, metadataOnly := list.(*metav1.PartialObjectMetadataList)
	acceptsOutlines := metadataOnly && slices.Contains(opts, ctrlclient.ListOption(r.secretOutlines))
	err := r.read(ctx, list, acceptsOutlines, func(read reading) error {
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
	if !q.viaWatcher || q.serverOnly {
		return r.listFromServer(ctx, q)
	}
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
		if refusal == "" || delay == "" {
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
	docs, version, found, err := r.standIns.find(ctx, q, askedAt, mayList)
	if !found {
		return page{}, false, err
	}
	result := page{version: strconv.FormatUint(version, 10)}
	for _, doc := range docs {
		if matcher.Matches(doc) {
			result.docs = append(result.docs, doc)
		}
	}
	result.finishLocally(q, q.indexed)
	return result, true, nil
}

// listFromWatcher asks once. The delay is that of a refusal.
func (r *reader) listFromWatcher(ctx context.Context, q *listQuery, matcher document.Matcher) (_ page, _ protocol.Delay, answered bool) {
	read := protocol.Read{Filter: q.filter, After: q.after}
	narrowing, others := q.splitTerms()
	if narrowing != nil {
		result, delay, answered := r.listByIndex(ctx, q, read, *narrowing, matcher)
		result.finishLocally(q, others)
		return result, delay, answered
	}
	// The watcher can cut the page only if the worker drops none of its objects afterwards.
	if len(others) == 0 {
		read.Limit = int(q.raw.Limit)
	}
	answer, docs, answered := r.watcher.readFresh(ctx, q.who, q.kind, read)
	result := page{docs: docs, version: strconv.FormatUint(answer.Version, 10)}
	if len(others) > 0 {
		result.finishLocally(q, others)
	} else if answer.Next != "" {
		result.next, result.remaining = continuePrefix+answer.Next, answer.Remaining
	}
	return result, answer.Delay, answered
}

// listByIndex gives, in no order, all the objects that match both a read's filter and an index term.
func (r *reader) listByIndex(ctx context.Context, q *listQuery, read protocol.Read, term indexTerm, filter document.Matcher) (_ page, _ protocol.Delay, answered bool) {
	read.Index, read.IndexValue, read.IndexBytes = term.index.name, storedValue(term.value), indexBatchBytes
	// A new index is built in batches, which Lists that run at once share between them.
	for lastBacklog := math.MaxInt; ; {
		answer, docs, answered := r.watcher.readFresh(ctx, q.who, q.kind, read)
		if !answered {
			return page{}, answer.Delay, false
		}
		indexed := len(docs) - len(answer.Unindexed)
		matching := r.watcher.catchUpIndex(ctx, term, q.kind, answer, docs[indexed:])
		if answer.Backlog <= 0 {
			// The watcher applies no filter to the objects that it has no index values for.
			matching = slices.DeleteFunc(matching, func(doc document.Document) bool { return !filter.Matches(doc) })
			return page{docs: append(docs[:indexed], matching...), version: strconv.FormatUint(answer.Version, 10)}, "", true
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
			result.docs, result.version = append(result.docs, list.docs...), list.version
			continue
		}
		list, err := fetch(ctx, r.api.getRequest(q.kind, namespace, &options))
		if err != nil {
			return page{}, err
		}
		result.add(list)
	}
	if owner := q.filter.Owner; owner != nil {
		result.docs = slices.DeleteFunc(result.docs, func(doc document.Document) bool { return doc.Summary().Owner.UID != *owner })
	}
	if pagedLocally {
		result.finishLocally(q, q.indexed)
	}
	if q.kind.IsSecret() {
		for _, doc := range result.docs {
			q.who.noteSecret(doc)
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
				p.docs = append(p.docs, document.Document(item.Raw))
			}
		}
		return true
	})
}

// finishLocally turns a superset of the answer into the answer: it applies index terms, sorts by
// key, and cuts the page.
func (p *page) finishLocally(q *listQuery, terms []indexTerm) {
	byKey := make(map[string]document.Document, len(p.docs))
	keys := make([]string, 0, len(p.docs))
	for _, doc := range p.docs {
		rejects := func(t indexTerm) bool { return !t.matches(t.index.values(q.kind, doc)) }
		if key := doc.Summary().String(); key > q.after && !slices.ContainsFunc(terms, rejects) {
			byKey[key] = doc
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	if limit := int(q.raw.Limit); limit > 0 && len(keys) > limit {
		keys = keys[:limit]
		p.next = continuePrefix + keys[limit-1]
	}
	p.docs = p.docs[:0]
	for _, key := range keys {
		p.docs = append(p.docs, byKey[key])
	}
}

func (p *page) decodeInto(list ctrlclient.ObjectList, kind protocol.Kind) error {
	if err := objects.DecodeItems(p.docs, kind, list); err != nil {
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
