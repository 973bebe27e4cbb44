package run_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/util/workqueue"
	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/run"
	"github.com/crdbus/crdbus/workers/internal/scope"
)

// object makes JSON from a name and settings such as "team=a". Those that are not named below are labels.
func object(text string) string {
	words := strings.Fields(text)
	if len(words) == 0 {
		return ""
	}
	metadata := &metav1.ObjectMeta{Namespace: "ns", Name: words[0], UID: types.UID(words[0]), ResourceVersion: "5", Labels: map[string]string{}}
	body := map[string]any{"metadata": metadata}
	for _, word := range words[1:] {
		switch name, value, _ := strings.Cut(word, "="); name {
		case "namespace":
			metadata.Namespace = value
		case "finalizer":
			metadata.Finalizers = []string{value}
		case "owner":
			metadata.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "ConfigMap", Name: value, Controller: new(true)}}
		case "type", "data": // Text in place of data does not decode.
			body[name] = value
		default:
			metadata.Labels[name] = value
		}
	}
	data, _ := json.Marshal(body)
	return string(data)
}

// route runs a routing task for the controller's last source. Each change is "BEFORE > AFTER".
func (w *world) route(kind protocol.Kind, changes ...string) protocol.Report {
	w.with(func(s *script) {
		s.changes = nil
		for _, change := range changes {
			before, after, _ := strings.Cut(change, ">")
			s.changes = append(s.changes, object(before), object(after))
		}
	})
	return w.routeTask(protocol.RoutingTask{Kind: kind, AfterSequence: 10})
}

func (w *world) routeTask(route protocol.RoutingTask) protocol.Report {
	w.t.Helper()
	route.Digest, route.Source, route.Finalizers = "build", len(w.runner.State().Controllers[0].Spec.Sources)-1, []string{"ours"}
	w.send(protocol.Task{Route: &route})
	reports := w.takeReports()
	if len(reports) != 1 || reports[0].Routed == nil {
		w.t.Fatalf("the reports of one routing task: %+v", reports)
	}
	return reports[0]
}

// woken lists the names of a report's keys.
func woken(report protocol.Report) string {
	var names []string
	for _, wake := range report.Routed.Wakes {
		if wake.Gone {
			wake.Name += "(gone)"
		}
		names = append(names, wake.Name)
	}
	return strings.Join(names, " ")
}

// events notes what its predicate is asked. The predicate rejects objects labelled ignore=true.
type events []string

func (e *events) predicate() predicate.Predicate {
	judge := func(what string, object ctrlclient.Object) bool {
		if secret, ok := object.(*corev1.Secret); ok && secret.Type != "" {
			what += "+body"
		}
		*e = append(*e, what)
		return object.GetLabels()["ignore"] != "true"
	}
	return predicate.Funcs{
		CreateFunc: func(e event.CreateEvent) bool { return judge("create", e.Object) },
		UpdateFunc: func(e event.UpdateEvent) bool { return judge("update", e.ObjectNew) },
		DeleteFunc: func(e event.DeleteEvent) bool { return judge("delete", e.Object) },
	}
}

// addSource declares a controller whose last source has the given role and kind, and a predicate.
// A Watches source wakes the key that has its object's name.
func (w *world) addSource(spec protocol.Controller, role protocol.Role, kind protocol.Kind) *events {
	seen, source := &events{}, sourceOf(role, kind)
	source.Predicates = []predicate.Predicate{seen.predicate()}
	if role == protocol.Watches {
		source.Handler = &handler.EnqueueRequestForObject{}
	}
	sources := []run.Source{source}
	if role != protocol.For {
		sources = []run.Source{sourceOf(protocol.For, configMaps), source}
	}
	w.add(run.Definition{Spec: spec, Sources: sources})
	return seen
}

type queue = workqueue.TypedRateLimitingInterface[reconcile.Request]

// addHandler declares a controller that watches Pods.
func (w *world) addHandler(onCreate func(context.Context, event.CreateEvent, queue)) {
	source := sourceOf(protocol.Watches, pods)
	source.Handler = handler.Funcs{CreateFunc: onCreate}
	w.add(run.Definition{Sources: []run.Source{sourceOf(protocol.For, configMaps), source}})
}

