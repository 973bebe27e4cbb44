package client

import (
	"context"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/cache"
)

// SecretsOfPage gives the bodies for some outlines of a resync's page, which are in order, as far as the
// cache or a list has them. The entry of a Secret that is out of the worker's scope may be "". For those
// with no entry, use SecretAfter. It lists only if at least minToList are missing.
func (c *Client) SecretsOfPage(ctx context.Context, kind protocol.Kind, outlines []document.Document, minToList int) map[protocol.Key]document.Document {
	b, found := c.scoped.secrets, make(map[protocol.Key]document.Document, len(outlines))
	filter, err := c.scoped.scope.Filter(kind)
	if err != nil {
		return nil
	}
	var missing []cache.Identity
	selectors := selectorsOf(filter.Labels, filter.Fields)
	for _, outline := range outlines {
		id := cache.Item{Doc: outline}.Identity()
		if secret := b.known(id, selectors); secret != nil && b.mayRead(ctx, id.Key) {
			found[id.Key] = secret.Doc
		} else {
			missing = append(missing, id)
		}
	}
	if len(missing) >= minToList {
		b.listPage(ctx, kind, filter, missing, found)
	}
	who := c.callers.of(ctx)
	for _, doc := range found {
		who.noteSecret(doc)
	}
	return found
}

// listPage adds the missing bodies to found. It leaves any failure for the requests for single Secrets to report.
func (b *secretBodies) listPage(ctx context.Context, kind protocol.Kind, filter protocol.Filter, missing []cache.Identity, found map[protocol.Key]document.Document) {
	request := listRequest{kind: kind.KindID, labels: filter.Labels, fields: filter.Fields}
	spansNamespaces := missing[0].Namespace != missing[len(missing)-1].Namespace
	if spansNamespaces && len(filter.Namespaces) == 0 && b.listRange(ctx, kind, request, missing, found) == nil {
		return
	}
	for len(missing) > 0 {
		request.namespace = missing[0].Namespace
		end := 1
		for end < len(missing) && missing[end].Namespace == request.namespace {
			end++
		}
		_ = b.listRange(ctx, kind, request, missing[:end], found)
		missing = missing[end:]
	}
}

// maxCursors bounds the unfinished lists that are remembered.
const maxCursors = 64

// listCursor is the continue token of a list whose pages so far end with the key after.
type listCursor struct{ after, token string }

// listRange pages through a list as far as the last of some Secrets, and adds those to found. Where it can,
// it goes on from where the last call stopped, so that a whole resync reads the list once.
func (b *secretBodies) listRange(ctx context.Context, kind protocol.Kind, request listRequest, wanted []cache.Identity, found map[protocol.Key]document.Document) error {
	first, last := wanted[0].String(), wanted[len(wanted)-1].String()
	cursor := b.takeCursor(request, first)
	listed := map[protocol.Key]*cache.Secret{}
	var version string
	for done := false; !done; {
		options := metav1.ListOptions{LabelSelector: request.labels, FieldSelector: request.fields, Limit: serverPageSize, Continue: cursor.token}
		list, err := b.fetchPage(ctx, kind, request.namespace, options)
		if isPastRecall(err) && version == "" && cursor.token != "" {
			cursor = listCursor{}
			continue
		} else if err != nil {
			return err
		}
		for _, item := range list.items {
			if cursor.after = item.Key(); cursor.after >= first {
				secret := b.cache.KeepSecret(item.Doc)
				listed[secret.Key] = secret
			}
		}
		cursor.token, version = list.next, list.version
		done = cursor.token == "" || cursor.after >= last
	}
	b.putCursor(request, cursor)
	for _, id := range wanted {
		secret := listed[id.Key]
		if secret == nil {
			secret = b.ruleOut(id, selectorsOf(request.labels, request.fields), version)
		}
		if secret != nil && secret.Identity == id {
			found[id.Key] = secret.Doc
		}
	}
	return nil
}

// takeCursor gives the zero cursor unless the list has yet to reach a key.
func (b *secretBodies) takeCursor(request listRequest, key string) listCursor {
	b.mu.Lock()
	defer b.mu.Unlock()
	cursor := b.cursors[request]
	delete(b.cursors, request)
	if cursor.after >= key {
		return listCursor{}
	}
	return cursor
}

func (b *secretBodies) putCursor(request listRequest, cursor listCursor) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.cursors) >= maxCursors {
		clear(b.cursors)
	}
	if cursor.token != "" {
		request.namespace, cursor.after = strings.Clone(request.namespace), strings.Clone(cursor.after) // They are parts of long answers.
		b.cursors[request] = cursor
	}
}
