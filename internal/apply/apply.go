// Package apply is `crdbus apply`: it applies the objects whose kinds the cluster serves, with the
// caller's credentials, and wraps the others in Deferred objects.
//
// The order of the objects does not matter, except that the last copy of an object wins. A kind
// that can never arrive is refused before anything is written. After that, one object's failure
// does not stop the others. Of two submissions of an object, deferred or not, the later one wins.
package apply

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apiextensionsclient "k8s.io/apiextensions-apiserver/pkg/client/clientset/clientset"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/crdbus/crdbus/internal/await"
	"github.com/crdbus/crdbus/internal/manifest"
	"github.com/crdbus/crdbus/internal/wrapper"
)

// establishPatience is how long the submission's own CRDs get before their objects are deferred.
const establishPatience = 10 * time.Second

var (
	namespaceKind   = schema.GroupKind{Kind: "Namespace"}
	crdKind         = apiextensionsv1.Kind("CustomResourceDefinition")
	roleKind        = schema.GroupKind{Group: rbacv1.GroupName, Kind: "Role"}
	clusterRoleKind = schema.GroupKind{Group: rbacv1.GroupName, Kind: "ClusterRole"}
)

// DryRun is the value of kubectl's flag of that name.
type DryRun string

// A client dry run only reads; a server one also has the API server validate each write.
const (
	DryRunNone   DryRun = "none"
	DryRunClient DryRun = "client"
	DryRunServer DryRun = "server"
)

// Options configures an Applier.
type Options struct {
	Config *rest.Config
	// Namespace is for objects that name none. With EnforceNamespace, naming another is an error.
	Namespace        string
	EnforceNamespace bool
	DryRun           DryRun
	// Report is told each object's result as soon as it is known.
	Report func(Result)
}

// Action is what happened to an object.
type Action string

// The actions.
const (
	Applied  Action = "applied"
	Deferred Action = "deferred"
	Failed   Action = "failed"
	// Superseded is a deferred object that exists as someone else wrote it.
	Superseded Action = "superseded"
)

// Result is the fate of one object.
type Result struct {
	Object manifest.Object
	Action Action
	// Detail is what the object waits for, or why it failed.
	Detail string
}

// Name returns the object's name as kubectl prints it.
func (r Result) Name() string {
	return strings.ToLower(r.Object.GroupVersionKind().GroupKind().String()) + "/" + r.Object.GetName()
}

// Applier applies one submission.
type Applier struct {
	options    Options
	kube       kubernetes.Interface
	extensions apiextensionsclient.Interface
	dynamic    dynamic.Interface
	kinds      *kinds
	wrappers   *wrappers
	// planned holds the objects that a dry run has only pretended to create.
	planned map[objectID]bool
}

type objectID struct {
	kind            schema.GroupKind
	namespace, name string
}

// New returns an Applier.
func New(options Options) (*Applier, error) {
	kube, err := kubernetes.NewForConfig(options.Config)
	if err != nil {
		return nil, err
	}
	extensions, err := apiextensionsclient.NewForConfig(options.Config)
	if err != nil {
		return nil, err
	}
	dynamicClient, err := dynamic.NewForConfig(options.Config)
	if err != nil {
		return nil, err
	}
	return &Applier{
		options: options, kube: kube, extensions: extensions, dynamic: dynamicClient,
		kinds: newKinds(kube.Discovery()), wrappers: newWrappers(kube, dynamicClient), planned: map[objectID]bool{},
	}, nil
}

