package sdk

import (
	"fmt"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/workers"
)

func mergePatch(format string, args ...any) client.Patch {
	return client.RawPatch(types.MergePatchType, fmt.Appendf(nil, format, args...))
}

// snapshot gives a namespace's objects by kind and name, without what differs between any two runs.
func (r *rig) snapshot(namespace string) map[string]*unstructured.Unstructured {
	objects := map[string]*unstructured.Unstructured{}
	for _, kind := range []schema.GroupVersionKind{
		r.widgets.GVK(), r.gadgets.GVK(), appsv1.SchemeGroupVersion.WithKind("Deployment"), corev1.SchemeGroupVersion.WithKind("ConfigMap"),
	} {
		list := &unstructured.UnstructuredList{}
		list.SetGroupVersionKind(kind)
		r.must(r.cluster.Client.List(r.t.Context(), list, client.InNamespace(namespace)))
		for _, object := range list.Items {
			for _, name := range []string{"namespace", "uid", "resourceVersion", "creationTimestamp", "managedFields", "generation"} {
				unstructured.RemoveNestedField(object.Object, "metadata", name)
			}
			owners := object.GetOwnerReferences()
			for i := range owners {
				owners[i].UID = ""
			}
			object.SetOwnerReferences(owners)
			objects[kind.Kind+" "+object.GetName()] = &object
		}
	}
	return objects
}

// fact is a field of an object in a snapshot. A missing object has only empty fields.
type fact struct{ object, path, value string }

func TestSameReconcilersReachTheSameStateAsOnControllerRuntime(t *testing.T) {
	t.Parallel()
	for name, size := range cacheSizes {
		t.Run(name+" cache", func(t *testing.T) { compareWithControllerRuntime(t, size) })
	}
}

