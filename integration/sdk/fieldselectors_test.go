package sdk

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

// fieldCase is a built-in kind, some objects of it, and field selectors that tell them apart.
type fieldCase struct {
	apiVersion, kind string
	clusterScoped    bool
	// bodies are in YAML. NS stands for the test's namespace.
	bodies []string
	// confining are tried in Options.Selectors and in Lists, and listing only in Lists.
	confining, listing []string
}

const (
	podSpec = "containers: [{name: c, image: none}]"
	jobSpec = "spec: {completions: 5, template: {spec: {restartPolicy: Never, " + podSpec + "}}}"
	rcSpec  = "spec: {replicas: 0, template: {metadata: {labels: {rc: x}}, spec: {" + podSpec + "}}}"
)

var fieldCases = []fieldCase{
	{
		apiVersion: "v1", kind: "Node", clusterScoped: true,
		bodies:    []string{"spec: {}", "spec: {unschedulable: true}"},
		confining: []string{"spec.unschedulable=false", "spec.unschedulable!=false", "spec.unschedulable="},
	},
	{
		apiVersion: "v1", kind: "Pod",
		bodies: []string{
			"spec: {" + podSpec + "}",
			"{spec: {hostNetwork: true, nodeName: n1, schedulerName: mine, restartPolicy: Never, " + podSpec + "}, status: {podIP: 10.0.0.1, podIPs: [{ip: 10.0.0.1}]}}",
		},
		confining: []string{"spec.hostNetwork=false", "spec.host=n1", "status.podIP=10.0.0.1"},
		listing: []string{
			"spec.nodeName=", "spec.schedulerName=mine", "spec.restartPolicy=Always", "spec.serviceAccountName=", "status.phase=Pending",
			"status.podIPs=", "status.podIPs=10.0.0.1", "status.podIP=", "status.nominatedNodeName=",
		},
	},
	{
		apiVersion: "batch/v1", kind: "Job",
		bodies:    []string{jobSpec, "{" + jobSpec + ", status: {succeeded: 2}}"},
		confining: []string{"status.successful=0", "status.successful=2"},
	},
	{
		apiVersion: "v1", kind: "ReplicationController",
		bodies:    []string{rcSpec, "{" + rcSpec + ", status: {replicas: 2}}"},
		confining: []string{"status.replicas=0"}, listing: []string{"status.replicas=2"},
	},
	{
		apiVersion: "v1", kind: "Event",
		bodies: []string{
			"{involvedObject: {namespace: NS, kind: Pod, name: a}, reason: Old, type: Normal, source: {component: old}}",
			"{involvedObject: {namespace: NS, kind: Job, name: b, uid: u}, reason: New, type: Warning, reportingComponent: new}",
			"{involvedObject: {namespace: NS, fieldPath: spec}, source: {component: old}, reportingComponent: new}",
		},
		confining: []string{"source=old", "source=new"},
		listing:   []string{"reportingComponent=new", "reason=Old", "type=", "involvedObject.kind=Pod", "involvedObject.uid=u", "involvedObject.fieldPath=spec"},
	},
	{
		apiVersion: "events.k8s.io/v1", kind: "Event", // These are the objects of the case above.
		confining: []string{"reportingController=new", "regarding.name=a"},
		listing:   []string{"reason=New", "type=Normal", "regarding.kind=Job", "regarding.uid=", "regarding.fieldPath=spec"},
	},
	{
		apiVersion: "v1", kind: "Service",
		bodies:    []string{"spec: {clusterIP: None}", "spec: {type: ExternalName, externalName: example.com}"},
		confining: []string{"spec.type=ClusterIP"}, listing: []string{"spec.clusterIP=None", "spec.clusterIP="},
	},
	{
		apiVersion: "resource.k8s.io/v1", kind: "ResourceSlice", clusterScoped: true,
		bodies: []string{
			"spec: {driver: a.example.com, nodeName: n1, pool: {name: p, resourceSliceCount: 1}}",
			"spec: {driver: b.example.com, allNodes: true, pool: {name: q, resourceSliceCount: 1}}",
		},
		confining: []string{"spec.nodeName="}, listing: []string{"spec.driver=a.example.com", "spec.pool.name=q"},
	},
	{
		apiVersion: "v1", kind: "Secret",
		bodies:    []string{"{}", "type: example.com/other"},
		confining: []string{"type=Opaque", "type!=Opaque"},
	},
}

