package client

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/cache"
	"github.com/crdbus/crdbus/workers/internal/objects"
)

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
