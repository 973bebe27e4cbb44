package client

import (
	"context"
	"reflect"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/topics"
	"github.com/crdbus/crdbus/workers/internal/cache"
	"github.com/crdbus/crdbus/workers/internal/objects"
	"github.com/crdbus/crdbus/workers/internal/rights"
	"github.com/crdbus/crdbus/workers/internal/scope"
)

// reader gets JSON from the watcher or the API server, and treats both alike from there on.
type reader struct {
	scheme  *runtime.Scheme
	callers *callers
	api     *apiServer
	indexes *indexes
	scope   scope.Scope
	// These four are nil in a reader that only passes requests to the API server.
	watcher  *watcherSource
	lists    *serverLists
	standIns *standIns
	secrets  *secretBodies

	secretOutlines ReadOption
}

// reading is one Get or List, once its kind is known.
type reading struct {
	who  caller
	kind protocol.Kind
	// scoped selects the objects of the kind that are in the reader's scope.
	scoped protocol.Filter
	// viaWatcher says that the watcher is asked first.
	viaWatcher bool
	// acceptsOutlines says that the watcher's copy of a Secret's metadata will do.
	acceptsOutlines bool
	// goType is the struct that the caller wants each object in.
	goType reflect.Type
}

// read resolves an object's kind, and runs request. acceptsOutlines says that the caller passed
// workers.SecretOutlines.
func (r *reader) read(ctx context.Context, object runtime.Object, acceptsOutlines bool, request func(reading) error) error {
	who := r.callers.of(ctx)
	who.countRequest()
	ref, err := objects.RefOf(r.scheme, object)
	if err == nil {
		err = r.api.withKind(ctx, who, ref, func(kind protocol.Kind) error {
			scoped, err := r.scope.Filter(kind)
			if err != nil {
				return err
			}
			viaWatcher := r.watcher != nil && r.watcher.serves(who, kind)
			return request(reading{who: who, kind: kind, scoped: scoped, viaWatcher: viaWatcher, acceptsOutlines: acceptsOutlines})
		})
	}
	if err != nil && !apierrors.IsNotFound(err) && !meta.IsNoMatchError(err) {
		who.noteFailedRead(err)
	}
	return err
}

func (r *reader) Get(ctx context.Context, objectKey ctrlclient.ObjectKey, object ctrlclient.Object, opts ...ctrlclient.GetOption) error {
	options := (&ctrlclient.GetOptions{}).ApplyOptions(opts).AsGetOptions()
	_, metadataOnly := object.(*metav1.PartialObjectMetadata)
	acceptsOutlines := metadataOnly && slices.Contains(opts, ctrlclient.GetOption(r.secretOutlines))
	return r.read(ctx, object, acceptsOutlines, func(read reading) error {
		key := protocol.Key(objectKey)
		if !read.kind.Namespaced {
			key.Namespace = ""
		}
		read.goType = reflect.TypeOf(object).Elem()
		item, err := r.getItem(ctx, read, key, options)
		if err == nil {
			err = item.Into(object, read.kind)
		}
		if read.who.reconciles(read.kind.GroupResource(), key) {
			if err == nil {
				read.who.task.object.noteRead(object.GetFinalizers())
			} else if apierrors.IsNotFound(err) {
				read.who.task.object.noteNotFound()
			}
		}
		return err
	})
}

func (r *reader) getItem(ctx context.Context, read reading, key protocol.Key, options *metav1.GetOptions) (cache.Item, error) {
	filter := read.scoped
	if key.Namespace != "" {
		if err := scope.Narrow(&filter, key.Namespace); err != nil {
			return cache.Item{}, err
		}
	}
	filter.Namespaces = nil // The key says it all.
	notFound := func() error { return apierrors.NewNotFound(read.kind.GroupResource(), key.Name) }

	// A key that cannot be in a URL is left to client-go, which has its own errors for it.
	wellFormed := key.Name != "" && (key.Namespace != "") == read.kind.Namespaced &&
		len(rest.IsValidPathSegmentName(key.Name))+len(rest.IsValidPathSegmentName(key.Namespace)) == 0
	if wellFormed && options.ResourceVersion == "" {
		item, answered, err := r.getServed(ctx, read, key, filter)
		if err != nil {
			return cache.Item{}, err
		}
		if answered && !item.Exists() {
			return cache.Item{}, notFound()
		} else if answered {
			return item, nil
		}
	}

	matcher, err := document.Compile(read.kind.KindID, filter)
	if err != nil {
		return cache.Item{}, err
	}
	// The worker may have no right to ask for an object that is out of its scope.
	if wellFormed && !matcher.MayMatchKey(key) {
		return cache.Item{}, notFound()
	}
	doc, err := r.getFromServer(ctx, read.who, read.kind, key, options)
	if err == nil && !matcher.Matches(doc) {
		return cache.Item{}, notFound()
	}
	return cache.Item{Doc: doc}, err
}

// getServed gives an object if the watcher can tell which version the caller must see.
func (r *reader) getServed(ctx context.Context, read reading, key protocol.Key, filter protocol.Filter) (_ cache.Item, answered bool, _ error) {
	read.viaWatcher = read.viaWatcher || r.admitUndeclared(ctx, read, rightTo(rights.Get, key))
	if read.viaWatcher && read.kind.IsSecret() {
		return r.getSecret(ctx, read, key, filter)
	}
	item, answered := r.getFromWatcher(ctx, read, key, filter)
	return item, answered, nil
}

// getFromWatcher asks the watcher, unless the object was read ahead or is in the cache.
func (r *reader) getFromWatcher(ctx context.Context, read reading, key protocol.Key, filter protocol.Filter) (_ cache.Item, answered bool) {
	if !read.viaWatcher {
		return cache.Item{}, false
	}
	query := &cache.Query{Kind: read.kind, Type: read.goType, Key: key, Topics: []topics.Topic{topics.OfKey(key.String())}}
	if task := read.who.task; task != nil {
		if item, ok := task.takeReadAhead(ctx, query); ok {
			return item, true
		}
	}
	fresh, ok := r.watcher.newFreshRead(read.who, read.kind, protocol.Read{Keys: []protocol.Key{key}, Filter: filter})
	if !ok {
		return cache.Item{}, false
	}
	if items, _, hit := fresh.lookUp(query); hit && len(items) == 0 {
		return cache.Item{}, true
	} else if hit {
		return items[0], true
	}
	_, items, ok := fresh.ask(ctx)
	if !ok || len(items) != 1 {
		return cache.Item{}, false
	}
	return fresh.reading.KeepOne(items[0]), true
}

func (r *reader) getFromServer(ctx context.Context, who caller, kind protocol.Kind, key protocol.Key, options *metav1.GetOptions) (document.Document, error) {
	doc, err := fetch(ctx, r.api.getRequest(kind, key.Namespace, options).Name(key.Name))
	if err == nil && kind.IsSecret() {
		who.noteSecret(doc)
	}
	return doc, err
}
