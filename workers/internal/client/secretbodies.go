package client

import (
	"context"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/cache"
	"github.com/crdbus/crdbus/workers/internal/rights"
)

// secretBodies supplies what the watcher lacks of a Secret. The watcher's outline says which version a
// caller must see. Its body comes from the cache while the worker has the right to read it, and otherwise
// from the API server. It is safe for concurrent use.
type secretBodies struct {
	api    *apiServer
	cache  *cache.Cache
	rights *rights.Rights

	mu sync.Mutex
	// cursors has where each list that a resync has left unfinished goes on.
	cursors map[listRequest]listCursor
}

func newSecretBodies(opts Options, api *apiServer, secretRights *rights.Rights) *secretBodies {
	return &secretBodies{api: api, cache: opts.Cache, rights: secretRights, cursors: map[listRequest]listCursor{}}
}

func rightTo(verb rights.Verb, key protocol.Key) rights.Right {
	return rights.Right{Verb: verb, Namespace: key.Namespace, Name: key.Name}
}

// rightToList gives the right that a list needs. The API server lets a rule with resourceNames allow a
// list that selects one name.
func rightToList(namespace, fieldSelector string) rights.Right {
	right := rights.Right{Verb: rights.List, Namespace: namespace}
	if fieldSelector == "" {
		return right
	}
	if selector, err := fields.ParseSelector(fieldSelector); err == nil {
		right.Name, _ = selector.RequiresExactMatch(document.NameField)
	}
	return right
}

// known gives nil unless the cache has a version's body, or knows that a field selector rejects it.
func (b *secretBodies) known(id cache.Identity, fieldSelector string) *cache.Secret {
	if secret := b.cache.Secret(id); secret != nil && (secret.Doc != "" || slices.Contains(secret.RuledOutBy, fieldSelector)) {
		return secret
	}
	return nil
}

// get gives the version that an outline names, or a later one.
func (b *secretBodies) get(ctx context.Context, kind protocol.Kind, id cache.Identity) (*cache.Secret, error) {
	if secret := b.known(id, ""); secret != nil && b.rights.Has(ctx, rightTo(rights.Get, id.Key)) {
		return secret, nil
	}
	return b.fetch(ctx, kind, id.Key)
}

// fetch gets a Secret from the API server, and keeps it.
func (b *secretBodies) fetch(ctx context.Context, kind protocol.Kind, key protocol.Key) (*cache.Secret, error) {
	began := time.Now()
	doc, err := fetch(ctx, b.api.getRequest(kind, key.Namespace, &metav1.GetOptions{}).Name(key.Name))
	if apierrors.IsNotFound(err) {
		b.cache.DropSecret(key)
	}
	if err != nil {
		return nil, err
	}
	b.rights.Prove(rightTo(rights.Get, key), began)
	return b.cache.KeepSecret(doc), nil
}

// fetchPage makes one list request, and keeps nothing.
func (b *secretBodies) fetchPage(ctx context.Context, kind protocol.Kind, namespace string, options metav1.ListOptions) (result page, _ error) {
	began := time.Now()
	list, err := fetch(ctx, b.api.getRequest(kind, namespace, &options))
	if err != nil {
		return page{}, err
	}
	b.rights.Prove(rightToList(namespace, options.FieldSelector), began)
	result.add(list)
	return result, nil
}

// ruleOut is for a version that a list with a field selector did not show, although its outline matches.
// It gives nil if that proves nothing, as when the list is older than the version.
func (b *secretBodies) ruleOut(id cache.Identity, fieldSelector, listVersion string) *cache.Secret {
	if fieldSelector == "" || protocol.ParseVersion(id.ResourceVersion) > protocol.ParseVersion(listVersion) {
		return nil
	}
	return b.cache.RuleOutSecret(id, fieldSelector)
}

// isPastRecall reports whether an error says that the API server no longer has a resourceVersion:
// etcd has compacted it, or has been restored to an earlier one.
func isPastRecall(err error) bool {
	return apierrors.IsResourceExpired(err) || apierrors.IsGone(err) || apierrors.HasStatusCause(err, metav1.CauseTypeResourceVersionTooLarge)
}
