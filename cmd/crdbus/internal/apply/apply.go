// Package apply is `crdbus apply`: it applies the objects whose kinds the cluster serves, with the
// caller's credentials, and wraps the others in Deferred objects.
//
// The order of the objects does not matter. A kind that can never arrive, or two differing copies
// of an object, are refused before anything is written. After that, one object's failure does not
// stop the others. No error means that every object exists, or will once its kind or its webhook is
// there. Of two submissions of an object, deferred or not, the later one wins.
package apply

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	apiextensionsclient "k8s.io/apiextensions-apiserver/pkg/client/clientset/clientset"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"

	"github.com/crdbus/crdbus/internal/manifest"
)

// DryRun is the value of kubectl's flag of that name.
type DryRun string

// A client dry run only reads; a server one also has each write validated.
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
	// Force goes ahead with a CRD change that would lose data.
	Force bool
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
	// Retrying is an object that is held up by something that should pass. Another result follows.
	Retrying Action = "retrying"
	// Superseded is a deferred object that exists as someone else wrote it.
	Superseded Action = "superseded"
)

// Result is the fate of one object.
type Result struct {
	Object manifest.Object
	Action Action
	// Detail is what the object waits for, or why it failed.
	Detail   string
	Warnings []string
}

// Name returns the object's name as kubectl prints it.
func (r Result) Name() string {
	return strings.ToLower(kindOf(r.Object).String()) + "/" + r.Object.GetName()
}

// Applier applies one submission.
type Applier struct {
	options    Options
	kube       kubernetes.Interface
	extensions apiextensionsclient.Interface
	dynamic    dynamic.Interface
	kinds      *kinds
	containers *containers
	wrappers   *wrappers
	plan       *plan
	shaping    shaping
	// pendingCRDs holds the kinds whose CRD is in the submission, and has not been applied yet.
	pendingCRDs map[schema.GroupKind]bool
	// gaveUpOnCRDs is true once the pending CRDs will not be tried again.
	gaveUpOnCRDs bool
	// slowWebhooks holds the kinds whose webhook did not answer, so that their other objects are deferred at once.
	slowWebhooks map[schema.GroupKind]error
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
	metadataClient, err := metadata.NewForConfig(options.Config)
	if err != nil {
		return nil, err
	}
	return &Applier{
		options: options, kube: kube, extensions: extensions, dynamic: dynamicClient,
		kinds: newKinds(kube.Discovery()), containers: newContainers(metadataClient), wrappers: newWrappers(kube, dynamicClient),
		plan: newPlan(), shaping: shaping{}, pendingCRDs: map[schema.GroupKind]bool{}, slowWebhooks: map[schema.GroupKind]error{},
	}, nil
}

// Apply returns the objects that it deferred, and an error if any object failed. It retries for as
// long as ctx allows, if that has a deadline.
func (a *Applier) Apply(ctx context.Context, objects []manifest.Object) (deferred []manifest.Object, err error) {
	objects, err = a.prepare(objects)
	if err != nil {
		return nil, err
	}
	r := &rounds{applier: a}
	unsettled := r.run(ctx, objects)
	for _, t := range unsettled {
		if t.err != nil {
			a.options.Report(Result{Object: t.Object, Action: Failed, Detail: t.err.Error()})
		}
	}
	switch {
	case len(unsettled) == 0:
		return r.deferred, nil
	case ctx.Err() != nil:
		return r.deferred, fmt.Errorf("%d of %d objects were not applied: %w", len(unsettled), len(objects), context.Cause(ctx))
	}
	return r.deferred, fmt.Errorf("%d of %d objects failed", len(unsettled), len(objects))
}

func (a *Applier) dryRun() bool { return a.options.DryRun != DryRunNone }

func (a *Applier) namespaceOf(object manifest.Object) string {
	return cmp.Or(object.GetNamespace(), a.options.Namespace)
}

func kindOf(object manifest.Object) schema.GroupKind { return object.GroupVersionKind().GroupKind() }
