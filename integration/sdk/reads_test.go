package sdk

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
)

// readKind is a kind to generate objects and reads for.
type readKind struct {
	schema.GroupVersionKind
	builtIn bool
	// fields are selector terms, which the API server need not all accept.
	fields []string
	body   func(random *rand.Rand) map[string]any
}

var (
	readNames  = []string{"a", "a-b", "a.b", "ab", "b", "c", "0", "z9"}
	labelTerms = []string{"tier=web", "tier!=web", "tier in (web,db)", "tier notin (db)", "tier", "!tier", "tier=", "example.com/rank>1", "example.com/rank<3", "absent=x"}
	nameTerms  = []string{"metadata.name=a", "metadata.name!=b", "metadata.name==a.b", `metadata.name=a\,b`}
)

func (r *rig) readKinds() []readKind {
	spec := func(random *rand.Rand) map[string]any {
		spec := map[string]any{"extra": []any{1.5, nil, "<é\u2028>", int64(1) << 60}}
		if random.IntN(4) > 0 {
			spec["colour"], spec["size"], spec["on"] = pick(random, []string{"red", "a,b", ""}), random.Int64N(3), random.IntN(2) == 0
		}
		return map[string]any{"spec": spec}
	}
	custom := []string{"spec.colour=red", "spec.colour!=red", "spec.colour=", `spec.colour=a\,b`, "spec.size=0", "spec.on=false", "spec.extra=x", "metadata.namespace=" + r.namespace}
	core := corev1.SchemeGroupVersion
	data := func(random *rand.Rand) map[string]any {
		return map[string]any{"data": map[string]any{"k": pick(random, []string{"", "dGV4dA=="})}}
	}
	return []readKind{
		{GroupVersionKind: r.widgets.GVK(), fields: custom, body: spec},
		{GroupVersionKind: r.gadgets.GVK(), fields: custom, body: spec},
		{GroupVersionKind: core.WithKind("ConfigMap"), builtIn: true, fields: []string{"metadata.namespace!=" + r.namespace}, body: data},
		{GroupVersionKind: core.WithKind("Secret"), builtIn: true, fields: []string{"type=Opaque", "data.k=x"}, body: data},
		{
			GroupVersionKind: core.WithKind("Pod"), builtIn: true, fields: []string{"spec.nodeName=n1", "spec.nodeName=", "status.phase!=Running", "spec.restartPolicy=Always"},
			body: func(random *rand.Rand) map[string]any {
				return map[string]any{"spec": map[string]any{"nodeName": pick(random, []string{"", "n1", "n2"}), "containers": []any{specOf("name", "c", "image", "none")}}}
			},
		},
	}
}

// forms gives an empty object and list of the kind: unstructured, metadata-only or typed.
// controller-runtime's metadata client has errors of its own for a malformed key.
func (k readKind) forms(random *rand.Rand, malformed bool) (client.Object, client.ObjectList) {
	var object, list runtime.Object = &unstructured.Unstructured{}, &unstructured.UnstructuredList{}
	listKind := k.GroupVersion().WithKind(k.Kind + "List")
	switch choice := random.IntN(3); {
	case choice == 0 && !malformed:
		object, list = &metav1.PartialObjectMetadata{}, &metav1.PartialObjectMetadataList{}
	case choice == 1 && k.builtIn:
		object, _ = testbed.Scheme.New(k.GroupVersionKind)
		list, _ = testbed.Scheme.New(listKind)
	}
	object.GetObjectKind().SetGroupVersionKind(k.GroupVersionKind)
	list.GetObjectKind().SetGroupVersionKind(listKind)
	return object.(client.Object), list.(client.ObjectList)
}

// answer is a read's outcome, without continue tokens and list versions.
type answer struct {
	Pages     [][]map[string]any
	Remaining []*int64
	Error     string
}

func (a *answer) add(objects ...runtime.Object) {
	var page []map[string]any
	for _, object := range objects {
		content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(object)
		if err != nil {
			a.fail(err)
		}
		if _, loose := object.(runtime.Unstructured); !loose {
			// A typed object has its kind set by a cache, and cleared by a plain client.
			delete(content, "kind")
			delete(content, "apiVersion")
		}
		page = append(page, content)
	}
	// The API server may end a filtered list with an empty page.
	if len(page) > 0 {
		a.Pages = append(a.Pages, page)
	}
}

func (a *answer) fail(err error) { a.Error = fmt.Sprint(apierrors.ReasonForError(err), ": ", err) }