// Apply returns the objects that it deferred, and an error if any object failed.
func (a *Applier) Apply(ctx context.Context, objects []manifest.Object) (deferred []manifest.Object, err error) {
	if err := a.check(objects); err != nil {
		return nil, err
	}
	failures := 0
	settle := func(r Result) {
		if a.options.Report(r); r.Action == Failed {
			failures++
		}
	}

	definitions, others := partition(objects)
	var crds []manifest.Object
	for _, object := range definitions {
		result := a.applyOrDefer(ctx, object)
		if settle(result); result.Action == Applied && object.GroupVersionKind().GroupKind() == crdKind {
			crds = append(crds, object)
		}
	}
	a.awaitKinds(ctx, crds)
	for _, object := range others {
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		result := a.applyOrDefer(ctx, object)
		if settle(result); result.Action == Deferred {
			deferred = append(deferred, object)
		}
	}
	if failures > 0 {
		return deferred, fmt.Errorf("%d of %d objects failed", failures, len(objects))
	}
	return deferred, nil
}

// check refuses a submission that cannot be right, before any of it is written.
func (a *Applier) check(objects []manifest.Object) error {
	var problems []error
	for _, object := range objects {
		kind, err := a.kinds.find(object.GroupVersionKind())
		namespace := object.GetNamespace()
		switch {
		case err != nil && !isBuiltIn(object.GroupVersionKind().Group):
			// One broken aggregated API fails only its own objects.
		case err != nil:
			return err
		case !kind.served && isBuiltIn(object.GroupVersionKind().Group):
			problems = append(problems, fmt.Errorf("%s: this cluster has no %s", object.Position, kind))
		case a.options.EnforceNamespace && (kind.namespaced || !kind.served) && namespace != "" && namespace != a.options.Namespace:
			problems = append(problems, fmt.Errorf("%s: the object is in namespace %q, but -n says %q", object.Position, namespace, a.options.Namespace))
		}
	}
	return errors.Join(problems...)
}

// partition separates the namespaces, CRDs and roles, which others may need, from the rest.
func partition(objects []manifest.Object) (definitions, others []manifest.Object) {
	var roles []manifest.Object // They follow the namespaces that they are in.
	for _, object := range objects {
		switch object.GroupVersionKind().GroupKind() {
		case namespaceKind, crdKind:
			definitions = append(definitions, object)
		case roleKind, clusterRoleKind:
			roles = append(roles, object)
		default:
			others = append(others, object)
		}
	}
	return append(definitions, roles...), others
}

func (a *Applier) awaitKinds(ctx context.Context, crds []manifest.Object) {
	if a.options.DryRun != DryRunNone {
		a.kinds.plan(crds)
		return
	}
	ctx, cancel := context.WithTimeout(ctx, establishPatience)
	defer cancel()
	for _, crd := range crds {
		// A kind that does not come is no failure: its objects are deferred.
		_ = await.Served(ctx, a.extensions, crd.GetName())
	}
	a.kinds.forget()
}

func (a *Applier) namespaceOf(object manifest.Object) string {
	return cmp.Or(object.GetNamespace(), a.options.Namespace)
}

func (a *Applier) applyOrDefer(ctx context.Context, object manifest.Object) Result {
	result := Result{Object: object, Action: Applied}
	kind, err := a.kinds.find(object.GroupVersionKind())
	if err == nil && kind.served {
		if err = a.applyNow(ctx, object, kind); isKindMissing(kind, err) {
			// Discovery can be ahead of the server that took the request, or behind a deletion.
			kind.served, err = false, nil
		}
	}
	switch {
	case err != nil || kind.served:
	case kind.planned:
		result.Detail = "not validated, because its CRD is part of this dry run"
	default:
		overtaken := false
		if err = a.applyLater(ctx, object, kind); err == nil && a.options.DryRun == DryRunNone {
			overtaken, err = a.overtake(ctx, object)
		}
		if !overtaken {
			result.Action, result.Detail = Deferred, "waits for "+kind.String()
		}
	}
	if a.options.DryRun == DryRunServer && apierrors.IsNotFound(err) {
		if needed := a.plannedNeed(object); needed != "" {
			result.Detail, err = cmp.Or(result.Detail, "not validated, because its "+needed+" is part of this dry run"), nil
		}
	}
	if err != nil {
		result.Action, result.Detail = Failed, err.Error()
	}
	return result
}

