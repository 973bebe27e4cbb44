package workers

import (
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	busclient "github.com/crdbus/crdbus/workers/internal/client"
	"github.com/crdbus/crdbus/workers/internal/scope"
)

// Client reads from the watcher the kinds that this worker's controllers declare, and those that their
// tasks read, if the watcher may list them. It reads all else from the API server, as it does the body
// of a Secret, once for each version. It writes to the API server. A List of a declared kind waits while
// the watcher is away, or is listing the kind.
//
// Touching a kind that is not installed gives an error for which meta.IsNoMatchError is true, and
// wakes the key when the kind arrives, whether or not the reconciler returns the error.
func (w *Worker) Client() client.Client { return w.client.Kubernetes() }

// APIReader reads from the API server only, and is not confined by Namespaces or Selectors.
func (w *Worker) APIReader() client.Reader { return w.client.APIReader() }

// Config is for other Kubernetes clients. Their writes, too, wait for the lease in their context
// and are seen by later reads.
func (w *Worker) Config() *rest.Config { return w.client.Config() }

// IndexField lets Lists of a kind select by client.MatchingFields on field. The watcher keeps the
// values if it serves the kind; otherwise each such List reads the whole kind.
func (w *Worker) IndexField(object client.Object, field string, extract client.IndexerFunc) error {
	return w.client.IndexField(object, field, extract)
}

// ControlledBy lists only the objects whose controlling owner has a UID or, given "", that have
// none. It needs no IndexField. Other clients ignore it.
func ControlledBy(owner types.UID) client.ListOption { return busclient.ControlledBy(owner) }

// SecretOutlines lets the watcher alone answer a metadata-only Get or List of Secrets, which otherwise
// needs their bodies and the right to read them. The objects may then lack managedFields and
// annotations, where data can hide. Other clients ignore it.
type SecretOutlines struct{}

// ApplyToGet implements client.GetOption.
func (SecretOutlines) ApplyToGet(*client.GetOptions) {}

// ApplyToList implements client.ListOption.
func (SecretOutlines) ApplyToList(*client.ListOptions) {}

// Selector confines a worker to some objects of a kind. The others wake nothing, and read as not found.
//
// Fields means what it means to the API server. A field that the kind cannot be selected by is an
// error: from New for a built-in kind, and from each read and in status for a custom one.
type Selector struct {
	Object client.Object
	Labels labels.Selector
	Fields fields.Selector
}

func newScope(scheme *runtime.Scheme, opts Options) (scope.Scope, error) {
	selectors := make([]scope.Selector, len(opts.Selectors))
	for i, selector := range opts.Selectors {
		selectors[i] = scope.Selector(selector)
	}
	return scope.New(scheme, opts.Namespaces, selectors)
}
