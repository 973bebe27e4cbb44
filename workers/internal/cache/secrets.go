package cache

import (
	"maps"
	"reflect"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/objects"
)

// Secret is one version of a Secret, as the API server gave it to this worker. The watcher has no such
// bodies, so the cache keeps one from its first read. It never changes.
type Secret struct {
	Identity
	// Doc is "" if all that is known of the Secret is that the lists with the selectors in RuledOutBy left it out.
	Doc        document.Document
	RuledOutBy []string

	// decoded and indexed have what has been worked out from Doc so far, by Go type and by index name.
	decoded map[reflect.Type]*entry
	indexed map[string][]string
	bytes   int
}

func secretKey(key protocol.Key) entryKey { return entryKey{query: queryName{key: key}} }

// LastSecret gives whichever version of a Secret the cache has, or nil.
func (c *Cache) LastSecret(key protocol.Key) *Secret {
	if known, ok := c.entries.GetIfPresent(secretKey(key)); ok {
		return known.secret
	}
	return nil
}

// Secret gives nil unless the cache knows that very version.
func (c *Cache) Secret(id Identity) *Secret {
	if secret := c.LastSecret(id.Key); secret != nil && secret.Identity == id {
		return secret
	}
	return nil
}

// KeepSecret takes a Secret's JSON, in place of that of any other version.
func (c *Cache) KeepSecret(doc document.Document) *Secret {
	if known := c.Secret(Item{Doc: doc}.Identity()); known != nil && known.Doc != "" {
		return known
	}
	// The JSON may be a part of a list, all of which it would keep in memory.
	doc = document.Document(strings.Clone(string(doc)))
	return c.setSecret(&Secret{Identity: Item{Doc: doc}.Identity(), Doc: doc, bytes: len(doc)})
}

// RuleOutSecret notes that a list with some selectors left out a version of a Secret. Such a list then needs no body of it.
func (c *Cache) RuleOutSecret(id Identity, selectors string) *Secret {
	id = Identity{cloneKey(id.Key), types.UID(strings.Clone(string(id.UID))), strings.Clone(id.ResourceVersion)}
	secret := Secret{Identity: id, bytes: len(id.Namespace) + len(id.Name) + len(id.UID)}
	if known := c.Secret(id); known != nil {
		secret = *known
	}
	secret.RuledOutBy, secret.bytes = append(slices.Clip(secret.RuledOutBy), selectors), secret.bytes+len(selectors)
	return c.setSecret(&secret)
}

// DropSecret is for a Secret that has gone.
func (c *Cache) DropSecret(key protocol.Key) {
	if c.LastSecret(key) != nil {
		c.entries.Invalidate(secretKey(key))
	}
}

func (c *Cache) setSecret(secret *Secret) *Secret {
	c.entries.Set(secretKey(secret.Key), &entry{secret: secret, bytes: secret.bytes + int(reflect.TypeFor[Secret]().Size())})
	return secret
}

// enrich replaces a Secret by a copy that has more worked out, unless another version has taken its place.
func (c *Cache) enrich(secret *Secret, add func(*Secret)) {
	if known := c.Secret(secret.Identity); known != nil && known.Doc != "" {
		richer := *known
		add(&richer)
		c.setSecret(&richer)
	}
}

// SecretItem gives a Secret for a reader that wants it in a struct of goType. The item has its JSON too.
func (c *Cache) SecretItem(secret *Secret, kind protocol.Kind, goType reflect.Type) Item {
	item := Item{Doc: secret.Doc, cached: secret.decoded[goType]}
	if item.cached != nil || !c.canCopy(goType) {
		return item
	}
	value := reflect.New(goType)
	object := value.Interface().(runtime.Object)
	if objects.Decode(secret.Doc, kind, object) != nil {
		return item // Into reports the error.
	}
	item.cached = &entry{key: secret.String(), object: object}
	c.enrich(secret, func(s *Secret) {
		s.decoded, s.bytes = with(s.decoded, goType, item.cached), s.bytes+entryOverhead+heapSize(value)
	})
	return item
}

// SecretValues gives a Secret's values in an index, and calls compute only if they are not known.
func (c *Cache) SecretValues(secret *Secret, index string, compute func() []string) []string {
	values, known := secret.indexed[index]
	if !known {
		values = compute()
		c.enrich(secret, func(s *Secret) {
			s.indexed, s.bytes = with(s.indexed, index, values), s.bytes+entryOverhead+heapSize(reflect.ValueOf(values))
		})
	}
	return values
}

// with gives a copy of a map that has one more entry.
func with[K comparable, V any](original map[K]V, key K, value V) map[K]V {
	extended := map[K]V{key: value}
	maps.Copy(extended, original)
	return extended
}