// plannedNeed names what the object needs and a dry run has only pretended to create, if anything.
func (a *Applier) plannedNeed(object manifest.Object) string {
	namespace := a.namespaceOf(object)
	role, _, _ := unstructured.NestedStringMap(object.Object, "roleRef")
	switch {
	case a.planned[objectID{namespaceKind, "", namespace}]:
		return "namespace"
	case role["kind"] == roleKind.Kind && a.planned[objectID{roleKind, namespace, role["name"]}],
		role["kind"] == clusterRoleKind.Kind && a.planned[objectID{clusterRoleKind, "", role["name"]}]:
		return "role"
	}
	return ""
}

// isKindMissing tells a 404 for the kind from one for something that the object needs, such as its
// namespace or a binding's role. A built-in kind that discovery lists is never missing.
func isKindMissing(kind kind, err error) bool {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	return ok && !isBuiltIn(kind.Group) && apierrors.IsNotFound(err) &&
		(status.ErrStatus.Details == nil || status.ErrStatus.Details.Kind != "namespaces")
}

func (a *Applier) applyOptions() metav1.ApplyOptions {
	options := metav1.ApplyOptions{FieldManager: wrapper.ApplyManager, Force: true}
	if a.options.DryRun == DryRunServer {
		options.DryRun = []string{metav1.DryRunAll}
	}
	return options
}

// client reaches the object under the given kind's version.
func (a *Applier) client(object manifest.Object, kind kind) (api dynamic.ResourceInterface, namespace string) {
	if kind.namespaced {
		namespace = a.namespaceOf(object)
	}
	return a.dynamic.Resource(kind.GroupVersion().WithResource(kind.resource)).Namespace(namespace), namespace
}

func (a *Applier) applyNow(ctx context.Context, object manifest.Object, kind kind) error {
	if a.options.DryRun == DryRunClient {
		return nil
	}
	api, namespace := a.client(object, kind)
	body := wrapper.ForApply(object.Unstructured)
	body.SetNamespace(namespace)
	if _, err := api.Apply(ctx, body.GetName(), body, a.applyOptions()); err != nil {
		return err
	}
	if a.options.DryRun != DryRunNone {
		a.planned[objectID{kind.GroupKind(), namespace, body.GetName()}] = true
		return nil
	}
	if isBuiltIn(kind.Group) {
		return nil
	}
	return a.wrappers.cancel(ctx, a.namespaceOf(object), object)
}

func (a *Applier) applyLater(ctx context.Context, object manifest.Object, kind kind) error {
	if err := a.wrappers.available(ctx, a.kinds); err != nil {
		return fmt.Errorf("the cluster has no %s, and the object cannot be deferred: %w", kind, err)
	}
	if a.options.DryRun == DryRunClient {
		return nil
	}
	once := wrapper.Once{SubmittedAt: metav1.NowMicro()}
	if kind.other != nil {
		api, _ := a.client(object, *kind.other)
		existing, err := api.Get(ctx, object.GetName(), metav1.GetOptions{})
		if err == nil {
			once.Replaces = &wrapper.Revision{UID: existing.GetUID(), Generation: existing.GetGeneration()}
		} else if !apierrors.IsNotFound(err) {
			return err
		}
	}
	return a.wrappers.submit(ctx, a.namespaceOf(object), object, once, a.applyOptions())
}

// overtake applies a deferred object directly if its kind came before the wrapper was stored. An
// earlier copy may have been applied in that gap, and the wrapper would take it for a later one.
func (a *Applier) overtake(ctx context.Context, object manifest.Object) (applied bool, err error) {
	kind, err := a.kinds.recheck(object.GroupVersionKind())
	if err != nil || !kind.served {
		return false, err
	}
	if err := a.applyNow(ctx, object, kind); !isKindMissing(kind, err) {
		return err == nil, err
	}
	return false, nil
}
