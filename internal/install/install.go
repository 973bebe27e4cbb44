// Package install creates or upgrades what crdbus needs in a cluster: its namespace, its CRDs and
// its admission policies.
//
// It needs no bus, may run any number of times and from several processes at once, and returns
// only when everything is served. It never changes a CRD that another product may own, nor one of
// its own in a way that would take data from a Deferred.
package install

import (
	"bytes"
	"context"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apiextensionsclient "k8s.io/apiextensions-apiserver/pkg/client/clientset/clientset"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/crdbus/crdbus/internal/await"
	"github.com/crdbus/crdbus/internal/crdchange"
	"github.com/crdbus/crdbus/internal/hookcrds"
	"github.com/crdbus/crdbus/internal/manifest"
	"github.com/crdbus/crdbus/internal/serverside"
	"github.com/crdbus/crdbus/internal/submitter"
	"github.com/crdbus/crdbus/internal/wrapper"
)

const fieldManager = "crdbus-install"

// ownCRDs are crdbus's, and are brought up to date.
//
//go:embed crds/*.yaml
var ownCRDs embed.FS

// borrowedCRDs may belong to another product, and are created only if missing.
var borrowedCRDs fs.FS = hookcrds.Files

// Options configures Run.
type Options struct {
	Config *rest.Config
	// Namespace is crdbus's own.
	Namespace string
	// AwaitCharts also waits until the API server accepts a Deferred that names no submitter, as a
	// chart's does. After a first install that takes up to five seconds, and no role needs it.
	AwaitCharts bool
}

// Report says what Run left in place.
type Report struct {
	// Served lists the CRDs by name.
	Served []string
	// Kept says why a CRD was not replaced.
	Kept []string
	// DeferredOff, if not nil, says why deferred objects do not work on this cluster.
	DeferredOff error
	// Unverified counts the wrappers that were found with no policy in force.
	Unverified int
}

// Run installs. It waits for as long as ctx allows.
func Run(ctx context.Context, options Options) (Report, error) {
	in, err := newInstaller(options.Config)
	if err != nil {
		return Report{}, err
	}
	if err := in.ensureNamespace(ctx, options.Namespace); err != nil {
		return Report{}, err
	}

	var report Report
	enforcer := submitter.Enforcer{Kube: in.kube, Dynamic: in.dynamic, FieldManager: fieldManager}
	if report.Unverified, err = enforcer.Enforce(ctx); errors.Is(err, submitter.ErrUnsupported) {
		report.DeferredOff = err
	} else if err != nil {
		return Report{}, err
	}

	own, err := writeAll(ctx, ownCRDs, "crds/*.yaml", in.apply)
	if err != nil {
		return Report{}, err
	}
	borrowed, err := writeAll(ctx, borrowedCRDs, "*.yaml", in.createIfMissing)
	if err != nil {
		return Report{}, err
	}
	report.Kept = in.kept
	report.Served = slices.Concat(own, borrowed)
	for _, name := range report.Served {
		if err := await.Served(ctx, in.extensions, name); err != nil {
			return Report{}, err
		}
	}
	if options.AwaitCharts && report.DeferredOff == nil {
		return report, enforcer.AwaitRecording(ctx, options.Namespace)
	}
	return report, nil
}

type installer struct {
	kube       kubernetes.Interface
	extensions apiextensionsclient.Interface
	dynamic    dynamic.Interface
	kept       []string
}

func newInstaller(config *rest.Config) (*installer, error) {
	kube, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	extensions, err := apiextensionsclient.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	dynamicClient, err := dynamic.NewForConfig(config)
	return &installer{kube: kube, extensions: extensions, dynamic: dynamicClient}, err
}

// ensureNamespace reads first, so that an identity inside the namespace needs no right to create it.
func (in *installer) ensureNamespace(ctx context.Context, name string) error {
	namespaces := in.kube.CoreV1().Namespaces()
	found, err := namespaces.Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		_, err = namespaces.Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{FieldManager: fieldManager})
	} else if err == nil && found.DeletionTimestamp != nil {
		err = errors.New("it is being deleted; install again once it has gone")
	}
	if err != nil && !apierrors.IsAlreadyExists(err) {
		return fmt.Errorf("namespace %s: %w", name, err)
	}
	return nil
}

func (in *installer) crds() dynamic.ResourceInterface {
	return in.dynamic.Resource(serverside.CRDResource)
}

func (in *installer) apply(ctx context.Context, crd manifest.Object) error {
	if crd.GetName() == wrapper.Resource.GroupResource().String() {
		return in.applyJudged(ctx, crd)
	}
	// The other kind's objects are reports, which the dispatcher writes again.
	applied, err := in.crds().Apply(ctx, crd.GetName(), crd.Unstructured, metav1.ApplyOptions{FieldManager: fieldManager, Force: true})
	if err == nil && applied.GetDeletionTimestamp() != nil {
		return errors.New("it is being deleted; install again once it has gone")
	}
	return err
}

// applyJudged leaves a CRD from which it would take data, as after a return to an older release.
func (in *installer) applyJudged(ctx context.Context, crd manifest.Object) error {
	writer := serverside.CRDWriter{Writer: serverside.Writer{API: in.crds(), Manager: fieldManager, Stance: serverside.Override}, Objects: in.dynamic}
	_, err := writer.Apply(ctx, crd.Unstructured)
	if _, refused := errors.AsType[*crdchange.LossError](err); refused {
		in.kept = append(in.kept, fmt.Sprintf("CRD %s stays as it is, because %v", crd.GetName(), err))
		return nil
	}
	return err
}

func (in *installer) createIfMissing(ctx context.Context, crd manifest.Object) error {
	_, err := in.crds().Create(ctx, crd.Unstructured, metav1.CreateOptions{FieldManager: fieldManager})
	if apierrors.IsAlreadyExists(err) {
		return nil
	}
	return err
}

// writeAll passes each CRD in the matching files to write, and returns their names.
func writeAll(ctx context.Context, files fs.FS, pattern string, write func(context.Context, manifest.Object) error) ([]string, error) {
	paths, err := fs.Glob(files, pattern)
	if err != nil {
		return nil, err
	}
	var names []string
	for _, path := range paths {
		data, err := fs.ReadFile(files, path)
		if err != nil {
			return nil, err
		}
		crds, err := manifest.Parse(path, bytes.NewReader(data))
		if err != nil {
			return nil, err
		}
		for _, crd := range crds {
			if err := write(ctx, crd); err != nil {
				return nil, fmt.Errorf("CRD %s: %w", crd.GetName(), err)
			}
			names = append(names, crd.GetName())
		}
	}
	return names, nil
}
