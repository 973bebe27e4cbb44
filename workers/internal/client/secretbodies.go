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

// proveList takes a list that the API server allowed. An authorizer may allow a list only for its
// selectors, so one that has any but a name proves no right.
func (b *secretBodies) proveList(namespace, labelSelector, fieldSelector string, began time.Time) {
	right := rightToList(namespace, fieldSelector)
	if labelSelector == "" && (fieldSelector == "" || (right.Name != "" && fieldSelector == byName(right.Name))) {
		b.rights.Prove(right, began)
	}
}

func byName(name string) string {
	return fields.OneTermEqualSelector(document.NameField, name).String()
}

// selectorsOf names a list that may rule Secrets out, and gives "" for one that selects by no field. The
// labels are part of the name, because the list may leave out a Secret whose labels have just changed.
func selectorsOf(labelSelector, fieldSelector string) string {
	if fieldSelector == "" {
		return ""
	}
	return labelSelector + "\n" + fieldSelector
}

// known gives nil unless the cache has a version's body, or knows that a list with some selectors leaves it out.
func (b *secretBodies) known(id cache.Identity, selectors string) *cache.Secret {
	if secret := b.cache.Secret(id); secret != nil && (secret.Doc != "" || slices.Contains(secret.RuledOutBy, selectors)) {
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
	b.proveList(namespace, options.LabelSelector, options.FieldSelector, began)
	result.add(list)
	return result, nil
}

// ruleOut is for a version that a list with a field selector did not show, although its outline matches.
// It gives nil if that proves nothing, as when the list is older than the version.
func (b *secretBodies) ruleOut(id cache.Identity, selectors, listVersion string) *cache.Secret {
	if selectors == "" || protocol.ParseVersion(id.ResourceVersion) > protocol.ParseVersion(listVersion) {
		return nil
	}
	return b.cache.RuleOutSecret(id, selectors)
}

// isPastRecall reports whether an error says that the API server no longer has a resourceVersion:
// etcd has compacted it, or has been restored to an earlier one.
func isPastRecall(err error) bool {
	return apierrors.IsResourceExpired(err) || apierrors.IsGone(err) || apierrors.HasStatusCause(err, metav1.CauseTypeResourceVersionTooLarge)
}
