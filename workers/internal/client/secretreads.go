package client

import (
	"context"
	"reflect"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/selection"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/cache"
	"github.com/crdbus/crdbus/workers/internal/scope"
)

// outlineType is what the cache keeps the watcher's copy of a Secret in.
var outlineType = reflect.TypeFor[metav1.PartialObjectMetadata]()

// splitFields divides a field selector into the part that a Secret's outline decides, and the terms that need its body.
func splitFields(kind protocol.Kind, selector string) (ofOutline string, ofBody []indexTerm, _ error) {
	if selector == "" {
		return "", nil, nil
	}
	parsed, err := fields.ParseSelector(selector)
	if err != nil {
		return "", nil, err
	}
	for _, term := range parsed.Requirements() {
		if scope.WatcherHas(kind, term.Field) {
			ofOutline = scope.Join(ofOutline, scope.FieldText(term))
		} else {
			ofBody = append(ofBody, indexTerm{fieldIndex(term.Field), term.Value, term.Operator == selection.NotEquals})
		}
	}
	return ofOutline, ofBody, nil
}

// matches evaluates terms in the worker. Their values come from a Secret's body, so the watcher gets none.
func (b *secretBodies) matches(kind protocol.Kind, secret *cache.Secret, terms []indexTerm) bool {
	return secret.Doc != "" && !slices.ContainsFunc(terms, func(term indexTerm) bool {
		return !term.matches(b.cache.SecretValues(secret, term.index.name, func() []string { return term.index.values(kind, secret.Doc) }))
	})
}

// getSecret is getFromWatcher for a Secret: it reads the outline as any other object, and adds the body.
func (r *reader) getSecret(ctx context.Context, read reading, key protocol.Key, filter protocol.Filter) (_ cache.Item, answered bool, err error) {
	var terms []indexTerm
	if filter.Fields, terms, err = splitFields(read.kind, filter.Fields); err != nil {
		return cache.Item{}, false, err
	}
	goType := read.goType
	read.goType = outlineType
	outline, answered := r.getFromWatcher(ctx, read, key, filter)
	if answered && !outline.Exists() {
		r.secrets.cache.DropSecret(key)
	}
	if !outline.Exists() || (read.acceptsOutlines && len(terms) == 0) {
		return outline, answered, nil
	}
	id := outline.Identity()
	secret, err := r.secrets.get(ctx, read.kind, id)
	if err != nil {
		return cache.Item{}, true, err
	}
	read.who.noteSecret(secret.Doc)
	if !r.secrets.matches(read.kind, secret, terms) {
		return cache.Item{}, true, nil
	}
	if secret.Identity != id { // It has changed since the watcher answered, and may have left the scope.
		if matcher, err := document.Compile(read.kind.KindID, filter); err != nil || !matcher.Matches(secret.Doc) {
			return cache.Item{}, true, err
		}
	}
	return r.secrets.cache.SecretItem(secret, read.kind, goType), true, nil
}