func askGet(ctx context.Context, c client.Reader, key client.ObjectKey, form client.Object) (a answer) {
	object := form.DeepCopyObject().(client.Object)
	if err := c.Get(ctx, key, object); err != nil {
		a.fail(err)
	} else {
		a.add(object)
	}
	return a
}

func askList(ctx context.Context, c client.Reader, form client.ObjectList, options []client.ListOption) (a answer) {
	for token, first := "", true; first || token != ""; first = false {
		list := form.DeepCopyObject().(client.ObjectList)
		if err := c.List(ctx, list, append(options[:len(options):len(options)], client.Continue(token))...); err != nil {
			a.fail(err)
			break
		}
		items, _ := meta.ExtractList(list)
		a.add(items...)
		if token = list.GetContinue(); list.GetRemainingItemCount() != nil {
			a.Remaining = append(a.Remaining, list.GetRemainingItemCount())
		}
	}
	return a
}

func someOf(random *rand.Rand, terms []string) (chosen []string) {
	for range random.IntN(5) / 2 {
		chosen = append(chosen, pick(random, terms))
	}
	return chosen
}

func (r *rig) listOptions(random *rand.Rand, kind readKind, namespace string) []client.ListOption {
	byLabel, byField := someOf(random, labelTerms), someOf(random, slices.Concat(nameTerms, kind.fields))
	if namespace == "" && kind.builtIn {
		byLabel = append(byLabel, "test="+r.namespace) // other tests share these kinds
	}
	options := []client.ListOption{client.InNamespace(namespace), client.Limit(pick(random, []int64{0, 0, 1, 3, 100}))}
	if len(byLabel) > 0 {
		selector, err := labels.Parse(strings.Join(byLabel, ","))
		r.must(err)
		options = append(options, client.MatchingLabelsSelector{Selector: selector})
	}
	if len(byField) > 0 {
		options = append(options, client.MatchingFieldsSelector{Selector: fields.ParseSelectorOrDie(strings.Join(byField, ","))})
	} else if random.IntN(10) == 0 {
		options = append(options, client.MatchingLabels{"tier": "not a label"})
	}
	return options
}