func (c fieldCase) String() string { return c.apiVersion + " " + c.kind }

func (c fieldCase) empty() *unstructured.Unstructured {
	return &unstructured.Unstructured{Object: map[string]any{"apiVersion": c.apiVersion, "kind": c.kind}}
}

// names lists as the hook workers do, which lets the watcher answer even for Secrets.
func (c fieldCase) names(ctx context.Context, from client.Reader, options ...client.ListOption) (names []string, _ error) {
	list := &metav1.PartialObjectMetadataList{TypeMeta: metav1.TypeMeta{APIVersion: c.apiVersion, Kind: c.kind + "List"}}
	err := from.List(ctx, list, append(options, workers.SecretOutlines{})...)
	for _, item := range list.Items {
		names = append(names, item.Name)
	}
	return names, err
}

func (r *rig) createFieldCase(c fieldCase) {
	r.t.Helper()
	for i, body := range c.bodies {
		object := c.empty()
		r.must(yaml.Unmarshal([]byte(strings.ReplaceAll(body, "NS", r.namespace)), &object.Object))
		object.SetName(fmt.Sprint(r.namespace, "-", i))
		if !c.clusterScoped {
			object.SetNamespace(r.namespace)
		}
		status, hasStatus := object.Object["status"]
		r.must(r.cluster.Client.Create(r.t.Context(), labelled(object, "test", r.namespace)))
		if hasStatus {
			object.Object["status"] = status
			r.must(r.cluster.Client.Status().Update(r.t.Context(), object))
		}
	}
}

func byFields(text string) client.ListOption {
	return client.MatchingFieldsSelector{Selector: fields.ParseSelectorOrDie(text)}
}

func TestFieldSelectorsOnBuiltInKindsSelectWhatTheAPIServerDoes(t *testing.T) {
	r := newIdleRig(t)
	ctx, ours := t.Context(), client.MatchingLabels{"test": r.namespace}
	for _, c := range fieldCases {
		r.createFieldCase(c)
	}
	r.Start(t)
	selected := func(c fieldCase, selector string) []string {
		names, err := c.names(ctx, r.cluster.Client, ours, byFields(selector))
		r.must(err)
		return names
	}

	proxy := testbed.NewAPIProxy(t, r.cluster.Access)
	lister := r.As(proxy.Access).NewWorker(t)
	builder := lister.Controller("lister").For(&corev1.LimitRange{})
	for _, c := range fieldCases {
		builder.Reads(c.empty())
	}
	r.must(builder.Complete(&journal{}))
	r.run(lister, "lister")
	for _, c := range fieldCases {
		for _, selector := range slices.Concat(c.confining, c.listing) {
			for _, selector := range []string{selector, strings.Replace(strings.Replace(selector, "!=", "=", 1), "=", "!=", 1)} {
				want := selected(c, selector)
				// The worker's catalog may be a moment behind the dispatcher's, and then the API server answers.
				r.eventually(func() error {
					before := len(proxy.Requests(""))
					got, err := c.names(ctx, lister.Client(), ours, byFields(selector))
					r.must(err)
					if err := same(want, got); err != nil {
						t.Fatalf("List of %s by %s: %v", c, selector, err)
					}
					if c.kind != "Secret" && len(proxy.Requests("")) > before {
						return fmt.Errorf("the watcher did not answer a List of %s by %s", c, selector)
					}
					return nil
				})
			}
		}
	}

	// A worker has one selector for each kind, so each round takes the next of every kind's.
	for round := range 3 {
		cases := slices.DeleteFunc(slices.Clone(fieldCases), func(c fieldCase) bool { return len(c.confining) <= round })
		w := r.worker(func(o *workers.Options) {
			for _, c := range cases {
				o.Selectors = append(o.Selectors, workers.Selector{
					Object: c.empty(), Labels: labels.SelectorFromSet(labels.Set(ours)), Fields: fields.ParseSelectorOrDie(c.confining[round]),
				})
			}
		})
		var keys journal
		var wantKeys []string
		for _, c := range cases {
			r.must(w.Controller(c.String()).For(c.empty()).Complete(act(func(_ context.Context, key client.ObjectKey) error {
				keys.note("%s %s", c, key.Name)
				return nil
			})))
			for _, name := range selected(c, c.confining[round]) {
				wantKeys = append(wantKeys, fmt.Sprint(c, " ", name))
			}
		}
		stop := r.run(w)
		r.awaitOnly(&keys, wantKeys...)
		for _, c := range cases {
			want := selected(c, c.confining[round])
			listed, err := c.names(ctx, w.Client())
			r.must(err)
			var got []string
			for _, name := range selected(c, "") {
				err := w.Client().Get(ctx, r.key(name), c.empty())
				r.must(client.IgnoreNotFound(err))
				if err == nil {
					got = append(got, name)
				}
			}
			if err := same([][]string{want, want}, [][]string{listed, got}); err != nil {
				t.Errorf("List and Get of %s within %s: %v", c, c.confining[round], err)
			}
		}
		stop()
	}
}