func compareWithControllerRuntime(t *testing.T, cacheBytes int64) {
	r := newRig(t)
	sites, themes := r.widgets, r.gadgets
	onManager, onWorkers := r.cluster.Namespace(t), r.namespace
	start := func() {
		mgr, err := manager.New(r.cluster.Config, manager.Options{
			Scheme: testbed.NewScheme(), Metrics: metricsserver.Options{BindAddress: "0"},
			Controller: config.Controller{SkipNameValidation: new(true)},
			Cache:      cache.Options{DefaultNamespaces: map[string]cache.Config{onManager: {}}},
			Client:     client.Options{Cache: &client.CacheOptions{Unstructured: true, DisableFor: []client.Object{&corev1.Secret{}}}},
		})
		r.must(err)
		r.must((&siteOperator{sites: sites, themes: themes}).setupWithManager(t.Context(), mgr))
		r.background(mgr.Start)
		for range 2 {
			w := r.worker(func(o *workers.Options) { o.Namespaces, o.CacheBytes = []string{onWorkers}, cacheBytes })
			r.must((&siteOperator{sites: sites, themes: themes}).setupWithWorker(w))
			r.run(w)
		}
	}

	var namespace string
	meta := func(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Namespace: namespace, Name: name} }
	put := func(kind testbed.CRD, name string, spec ...string) {
		r.cluster.Apply(t, kind.Object(namespace, name, specOf(spec...)))
	}
	login := func(user string) {
		r.cluster.Apply(t, &corev1.Secret{ObjectMeta: meta("shop"), StringData: map[string]string{"user": user}})
	}
	steps := []struct {
		name  string
		do    func()
		facts []fact
	}{
		{"objects that were there first", func() {
			r.cluster.Apply(t, &corev1.ConfigMap{ObjectMeta: meta("registry")})
			put(themes, "dark", "colour", "black")
			put(sites, "blog", "theme", "dark", "replicas", "1")
		}, []fact{{"Widget blog", "status.phase", "Ready"}, {"ConfigMap blog", "data.colour", "black"}, {"Gadget dark", "status.sites", "1"}}},
		{"a site whose theme is missing", func() { put(sites, "shop", "theme", "light", "replicas", "2") },
			[]fact{{"Widget shop", "status.phase", "Ready"}, {"ConfigMap registry", "data.shop", "live"}}},
		{"the theme arrives", func() { put(themes, "light", "colour", "white") },
			[]fact{{"ConfigMap shop", "data.colour", "white"}, {"Gadget light", "status.sites", "1"}}},
		{"a site changes theme", func() { put(sites, "blog", "theme", "light", "replicas", "3") },
			[]fact{{"Deployment blog", "spec.replicas", "3"}, {"Gadget dark", "status.sites", "0"}, {"Gadget light", "status.sites", "2"}}},
		{"a theme changes", func() { put(themes, "light", "colour", "cream") },
			[]fact{{"ConfigMap blog", "data.colour", "cream"}, {"ConfigMap shop", "data.colour", "cream"}}},
		{"a Secret arrives", func() { login("ada") }, []fact{{"ConfigMap shop", "data.user", "ada"}}},
		{"the Secret changes", func() { login("bo") }, []fact{{"ConfigMap shop", "data.user", "bo"}}},
		{"the Secret goes", func() { r.delete(&corev1.Secret{ObjectMeta: meta("shop")}) }, []fact{{"ConfigMap shop", "data.user", ""}}},
		{"children are tampered with", func() {
			r.cluster.Patch(t, &appsv1.Deployment{ObjectMeta: meta("blog")}, `{"spec":{"replicas":9}}`)
			r.delete(&corev1.ConfigMap{ObjectMeta: meta("shop")})
		}, []fact{{"Deployment blog", "spec.replicas", "3"}, {"ConfigMap shop", "data.colour", "cream"}}},
		{"an error, a panic and a timer", func() { put(sites, "slow", "theme", "dark", "replicas", "1", "slow", "yes") },
			[]fact{{"Widget slow", "status.phase", "Ready"}}},
		{"a terminal error", func() { put(sites, "wiki", "theme", "dark", "replicas", "many") },
			[]fact{{"Widget wiki", "status.phase", "Invalid"}, {"Deployment wiki", "kind", ""}}},
		{"its cause is mended", func() { put(sites, "wiki", "theme", "dark", "replicas", "1") },
			[]fact{{"Widget wiki", "status.phase", "Ready"}, {"Widget wiki", "status.observed", "2"}}},
		{"a theme goes", func() { r.delete(themes.Object(namespace, "dark", nil)) }, []fact{{"ConfigMap wiki", "data.colour", ""}}},
		// The garbage collector may take half a minute to learn of a new kind, so the children are removed here.
		{"a site goes", func() {
			site := sites.Object(namespace, "shop", nil)
			r.delete(site)
			r.cluster.WaitGone(t, site)
			for _, child := range []client.Object{&appsv1.Deployment{ObjectMeta: meta("shop")}, &corev1.ConfigMap{ObjectMeta: meta("shop")}} {
				r.must(client.IgnoreNotFound(r.cluster.Client.Delete(t.Context(), child)))
			}
		}, []fact{{"ConfigMap registry", "data.shop", ""}, {"ConfigMap registry", "data.blog", "live"}, {"Gadget light", "status.sites", "1"}}},
	}
	for i, step := range steps {
		for _, namespace = range []string{onManager, onWorkers} {
			step.do()
		}
		if i == 0 {
			start()
		}
		r.eventually(func() error {
			want, got := r.snapshot(onManager), r.snapshot(onWorkers)
			for _, f := range step.facts {
				value := ""
				if object := want[f.object]; object != nil {
					value = field(object, f.path)
				}
				if value != f.value {
					return fmt.Errorf("%s: on the manager, %s has %s=%q, not %q", step.name, f.object, f.path, value, f.value)
				}
			}
			if err := same(want, got); err != nil {
				return fmt.Errorf("%s: %w", step.name, err)
			}
			return nil
		})
	}
}
