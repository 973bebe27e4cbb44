package client

import (
	"context"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/cache"
)

// maxSecretGets is how many bodies a List gets one by one, rather than list them all again.
const maxSecretGets = 8

// listSecrets lists the outlines as any other objects, and adds the bodies.
func (r *reader) listSecrets(ctx context.Context, q *listQuery) (page, error) {
	ofOutlines := *q
	ofOutlines.goType, ofOutlines.indexed = outlineType, nil
	outlineFields, terms, err := splitFields(q.kind, q.filter.Fields)
	if err != nil {
		return r.listFromServer(ctx, q) // The API server has the right words for a bad selector.
	}
	ofOutlines.filter.Fields, terms = outlineFields, append(terms, q.indexed...)
	if q.acceptsOutlines && len(terms) == 0 {
		return r.listServed(ctx, &ofOutlines)
	}
	// The watcher can cut the page only if the worker drops none of its objects afterwards.
	if len(terms) > 0 {
		ofOutlines.raw.Limit = 0
	}
	result, err := r.listServed(ctx, &ofOutlines)
	if err != nil {
		return page{}, err
	}
	bodies, err := r.bodiesOf(ctx, q, result.items)
	if err != nil {
		return page{}, err
	}
	result.items = make([]cache.Item, 0, len(bodies))
	docs := make([]document.Document, 0, len(bodies))
	for _, secret := range bodies {
		if secret != nil && r.secrets.matches(q.kind, secret, terms) {
			result.items, docs = append(result.items, r.secrets.cache.SecretItem(secret, q.kind, q.goType)), append(docs, secret.Doc)
		}
	}
	if len(bodies) > 0 {
		q.who.noteSecret(docs...)
	}
	if len(terms) > 0 && q.raw.Limit > 0 {
		result.finishLocally(q, nil)
	}
	return result, nil
}

// bodiesOf gives a body for each of a List's outlines, or nil if the Secret has since left the answer.
func (r *reader) bodiesOf(ctx context.Context, q *listQuery, outlines []cache.Item) ([]*cache.Secret, error) {
	namespaces, err := serverNamespaces(q.kind, q.scoped, q.filter.Namespaces)
	if err != nil || len(outlines) == 0 {
		return nil, err
	}
	bodies, missing := make([]*cache.Secret, len(outlines)), map[int]cache.Identity{}
	if outlines[0].Serial == 0 { // The API server has answered in the watcher's place, with whole Secrets.
		for i, whole := range outlines {
			bodies[i] = r.secrets.cache.KeepSecret(whole.Doc)
		}
		return bodies, nil
	}
	selectors := selectorsOf(q.filter.Labels, q.filter.Fields)
	for i, outline := range outlines {
		id := outline.Identity()
		if bodies[i] = r.secrets.known(id, selectors); bodies[i] == nil {
			missing[i] = id
		}
	}
	// The API server cannot select by owner or by our pages, so its list may be far longer than the answer.
	sparesList := len(missing) < len(outlines) || q.filter.Owner != nil || q.raw.Limit > 0
	lacksRight := func(namespace string) bool {
		return !r.secrets.rights.Has(ctx, rightToList(namespace, q.filter.Fields))
	}
	if sparesList && slices.ContainsFunc(namespaces, lacksRight) {
		// Only a list request can show whether the worker may have this answer.
		sparesList = false
		for i, outline := range outlines {
			bodies[i], missing[i] = nil, outline.Identity()
		}
	}
	if paged := q.raw.Limit > 0 || q.after != ""; paged && sparesList && len(missing) > maxSecretGets {
		r.pageBodies(ctx, q, missing, bodies)
	}
	if len(missing) == 0 {
		return bodies, nil
	}
	matcher, err := document.Compile(q.kind.KindID, q.filter)
	if err != nil {
		return nil, err
	}
	if sparesList && len(missing) <= maxSecretGets {
		if err := r.getBodies(ctx, q.kind, matcher, missing, bodies); !apierrors.IsForbidden(err) {
			return bodies, err
		}
	}
	return bodies, r.listBodies(ctx, q, namespaces, matcher, missing, bodies)
}

// pageBodies fills in what it can of one page's missing bodies, and removes those from missing. Unlike
// listBodies it goes on from the last page, so that a paged List of a large kind reads each Secret once.
func (r *reader) pageBodies(ctx context.Context, q *listQuery, missing map[int]cache.Identity, bodies []*cache.Secret) {
	var inOrder []cache.Identity
	for i := range bodies {
		if id, ok := missing[i]; ok {
			inOrder = append(inOrder, id)
		}
	}
	found := map[protocol.Key]document.Document{}
	r.secrets.listPage(ctx, q.kind, q.filter, inOrder, found)
	for i, id := range missing {
		doc, ok := found[id.Key]
		if ok {
			delete(missing, i)
		}
		if doc != "" {
			bodies[i] = r.secrets.cache.KeepSecret(doc)
		}
	}
}

// getBodies fills in the missing bodies with a request for each.
func (r *reader) getBodies(ctx context.Context, kind protocol.Kind, matcher document.Matcher, missing map[int]cache.Identity, bodies []*cache.Secret) error {
	for i, id := range missing {
		secret, err := r.secrets.fetch(ctx, kind, id.Key)
		if ctrlclient.IgnoreNotFound(err) != nil {
			return err
		}
		if err == nil && matcher.Matches(secret.Doc) {
			bodies[i] = secret
		}
	}
	return nil
}

// listBodies fills in the missing bodies with a list of each namespace.
func (r *reader) listBodies(ctx context.Context, q *listQuery, namespaces []string, matcher document.Matcher, missing map[int]cache.Identity, bodies []*cache.Secret) error {
	for _, namespace := range namespaces {
		inNamespace := func(id cache.Identity) bool { return namespace == "" || id.Namespace == namespace }
		began := time.Now()
		list, err := r.lists.list(ctx, q.kind, namespace, q.filter)
		if err != nil {
			return err
		}
		r.secrets.proveList(namespace, q.filter.Labels, q.filter.Fields, began)
		listed := make(map[protocol.Key]*cache.Secret, len(list.items))
		for _, item := range list.items {
			secret := r.secrets.cache.KeepSecret(item.Doc)
			listed[secret.Key] = secret
		}
		for i, id := range missing {
			if secret := listed[id.Key]; secret != nil && matcher.Matches(secret.Doc) {
				bodies[i] = secret
			} else if secret == nil && inNamespace(id) {
				r.secrets.ruleOut(id, selectorsOf(q.filter.Labels, q.filter.Fields), list.version)
			}
		}
	}
	return nil
}