func TestTheTableOfSelectableFieldsIsTheAPIServers(t *testing.T) {
	r := newIdleRig(t)
	lists, err := discovery.NewDiscoveryClientForConfigOrDie(r.cluster.Config).ServerPreferredResources()
	if !discovery.IsGroupDiscoveryFailedError(err) { // Other tests' kinds come and go.
		r.must(err)
	}
	var kinds []protocol.Kind
	// The API server computes the first two for some kinds, yet lets no selector use them.
	candidates := []string{"name", "spec.leaseName"}
	for _, list := range lists {
		gv, _ := schema.ParseGroupVersion(list.GroupVersion)
		for _, resource := range list.APIResources {
			if testbed.Scheme.IsVersionRegistered(gv) && slices.Contains(resource.Verbs, "watch") {
				kind := protocol.Kind{KindID: protocol.KindID{Group: gv.Group, Version: gv.Version, Resource: resource.Name}, Kind: resource.Kind, Namespaced: resource.Namespaced}
				kinds = append(kinds, kind)
				candidates = append(candidates, document.SelectableFields(kind)...)
			}
		}
	}
	candidates = slices.Compact(slices.Sorted(slices.Values(candidates)))
	if len(kinds) < 40 {
		t.Fatalf("discovery gave only %d built-in kinds", len(kinds))
	}

	config := rest.CopyConfig(r.cluster.Config)
	config.WarningHandlerWithContext = rest.NoWarnings{} // Some of the kinds are deprecated.
	server := dynamic.NewForConfigOrDie(config)
	for _, kind := range kinds {
		selectable := document.SelectableFields(kind)
		tried := candidates
		if len(selectable) == 2 && slices.Contains(selectable, "metadata.namespace") {
			tried = append([]string{"name", "type", "status.replicas", "status.successful", "status.phase"}, selectable...)
		}
		for _, name := range tried {
			_, err := server.Resource(kind.GroupResource().WithVersion(kind.Version)).List(t.Context(), metav1.ListOptions{FieldSelector: name + "=x", ResourceVersion: "0"})
			if !apierrors.IsBadRequest(err) {
				r.must(err)
			}
			if inTable := slices.Contains(selectable, name); inTable != (err == nil) {
				t.Errorf("%s by %s: in the table %t, and the API server says %v", kind.GroupResource(), name, inTable, err)
			}
		}
	}
}