func requestFor(name string) reconcile.Request {
	return reconcile.Request{NamespacedName: types.NamespacedName{Name: name}}
}

func scopeOf(t *testing.T, kind protocol.Kind, byLabel, byField string) scope.Scope {
	t.Helper()
	selector, err := labels.Parse(byLabel)
	if err != nil {
		t.Fatal(err)
	}
	within, err := scope.New(scheme.Scheme, nil, []scope.Selector{
		{Object: sourceOf(protocol.For, kind).Prototype, Labels: selector, Fields: fields.ParseSelectorOrDie(byField)},
	})
	if err != nil {
		t.Fatal(err)
	}
	return within
}

var claimsA = protocol.Controller{Claim: &protocol.Claim{Path: "metadata.labels.class", Values: []string{"a"}}}

func TestChangesBecomeEventsAndKeys(t *testing.T) {
	everything, teamA := scope.Scope{}, scopeOf(t, configMaps, "team=a", "")
	for _, test := range []struct {
		within               scope.Scope
		spec                 protocol.Controller
		role                 protocol.Role
		change, events, keys string
	}{
		{everything, protocol.Controller{}, protocol.For, "> x", "create", "x"},
		{everything, protocol.Controller{}, protocol.For, "x > x", "update", "x"},
		{everything, protocol.Controller{}, protocol.For, "x >", "delete", "x(gone)"},
		{everything, protocol.Controller{}, protocol.For, "x > x ignore=true", "update", ""},
		{everything, protocol.Controller{}, protocol.For, "x > x ignore=true data=bad", "", "x"},
		{everything, protocol.Controller{}, protocol.For, "x data=bad > x", "create", "x"},
		{everything, protocol.Controller{}, protocol.Owns, "> x", "create", ""},
		{everything, protocol.Controller{}, protocol.Owns, "x owner=a > x owner=b", "update", "b a"},
		{everything, protocol.Controller{}, protocol.Owns, "x owner=a >", "delete", "a"},
		{everything, protocol.Controller{}, protocol.Watches, "x > x", "update", "x"},
		{everything, protocol.Controller{}, protocol.Watches, "x > x data=bad", "delete", "x"},
		{everything, protocol.Controller{}, protocol.Watches, "> x data=bad", "", ""},
		{everything, protocol.Controller{Namespaces: []string{"other"}}, protocol.Watches, "> x", "", ""},
		{teamA, protocol.Controller{}, protocol.For, "x team=b > x team=a", "create", "x"},
		{teamA, protocol.Controller{}, protocol.For, "x team=a > x team=b", "delete", "x"},
		{teamA, protocol.Controller{}, protocol.For, "x team=b > x team=c", "", ""},
		{everything, claimsA, protocol.For, "x class=b > x class=a", "create", "x"},
		{everything, claimsA, protocol.For, "x class=a > x class=b", "update delete", "x"},
		{everything, claimsA, protocol.For, "x class=a > x class=b ignore=true", "update delete", "x"},
		{everything, claimsA, protocol.For, "x class=b > x class=c", "", ""},
		{everything, claimsA, protocol.For, "x class=b >", "", ""},
		{everything, claimsA, protocol.For, "x class=b finalizer=ours > x class=b finalizer=ours", "update", "x"},
		{everything, claimsA, protocol.For, "x class=b finalizer=ours > x class=a finalizer=ours", "update create", "x"},
		{everything, claimsA, protocol.Watches, "x class=b > x class=c", "update", "x"},
	} {
		inWorld(t, test.within, func(w *world) {
			seen := w.addSource(test.spec, test.role, configMaps)
			report := w.route(configMaps, test.change)
			w.equal(fmt.Sprint(test.role, " ", test.change), []string{test.events, test.keys, ""}, []string{strings.Join(*seen, " "), woken(report), report.Error})
		})
	}
}

