package client

import (
	"context"
	"strconv"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/cache"
	"github.com/crdbus/crdbus/workers/internal/rights"
)

// This file finds the bodies that predicates and handlers see. An event's outlines name exact versions, and
// the API server can list a Secret as it was at any recent one. So whichever replica gets a routing task
// sees every body, with no watch of its own.

// SecretAfter gives the body of the version that an outline names. If that is out of reach it gives the
// current Secret, or "" if there is none.
func (c *Client) SecretAfter(ctx context.Context, kind protocol.Kind, outline document.Document) (doc document.Document, err error) {
	defer func() { c.callers.of(ctx).noteSecret(doc) }()
	b, id := c.scoped.secrets, cache.Item{Doc: outline}.Identity()
	if secret := b.known(id, ""); secret != nil && b.mayRead(ctx, id.Key) {
		return secret.Doc, nil
	}
	doc, err = b.fetchAt(ctx, kind, id.Key, protocol.ParseVersion(id.ResourceVersion))
	if isPastRecall(err) {
		doc, err = b.fetchAt(ctx, kind, id.Key, 0)
	}
	if apierrors.IsForbidden(err) {
		secret, err := b.fetch(ctx, kind, id.Key)
		if err != nil {
			return "", ctrlclient.IgnoreNotFound(err)
		}
		return secret.Doc, nil
	}
	// A reconcile may have brought a later version, which is the one that the next read will want.
	last := b.cache.LastSecret(id.Key)
	if doc != "" && (last == nil || protocol.ParseVersion(last.ResourceVersion) <= doc.Summary().Version()) {
		b.cache.KeepSecret(doc)
	}
	return doc, err
}

// SecretBefore gives the body that a Secret had until a change. before and after are the change's
// outlines, and after is "" for a deletion. It gives "" if that body is out of reach.
func (c *Client) SecretBefore(ctx context.Context, kind protocol.Kind, before, after document.Document) (doc document.Document, _ error) {
	defer func() { c.callers.of(ctx).noteSecret(doc) }()
	b, id := c.scoped.secrets, cache.Item{Doc: before}.Identity()
	if secret := b.known(id, ""); secret != nil && b.mayRead(ctx, id.Key) {
		return secret.Doc, nil
	}
	// The old version may be older than etcd's history, but the moment before the change is recent. The
	// outline of a deleted Secret has the deletion's resourceVersion, unless a list found it missing.
	own := protocol.ParseVersion(id.ResourceVersion)
	changedAt := own
	if after != "" {
		changedAt = after.Summary().Version()
	}
	for _, version := range []uint64{max(changedAt, 1) - 1, own} {
		doc, err := b.fetchAt(ctx, kind, id.Key, version)
		if apierrors.IsForbidden(err) || isPastRecall(err) {
			break
		} else if err != nil {
			return "", err
		}
		if found := doc.Summary(); found.UID == id.UID && (after == "" || found.ResourceVersion == id.ResourceVersion) {
			return doc, nil
		}
	}
	// As with an informer that missed a deletion, the last body that was seen is better than none.
	if last := b.cache.LastSecret(id.Key); after == "" && last != nil && last.UID == id.UID && b.mayRead(ctx, id.Key) {
		return last.Doc, nil
	}
	return "", nil
}

// ForgetSecret frees the body of a Secret whose deletion has been routed.
func (c *Client) ForgetSecret(outline document.Document) {
	id := cache.Item{Doc: outline}.Identity()
	if last := c.scoped.secrets.cache.LastSecret(id.Key); last != nil && last.UID == id.UID {
		c.scoped.secrets.cache.DropSecret(id.Key)
	}
}

// mayRead accepts either right, since an event's body may be fetched with either.
func (b *secretBodies) mayRead(ctx context.Context, key protocol.Key) bool {
	return b.rights.Has(ctx, rightTo(rights.List, key), rightTo(rights.Get, key))
}

// fetchAt gives a Secret as it was at a resourceVersion or, given zero, as it is. It gives "" if there was none.
func (b *secretBodies) fetchAt(ctx context.Context, kind protocol.Kind, key protocol.Key, version uint64) (document.Document, error) {
	options := metav1.ListOptions{FieldSelector: byName(key.Name)}
	if version > 0 {
		options.ResourceVersion, options.ResourceVersionMatch = strconv.FormatUint(version, 10), metav1.ResourceVersionMatchExact
	}
	list, err := b.fetchPage(ctx, kind, key.Namespace, options)
	if err != nil || len(list.items) == 0 {
		return "", err
	}
	return list.items[0].Doc, nil
}