func TestAFieldThatABuiltInKindCannotBeSelectedByIsRefused(t *testing.T) {
	r := newIdleRig(t)
	for field, object := range map[string]client.Object{
		"spec.unschedulabel": &corev1.Node{},
		"metadata.namespace": workers.Resource("v1", "nodes"),
		"data.mode":          &corev1.ConfigMap{},
		"status.replicas":    workers.Resource("apps/v1", "replicasets"),
		"spec.group":         &apiextensionsv1.CustomResourceDefinition{},
	} {
		options := r.WorkerOptions(t)
		options.Selectors = []workers.Selector{{Object: object, Fields: fields.OneTermEqualSelector(field, "x")}}
		_, err := workers.New(options)
		r.mustMention(err, "Options.Selectors", fmt.Sprintf("%q", field), "only by metadata.name")
	}
}

func TestAFieldThatACRDHasNotMadeSelectableIsAnErrorUntilItIs(t *testing.T) {
	r := newRig(t)
	r.put(r.widgets, "red", "colour", "red")
	r.put(r.widgets, "blue", "colour", "blue")
	var keys journal
	w := r.worker(func(o *workers.Options) {
		o.Instance = "red"
		o.Selectors = []workers.Selector{{Object: r.widgets.Empty(), Fields: fields.OneTermEqualSelector("spec.colour", "red")}}
	})
	r.must(w.Controller("widgets").For(r.widgets.Empty()).Complete(&keys))
	r.run(w)
	r.awaitStatus("red/widgets", "naming the remedy", func(s protocol.ControllerStatus) bool {
		return strings.Contains(string(protocol.Encode(s)), "selectableFields")
	})
	r.mustMention(w.Client().Get(t.Context(), r.key("red"), r.widgets.Empty()), `"spec.colour"`, "selectableFields")
	r.mustMention(w.Client().List(t.Context(), r.widgets.EmptyList()), `"spec.colour"`, "selectableFields")
	r.must(same(nil, keys.all()))

	version := &r.widgets.Spec.Versions[0]
	version.SelectableFields = []apiextensionsv1.SelectableField{{JSONPath: ".spec.colour"}}
	version.Schema.OpenAPIV3Schema.Properties = map[string]apiextensionsv1.JSONSchemaProps{
		"spec": {Type: "object", Properties: map[string]apiextensionsv1.JSONSchemaProps{"colour": {Type: "string"}}},
	}
	r.cluster.Install(t, r.widgets)
	r.awaitOnly(&keys, "red")
	r.must(w.Client().Get(t.Context(), r.key("red"), r.widgets.Empty()))
}

func TestReadsAskForNoSecretThatASelectorRulesOutByItsKey(t *testing.T) {
	r := newIdleRig(t)
	other := r.cluster.Namespace(t)
	for _, meta := range []metav1.ObjectMeta{r.meta("ours"), r.meta("hidden"), {Namespace: other, Name: "theirs"}} {
		r.must(r.cluster.Client.Create(t.Context(), &corev1.Secret{ObjectMeta: meta}))
	}
	proxy := testbed.NewAPIProxy(t, r.cluster.Access)
	c := r.As(proxy.Access).NewWorker(t, func(o *workers.Options) {
		o.Selectors = []workers.Selector{{Object: &corev1.Secret{}, Fields: fields.ParseSelectorOrDie("metadata.name!=hidden,metadata.namespace=" + r.namespace)}}
	}).Client()

	for _, key := range []client.ObjectKey{r.key("hidden"), {Namespace: other, Name: "theirs"}} {
		r.must(same(true, apierrors.IsNotFound(c.Get(t.Context(), key, &corev1.Secret{}))))
	}
	var list corev1.SecretList
	r.must(c.List(t.Context(), &list, client.InNamespace(other)))
	r.must(same(0, len(list.Items)))
	r.must(c.List(t.Context(), &list))
	r.must(same(1, len(list.Items)))
	requests := proxy.Requests("/secrets")
	r.must(same(1, len(requests)))
	r.must(same("/api/v1/namespaces/"+r.namespace+"/secrets", requests[0].Path))
}
