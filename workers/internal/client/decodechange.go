package client

import (
	"reflect"

	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/cache"
	"github.com/crdbus/crdbus/workers/internal/objects"
)

// ChangeDecoder decodes the bodies of a source's changes. Each object that it gives is the caller's
// own to change. Its methods give nil for no document, and for one that does not decode.
type ChangeDecoder struct {
	cache     *cache.Cache
	kind      protocol.Kind
	prototype ctrlclient.Object
}

// NewChangeDecoder returns a decoder whose objects have the Go type of prototype.
func (c *Client) NewChangeDecoder(kind protocol.Kind, prototype ctrlclient.Object) ChangeDecoder {
	return ChangeDecoder{cache: c.watcher.cache, kind: kind, prototype: prototype}
}

// Old needs no decoding if this worker was given the object's last update too.
func (d *ChangeDecoder) Old(key protocol.Key, doc document.Document) (ctrlclient.Object, error) {
	if doc == "" {
		return nil, nil
	}
	if object := d.cache.TakeRouted(d.routed(key), doc); object != nil {
		return object, nil
	}
	return d.decode(doc)
}

// New keeps only what has been updated, so that a resync leaves nothing in the cache. It keeps no Secret,
// since a revoked right to read them would not remove it.
func (d *ChangeDecoder) New(key protocol.Key, doc document.Document, updated bool) (ctrlclient.Object, error) {
	if doc == "" {
		return nil, nil
	}
	object, err := d.decode(doc)
	if err == nil && updated && !d.kind.IsSecret() {
		d.cache.KeepRouted(d.routed(key), doc, object)
	}
	return object, err
}

func (d *ChangeDecoder) routed(key protocol.Key) cache.Routed {
	return cache.Routed{Kind: d.kind.KindID, Key: key, Type: reflect.TypeOf(d.prototype)}
}

func (d *ChangeDecoder) decode(doc document.Document) (ctrlclient.Object, error) {
	object, err := objects.DecodeLike(doc, d.kind, d.prototype)
	if err != nil {
		return nil, err
	}
	return object, nil
}