// This worker may get Secrets but not list them, so their old bodies are out of its reach.
func TestSecretIsFetchedOnlyWhenItsBodyMatters(t *testing.T) {
	within := func(labels, fields string) scope.Scope { return scopeOf(t, secrets, labels, fields) }
	const mine = "x type=mine"
	for _, test := range []struct {
		within scope.Scope
		spec   protocol.Controller
		role   protocol.Role
		// stored is what the API server has by now, or "-" if it must not be asked.
		change, stored, events, keys string
	}{
		{within("", ""), protocol.Controller{}, protocol.Watches, "> x", mine, "create+body", "x"},
		{within("", ""), protocol.Controller{}, protocol.Watches, "> x", "", "create", "x"},
		{within("", ""), protocol.Controller{}, protocol.Watches, "x > x ignore=true", mine + " ignore=true", "create+body update+body", ""},
		{within("", ""), protocol.Controller{}, protocol.Watches, "x >", "", "", "x"},
		{within("", ""), protocol.Controller{}, protocol.For, "x > x", mine + " ignore=true", "create+body update+body", ""},
		{within("", ""), protocol.Controller{}, protocol.Owns, "> x owner=a", mine + " owner=a", "create+body", "a"},
		{within("", ""), protocol.Controller{}, protocol.Owns, "x owner=a > x owner=a", mine + " owner=a", "create+body", "a"},
		{within("", ""), protocol.Controller{}, protocol.Owns, "> x", "-", "", ""},
		{within("", ""), claimsA, protocol.For, "> x class=b", "-", "", ""},
		{within("team=a", ""), protocol.Controller{}, protocol.Watches, "> x", "-", "", ""},
		{within("team=a", ""), protocol.Controller{}, protocol.For, "x team=a > x", "", "", "x"},
		{within("team=a", ""), protocol.Controller{}, protocol.For, "x team=a > x team=a", mine, "", "x"},
		{within("", "metadata.name!=x"), protocol.Controller{}, protocol.Watches, "> x", "-", "", ""},
		{within("", "metadata.namespace=ns,type=mine"), protocol.Controller{}, protocol.Watches, "> x namespace=other", "-", "", ""},
		{within("", "metadata.namespace=ns,type=mine"), protocol.Controller{}, protocol.Watches, "> x", mine, "create+body", "x"},
		{within("", "type=mine"), protocol.Controller{}, protocol.For, "x > x", "x type=other", "", ""},
	} {
		inWorld(t, test.within, func(w *world) {
			seen := w.addSource(test.spec, test.role, secrets)
			w.with(func(s *script) { s.stored = map[string]string{"x": object(test.stored)} })
			report, name := w.route(secrets, test.change), fmt.Sprint(test.role, " ", test.change)
			w.equal(name, []string{test.events, test.keys, ""}, []string{strings.Join(*seen, " "), woken(report), report.Error})
			w.with(func(s *script) { w.equal(name+": it was fetched", test.stored != "-", len(s.fetched) > 0) })
		})
	}
}

func TestFailureKeepsTheKeysThatWereFound(t *testing.T) {
	inWorld(t, scope.Scope{}, func(w *world) {
		w.addSource(protocol.Controller{}, protocol.Watches, secrets)
		w.with(func(s *script) { s.stored = map[string]string{"allowed": object("allowed")} })
		report := w.route(secrets, "> forbidden", "> allowed")
		w.equal("after a refused fetch", []any{protocol.Failed, true, "allowed"}, []any{report.Outcome, report.Routed.Presented, woken(report)})

		w.with(func(s *script) { s.watcherErr = errors.New("no watcher") })
		for _, scan := range []bool{false, true} {
			report = w.routeTask(protocol.RoutingTask{Kind: secrets, Scan: scan})
			w.equal("with no watcher", []any{protocol.Failed, protocol.Routed{}}, []any{report.Outcome, *report.Routed})
		}
	})
}

func TestReadThatFailsInAHandlerFailsTheTask(t *testing.T) {
	inWorld(t, scope.Scope{}, func(w *world) {
		w.addHandler(func(ctx context.Context, _ event.CreateEvent, _ queue) {
			_ = w.client.Kubernetes().Get(ctx, types.NamespacedName{Namespace: "ns", Name: "forbidden"}, &corev1.Secret{})
		})
		w.equal("the outcome", protocol.Failed, w.route(pods, "> x").Outcome)
	})
}

