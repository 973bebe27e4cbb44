package cache

import (
	"reflect"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/topics"
	"github.com/crdbus/crdbus/workers/internal/objects"
)

// Query is a Get or a List.
type Query struct {
	Kind protocol.Kind
	// Type is the struct that each object is decoded into.
	Type reflect.Type
	// A Get has Key. A List has Selection, a text that differs between any two that select differently.
	Key       protocol.Key
	Selection string
	// Any change that alters the answer touches every one of Topics.
	Topics []topics.Topic
}

type queryName struct {
	key       protocol.Key
	selection string
}

func (q *Query) name() queryName { return queryName{q.Key, q.Selection} }

// Item is one object of an answer: its JSON, or else the cache's decoded copy.
type Item struct {
	Doc document.Document
	// Serial is the number of the change by which the watcher's store got this version. It is zero if the
	// object did not come from the watcher.
	Serial uint64
	cached *entry
}

// Exists is false for the item that a Get gives if there is no such object.
func (i Item) Exists() bool { return i.Doc != "" || i.cached != nil }

// Key is the object's key, as protocol.Key prints it.
func (i Item) Key() string {
	if i.cached != nil {
		return i.cached.key
	}
	return i.Doc.Summary().String()
}

// Into replaces all that is in object, which is of the query's type.
func (i Item) Into(object runtime.Object, kind protocol.Kind) error {
	if i.cached == nil {
		return objects.Decode(i.Doc, kind, object)
	}
	copyInto(i.cached.object, object)
	return nil
}

// Identity names one version of one object.
type Identity struct {
	protocol.Key
	UID             types.UID
	ResourceVersion string
}

// Identity gives the version that an item is of.
func (i Item) Identity() Identity {
	if i.cached == nil {
		summary := i.Doc.Summary()
		return Identity{summary.Key, summary.UID, summary.ResourceVersion}
	}
	object := i.cached.object.(metav1.Object)
	return Identity{protocol.Key{Namespace: object.GetNamespace(), Name: object.GetName()}, object.GetUID(), object.GetResourceVersion()}
}