func TestGetAndListEqualTheAPIServers(t *testing.T) {
	r := newIdleRig(t)
	r.gadgets = r.gadgets.ClusterScoped()
	version := &r.widgets.Spec.Versions[0]
	version.SelectableFields = []apiextensionsv1.SelectableField{{JSONPath: ".spec.colour"}, {JSONPath: ".spec.size"}, {JSONPath: ".spec.on"}}
	version.Schema.OpenAPIV3Schema.Properties = map[string]apiextensionsv1.JSONSchemaProps{"spec": {
		Type: "object", XPreserveUnknownFields: new(true),
		Properties: map[string]apiextensionsv1.JSONSchemaProps{"colour": {Type: "string"}, "size": {Type: "integer"}, "on": {Type: "boolean"}},
	}}
	r.cluster.Install(t, r.widgets, r.gadgets)
	r.Start(t)

	// One name is a prefix of the other, which tells apart ways of ordering keys.
	namespaces := []string{r.namespace, r.namespace + "-b"}
	r.cluster.Apply(t, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: namespaces[1]}})
	random, kinds := rand.New(rand.NewPCG(1, 2)), r.readKinds()
	for _, namespace := range namespaces {
		r.cluster.Apply(t, &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "default"}})
		for _, kind := range kinds {
			for _, name := range readNames[random.IntN(3):] {
				object := &unstructured.Unstructured{Object: kind.body(random)}
				object.SetGroupVersionKind(kind.GroupVersionKind)
				object.SetName(name)
				if kind.Kind != "Gadget" {
					object.SetNamespace(namespace)
				}
				set := map[string]string{"test": r.namespace}
				for _, pair := range someOf(random, []string{"tier=web", "tier=db", "tier=", "example.com/rank=2", "example.com/rank=x"}) {
					name, value, _ := strings.Cut(pair, "=")
					set[name] = value
				}
				object.SetLabels(set)
				r.cluster.Apply(t, object)
			}
		}
	}

	proxy := testbed.NewAPIProxy(t, r.cluster.Access)
	w := r.As(proxy.Access).NewWorker(t)
	var started journal
	r.must(w.Controller("reader").For(r.widgets.Empty()).
		Reads(r.gadgets.Empty(), &corev1.ConfigMap{}, &corev1.Secret{}, &corev1.Pod{}).Complete(&started))
	// Only a reconcile's reads are answered from the cache with no request, so one lends its context.
	lent := make(chan context.Context, 1)
	r.must(w.Controller("lender").For(r.gadgets.Empty()).Lease(steadyLease).Complete(act(func(ctx context.Context, key client.ObjectKey) error {
		if key.Name == "z9" && t.Context().Err() == nil {
			lent <- ctx
			<-t.Context().Done()
		}
		return nil
	})))
	r.run(w, "reader", "lender")
	r.await(&started, "z9")
	inReconcile := <-lent

	outcomes := map[string]int{}
	compare := func(what string, ask func(context.Context, client.Reader) answer) {
		want := ask(t.Context(), r.cluster.Client)
		// The second read gets the answer into the cache, the third is spared the bodies, and the last the request.
		for i, ctx := range []context.Context{t.Context(), t.Context(), t.Context(), inReconcile} {
			if err := same(want, ask(ctx, w.Client())); err != nil {
				t.Fatalf("%s, read %d: %v", what, i+1, err)
			}
		}
		reason, _, _ := strings.Cut(want.Error, ":")
		outcomes[fmt.Sprint(reason, min(len(want.Pages), 2))]++
	}
	for range 200 {
		kind, namespace := pick(random, kinds), pick(random, slices.Concat(namespaces, namespaces, []string{"", "", "nowhere", "a/b"}))
		key := client.ObjectKey{Namespace: namespace, Name: pick(random, append(readNames, "missing", "", "a/b", "A b"))}
		object, list := kind.forms(random, namespace == "" || key.Name == "" || strings.Contains(namespace+key.Name, "/"))
		compare(fmt.Sprintf("Get %s %q as %T", kind.Kind, key, object), func(ctx context.Context, c client.Reader) answer {
			return askGet(ctx, c, key, object)
		})
		options := r.listOptions(random, kind, namespace)
		compare(fmt.Sprintf("List %s %v as %T", kind.Kind, options, list), func(ctx context.Context, c client.Reader) answer {
			return askList(ctx, c, list, options)
		})
	}
	for _, outcome := range []string{"0", "1", "2", "NotFound0", "BadRequest0"} {
		if outcomes[outcome] < 10 {
			t.Errorf("the generated reads are too alike: %v", outcomes)
		}
	}
	for _, resource := range []string{"widgets", "gadgets", "configmaps", "pods"} {
		r.must(same(nil, proxy.Requests("/"+resource)))
	}
	if len(proxy.Requests("/secrets")) == 0 {
		t.Error("Secrets were not read from the API server")
	}
}

func TestReadsThatTheWatcherDoesNotAnswer(t *testing.T) {
	r := newRig(t)
	proxy := testbed.NewAPIProxy(t, r.cluster.Access)
	w := r.As(proxy.Access).NewWorker(t)
	var started journal
	r.must(w.Controller("widgets").For(r.widgets.Empty()).Reads(&corev1.ConfigMap{}).Complete(&started))
	widget, gadget := r.put(r.widgets, "one"), r.put(r.gadgets, "one")
	r.run(w, "widgets")
	r.await(&started, "one")

	gotWidget, gotGadget := r.widgets.Empty(), r.gadgets.Empty()
	r.must(w.APIReader().Get(t.Context(), r.key("one"), gotWidget))
	r.must(w.Client().Get(t.Context(), r.key("one"), gotGadget))
	r.must(same([]client.Object{widget, gadget}, []client.Object{gotWidget, gotGadget}))
	r.must(same([]int{1, 1}, []int{len(proxy.Requests("/widgets")), len(proxy.Requests("/gadgets"))}))

	unknownField := []client.ListOption{client.MatchingFields{"data.k": "v"}}
	refusal := askList(t.Context(), w.Client(), &corev1.ConfigMapList{}, unknownField)
	r.must(same(askList(t.Context(), r.cluster.Client, &corev1.ConfigMapList{}, unknownField), refusal))
	r.must(same(true, strings.HasPrefix(refusal.Error, "BadRequest")))

	// LabelSelectorAsSelector(nil) gives this selector, whose text would select everything.
	for _, nothing := range []client.ListOption{
		client.MatchingLabelsSelector{Selector: labels.Nothing()}, client.MatchingFieldsSelector{Selector: fields.Nothing()},
	} {
		list := r.widgets.EmptyList()
		r.must(w.Client().List(t.Context(), list, nothing))
		r.must(same(nil, namesIn(list)))
	}
}
