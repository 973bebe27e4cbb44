package cache

import (
	"hash/maphash"
	"reflect"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

// Routed names an object whose changes are put through predicates or a handler. An update's new
// object is the next one's old, so keeping it halves the decoding.
type Routed struct {
	Kind protocol.KindID
	Key  protocol.Key
	// Type is that of the source's prototype.
	Type reflect.Type
}

// routedKey has a hash in place of the object's key, which would keep a whole reply in memory.
func (c *Cache) routedKey(routed Routed) entryKey {
	return entryKey{goType: routed.Type, serial: maphash.Comparable(c.seed, routed)}
}

// KeepRouted keeps a copy of what doc has just been decoded to, in place of any other version.
func (c *Cache) KeepRouted(routed Routed, doc document.Document, object client.Object) {
	if !c.canCopy(reflect.TypeOf(object).Elem()) {
		return
	}
	kept := object.DeepCopyObject()
	c.entries.Set(c.routedKey(routed), &entry{object: kept, digest: maphash.String(c.seed, string(doc)), bytes: heapSize(reflect.ValueOf(kept))})
}

// TakeRouted removes what KeepRouted was given, so the caller may change it. It gives nil unless that was decoded from doc.
func (c *Cache) TakeRouted(routed Routed, doc document.Document) client.Object {
	kept, found := c.entries.Invalidate(c.routedKey(routed))
	if !found || kept.digest != maphash.String(c.seed, string(doc)) {
		return nil
	}
	return kept.object.(client.Object)
}