func TestAnOutlineIsJudgedOnlyByItsLabels(t *testing.T) {
	inWorld(t, scopeOf(t, pods, "team=a", "metadata.name!=x"), func(w *world) {
		w.addSource(protocol.Controller{}, protocol.Watches, pods)
		changes := []string{"ignored team=a ignore=true >", "x team=a >", "foreign team=b >"}
		w.equal("the keys of whole bodies", "", woken(w.route(pods, changes...)))
		w.with(func(s *script) { s.outlines = []int{0, 1, 2} })
		w.equal("the keys of outlines", "ignored x", woken(w.route(pods, changes...)))
	})
}

func TestScanPresentsAPageAsInitialCreations(t *testing.T) {
	inWorld(t, scope.Scope{}, func(w *world) {
		w.addHandler(func(_ context.Context, e event.CreateEvent, q queue) {
			q.Add(requestFor(fmt.Sprint(e.IsInInitialList)))
		})
		w.with(func(s *script) { s.page = []string{object("x"), strings.Replace(object("y"), `"5"`, `"9"`, 1)} })
		want := protocol.Routed{NextKey: "next", Presented: true, Wakes: []protocol.Wake{{Key: protocol.Key{Name: "true"}, Resync: true}}}
		report := w.routeTask(protocol.RoutingTask{Kind: pods, Scan: true})
		w.equal("the result", want, *report.Routed)
		var floors protocol.Floors
		floors.Raise(pods.GroupResource(), 9)
		w.equal("the floors", floors, report.Floors)
	})
}

func TestHandlersKeysAreKeptAsGiven(t *testing.T) {
	inWorld(t, scope.Scope{}, func(w *world) {
		w.addHandler(func(_ context.Context, e event.CreateEvent, q queue) {
			if e.Object.GetName() == "fatal" {
				panic("oops")
			}
			q.Add(requestFor(""))
			q.Add(requestFor(""))
			q.AddAfter(requestFor("later"), time.Hour)
			q.Add(requestFor(strings.Repeat("x", protocol.MaxKeyBytes+1)))
		})
		report := w.route(pods, "> fatal", "> x")
		want := protocol.Routed{Through: 12, Presented: true, Wakes: []protocol.Wake{{}, {Key: protocol.Key{Name: "later"}, After: time.Hour}}}
		w.equal("the report", []any{protocol.Done, want}, []any{report.Outcome, *report.Routed})
		w.equal("the panic is logged", true, w.logged("panic: oops"))
		w.equal("the long key is logged", true, w.logged("requests were dropped"))
	})
}

func TestKeysThatOverflowTheReportGoAheadOfIt(t *testing.T) {
	inWorld(t, scope.Scope{}, func(w *world) {
		names := numbered("key", 700)
		w.addHandler(func(_ context.Context, _ event.CreateEvent, q queue) {
			for _, name := range names {
				q.Add(requestFor(name))
			}
		})
		report := w.route(pods, "> x")
		w.equal("keys in the report", 256, len(report.Routed.Wakes))
		w.with(func(s *script) { report.Routed.Wakes = append(s.wakes, report.Routed.Wakes...) })
		w.equal("all keys", strings.Join(names, " "), woken(report))
		w.with(func(s *script) {
			w.equal("the floor of those that went ahead", uint64(5), s.wakeFloors.Of(pods.GroupResource()))
		})
	})
}

func TestTaskOfAnotherBuildFails(t *testing.T) {
	inWorld(t, scope.Scope{}, func(w *world) {
		seen := w.addSource(protocol.Controller{}, protocol.For, configMaps)
		w.with(func(s *script) { s.changes = []string{"", object("x")} })
		w.send(protocol.Task{Route: &protocol.RoutingTask{Digest: "other", Kind: configMaps}}, protocol.Task{Route: &protocol.RoutingTask{Digest: "build", Source: 1}})
		w.equal("the outcomes", []string{"failed", "failed"}, w.takeOutcomes())
		w.equal("events", 0, len(*seen))
	})
}
