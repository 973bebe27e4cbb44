package workers

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"unsafe"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	utiljson "k8s.io/apimachinery/pkg/util/json"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

// reader gets JSON from the watcher or the API server, and treats both alike from there on.
type reader struct {
	worker   *Worker
	uncached bool
	outlines bool // this read accepts SecretOutlines
}

func (r reader) Get(ctx context.Context, key client.ObjectKey, object client.Object, opts ...client.GetOption) error {
	options := (&client.GetOptions{}).ApplyOptions(opts).AsGetOptions()
	_, metadataOnly := object.(*metav1.PartialObjectMetadata)
	r.outlines = metadataOnly && slices.Contains(opts, client.GetOption(SecretOutlines{}))
	return r.read(ctx, object, func(s *session, kind protocol.Kind) error {
		if !kind.Namespaced {
			key.Namespace = ""
		}
		doc, err := r.getDocument(ctx, s, kind, protocol.Key(key), options)
		if apierrors.IsNotFound(err) && s.isOwn(kind.GroupResource(), protocol.Key(key)) {
			s.locked(func() { s.ownMissing = true })
		}
		if err != nil {
			return err
		}
		if err := decode(doc, kind, object); err != nil {
			return err
		}
		if s.isOwn(kind.GroupResource(), protocol.Key(key)) {
			finalizers := append([]string(nil), object.GetFinalizers()...)
			s.locked(func() { s.ownRead, s.ownFinalizers = true, finalizers })
		}
		return nil
	})
}

// read resolves an object's kind for request, and notes a failure for the sake of map functions.
func (r reader) read(ctx context.Context, object runtime.Object, request func(*session, protocol.Kind) error) error {
	s := r.worker.sessionOf(ctx)
	s.requests.Add(1)
	ref, err := r.worker.refOf(object)
	if err == nil {
		err = r.worker.api.withKind(ctx, s, ref, func(kind protocol.Kind) error { return request(s, kind) })
	}
	if err != nil && !apierrors.IsNotFound(err) && !meta.IsNoMatchError(err) {
		s.locked(func() { s.failedReads, s.readError = s.failedReads+1, err })
	}
	return err
}

func (r reader) filter(kind protocol.Kind) protocol.Filter {
	if r.uncached {
		return protocol.Filter{}
	}
	return r.worker.scope.filter(kind)
}

func (r reader) getDocument(ctx context.Context, s *session, kind protocol.Kind, key protocol.Key, options *metav1.GetOptions) (document.Document, error) {
	filter := r.filter(kind)
	if key.Namespace != "" {
		if err := narrow(&filter, key.Namespace); err != nil {
			return "", err
		}
	}
	filter.Namespaces = nil
	// The API server's client has its own words for a key that cannot be in a URL.
	wellFormed := key.Name != "" && (key.Namespace != "") == kind.Namespaced &&
		len(rest.IsValidPathSegmentName(key.Name))+len(rest.IsValidPathSegmentName(key.Namespace)) == 0
	if wellFormed && options.ResourceVersion == "" {
		if doc, ok := r.getFromWatcher(ctx, s, kind, key, filter); ok && doc != "" {
			return doc, nil
		} else if ok {
			return "", apierrors.NewNotFound(kind.GroupResource(), key.Name)
		}
	}
	doc, err := fetch(ctx, r.worker.api.get(kind, key.Namespace).Name(key.Name).SpecificallyVersionedParams(options, metav1.ParameterCodec, metav1.SchemeGroupVersion))
	if err != nil {
		return "", err
	}
	if kind.IsSecret() {
		s.noteSecret(doc)
	}
	matcher, err := document.Compile(filter)
	if err == nil && !matcher.Matches(doc) {
		err = apierrors.NewNotFound(kind.GroupResource(), key.Name)
	}
	return doc, err
}

// getFromWatcher gives "" for an object that does not exist.
func (r reader) getFromWatcher(ctx context.Context, s *session, kind protocol.Kind, key protocol.Key, filter protocol.Filter) (document.Document, bool) {
	if !r.uncached && kind.Watch != 0 {
		if doc, ok := s.takeReadAhead(ctx, kind, key); ok {
			return doc, true
		}
	}
	if _, docs, ok := r.askWatcher(ctx, s, kind, protocol.Read{Keys: []protocol.Key{key}, Filter: filter}); ok && len(docs) == 1 {
		return docs[0], true
	}
	return "", false
}

func fetch(ctx context.Context, request *rest.Request) (document.Document, error) {
	result := request.Do(ctx)
	if err := result.Error(); err != nil {
		return "", asKindError(err)
	}
	data, err := result.Raw()
	return asDocument(data), err
}

func (r reader) usesWatcher(s *session, kind protocol.Kind) bool {
	w := r.worker
	return !r.uncached && kind.Watch != 0 && (!kind.IsSecret() || r.outlines) && w.kinds.watcherUp() && (w.declares(kind) || s.follows(kind))
}

// askWatcher reports false whenever the API server must answer instead.
func (r reader) askWatcher(ctx context.Context, s *session, kind protocol.Kind, read protocol.Read) (protocol.Answer, []document.Document, bool) {
	if !r.usesWatcher(s, kind) {
		return protocol.Answer{}, nil, false
	}
	var ok bool
	if read.Mark, read.Fence, ok = s.freshness(kind.GroupResource()); !ok {
		return protocol.Answer{}, nil, false
	}
	answer, docs, err := r.worker.readWatcher(ctx, kind, read)
	return answer, docs, err == nil
}

var errWatcherRefused = errors.New("the watcher cannot serve the kind now")

func (w *Worker) readWatcher(ctx context.Context, kind protocol.Kind, read protocol.Read) (protocol.Answer, []document.Document, error) {
	read.Kind, read.UID, read.Trace = kind.KindID, kind.UID, traceOf(ctx)
	answer, bodies, err := w.conn.Watcher().Read(ctx, read)
	if err == nil && (answer.Refused || len(answer.Unindexed) > len(bodies)) {
		err = errWatcherRefused
	}
	docs := make([]document.Document, len(bodies))
	for i, body := range bodies {
		docs[i] = document.Document(body)
	}
	return answer, docs, err
}

// asDocument takes over a buffer that nothing will write to again, to spare a copy of every body.
func asDocument(data []byte) document.Document {
	return document.Document(unsafe.String(unsafe.SliceData(data), len(data)))
}

// decode replaces all that is in object, and sets its kind as controller-runtime's cache does.
func decode(doc document.Document, kind protocol.Kind, object runtime.Object) (err error) {
	if loose, ok := object.(runtime.Unstructured); ok {
		var content map[string]any
		err = utiljson.Unmarshal([]byte(doc), &content)
		loose.SetUnstructuredContent(content)
	} else {
		reflect.ValueOf(object).Elem().SetZero()
		err = utiljson.Unmarshal([]byte(doc), object)
	}
	if err != nil {
		return fmt.Errorf("%s %s does not decode into %T: %w", kind.Kind, doc.Summary().Key, object, err)
	}
	object.GetObjectKind().SetGroupVersionKind(kind.GroupVersionKind())
	return nil
}

// decodeLike decodes into a new object of the prototype's Go type.
func decodeLike(doc document.Document, kind protocol.Kind, prototype client.Object) (client.Object, error) {
	var object client.Object = &unstructured.Unstructured{}
	if _, named := prototype.(*namedResource); !named {
		object = reflect.New(reflect.TypeOf(prototype).Elem()).Interface().(client.Object)
	}
	return object, decode(doc, kind, object)
}
