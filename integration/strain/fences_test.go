package strain_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	failingWidgets = 30
	quietGadgets   = 2000
)

// failWrites runs a worker with one slot. Each reconcile lists the gadgets, and all but those of the
// widget "healthy" then make a write that is to fail, once writing has been set.
func (f *fixture) failWrites(gadgets testbed.CRD, target client.Object) (_ *reader, writing *atomic.Bool) {
	writing = new(atomic.Bool)
	r := f.newReader(1, func(ctx context.Context, c client.Client, name string) (reconcile.Result, error) {
		if err := listGroup(ctx, c, gadgets, quietGadgets); err != nil || name == "healthy" {
			return reconcile.Result{}, err
		}
		if !writing.Load() {
			return reconcile.Result{RequeueAfter: time.Second}, nil
		}
		patch := client.RawPatch(types.MergePatchType, []byte(`{"spec":{"written":true}}`))
		err := c.Patch(ctx, target.DeepCopyObject().(client.Object), patch)
		if !apierrors.IsInternalError(err) && !apierrors.IsTimeout(err) {
			return reconcile.Result{}, errors.Join(errors.New("the write did not fail as it should"), err)
		}
		return reconcile.Result{RequeueAfter: time.Second}, nil
	}, gadgets.Empty())
	r.indexGadgets(gadgets)
	r.run()
	r.awaitRuns(numbered(failingWidgets-1), 1)
	return r, writing
}

func (r *reader) timeOutWrites() {
	r.proxy.Refuse(testbed.Refusal{Code: http.StatusGatewayTimeout, When: func(r testbed.Request) bool { return r.Method == http.MethodPatch }})
}

// servesHealthyKey checks that a key which writes nothing is reconciled after each edit.
func (r *reader) servesHealthyKey() {
	r.f.t.Helper()
	for runs := range 3 {
		r.f.edit("healthy", "")
		r.awaitRuns("healthy", runs+1)
	}
	r.wantLists("gadgets", 0)
	r.neverFailed()
}

func (f *fixture) startWatcherBehindProxy() *testbed.APIProxy {
	proxy := testbed.NewAPIProxy(f.t, f.cluster.Access)
	f.As(proxy.Access).StartWatcher(f.t)
	return proxy
}

func TestWritesThatADeadWebhookRejectsNeedNoFence(t *testing.T) {
	f := newFixture(t, failingWidgets)
	gadgets := f.loadGadgets(quietGadgets)
	webhook := &admissionv1.ValidatingWebhookConfiguration{
		ObjectMeta: metav1.ObjectMeta{Name: testbed.Unique("dead")},
		Webhooks: []admissionv1.ValidatingWebhook{{
			Name: "dead.example.com", AdmissionReviewVersions: []string{"v1"}, SideEffects: new(admissionv1.SideEffectClassNone),
			ClientConfig: admissionv1.WebhookClientConfig{URL: new("https://" + testbed.FreeAddress(t))},
			Rules: []admissionv1.RuleWithOperations{{
				Operations: []admissionv1.OperationType{admissionv1.Update},
				Rule:       admissionv1.Rule{APIGroups: []string{gadgets.Spec.Group}, APIVersions: []string{"*"}, Resources: []string{"gadgets"}},
			}},
		}},
	}
	testbed.Must(t, f.cluster.Client.Create(t.Context(), webhook))
	target := gadgets.Object(f.namespace, numbered(0), nil)
	testbed.Eventually(t, func() error {
		patch := client.RawPatch(types.MergePatchType, fmt.Appendf(nil, `{"spec":{"try":%q}}`, testbed.Unique("try")))
		if err := f.cluster.Client.Patch(t.Context(), target.DeepCopy(), patch); !apierrors.IsInternalError(err) {
			return errors.Join(errors.New("the webhook is not called yet"), err)
		}
		return nil
	})
	f.StartDispatcher(t)
	proxy := f.startWatcherBehindProxy()
	r, writing := f.failWrites(gadgets, target)

	pages := len(listPages(proxy, "gadgets"))
	writing.Store(true)
	r.awaitMoreRuns(numbered(0), 3)
	r.servesHealthyKey()
	testbed.Must(t, wantCount("requests to pass a fence", len(listPages(proxy, "gadgets"))-pages, 0))
}

func TestAWriteThatTimesOutFencesOnlyItsResource(t *testing.T) {
	f := newFixture(t, failingWidgets)
	gadgets := f.loadGadgets(quietGadgets)
	f.StartDispatcher(t)
	proxy := f.startWatcherBehindProxy()
	r, writing := f.failWrites(gadgets, f.widget(numbered(0)))

	gadgetPages, widgetPages := len(listPages(proxy, "gadgets")), len(listPages(proxy, "widgets"))
	r.timeOutWrites()
	writing.Store(true)
	r.awaitMoreRuns(numbered(0), 3)
	r.servesHealthyKey()
	testbed.Must(t, wantCount("requests to pass a fence of gadgets", len(listPages(proxy, "gadgets"))-gadgetPages, 0))
	if len(listPages(proxy, "widgets")) == widgetPages {
		t.Error("the widgets passed no fence")
	}
}

func TestKeysThatWaitForAFenceHoldNoSlot(t *testing.T) {
	f := newFixture(t, failingWidgets)
	gadgets := f.loadGadgets(quietGadgets)
	f.StartDispatcher(t)
	proxy := f.startWatcherBehindProxy()
	r, writing := f.failWrites(gadgets, gadgets.Object(f.namespace, numbered(0), nil))

	release := holdLists(proxy, "gadgets") // No fence can be passed.
	r.timeOutWrites()
	writing.Store(true)
	f.awaitDelay(protocol.DelayCatchingUp)
	eachWroteOnce := func() error { return wantCount("writes", len(r.proxy.Requests("/gadgets/")), failingWidgets) }
	testbed.Eventually(t, eachWroteOnce)
	f.awaitStatus(func(c protocol.ControllerStatus) bool { return c.Keys.Running == failingWidgets })
	r.servesHealthyKey()
	testbed.Must(t, eachWroteOnce())

	release()
	r.awaitMoreRuns(numbered(0), 1)
	r.neverFailed()
}

func TestDeleteAllOfOnAKindWithNoBookmarksPassesItsFenceOnce(t *testing.T) {
	const events = 520
	f := newFixture(t, 1)
	var creating errgroup.Group
	creating.SetLimit(16)
	for i := range events {
		creating.Go(func() error {
			return f.cluster.Client.Create(t.Context(), &corev1.Event{
				ObjectMeta:     metav1.ObjectMeta{Namespace: f.namespace, Name: numbered(i)},
				InvolvedObject: corev1.ObjectReference{Namespace: f.namespace},
			})
		})
	}
	testbed.Must(t, creating.Wait())
	f.StartDispatcher(t)
	proxy := f.startWatcherBehindProxy()
	var deleted atomic.Bool
	r := f.newReader(1, func(ctx context.Context, c client.Client, _ string) (reconcile.Result, error) {
		again := reconcile.Result{RequeueAfter: 500 * time.Millisecond}
		if !deleted.Swap(true) {
			// The second write takes the cluster's version past that of the last Event.
			return again, errors.Join(
				c.DeleteAllOf(ctx, &corev1.Event{}, client.InNamespace(f.namespace), client.MatchingFields{"metadata.name": numbered(0)}),
				c.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: f.namespace, Name: "later"}}))
		}
		var list corev1.EventList
		if err := c.List(ctx, &list, client.InNamespace(f.namespace)); err != nil {
			return again, err
		}
		return again, wantCount("Events", len(list.Items), events-1)
	}, &corev1.Event{})
	var wholeLists atomic.Int64
	proxy.Intercept(func(w http.ResponseWriter, request *http.Request, next http.Handler) {
		query, metadataOnly := request.URL.Query(), strings.Contains(request.Header.Get("Accept"), "PartialObjectMetadata")
		if strings.HasSuffix(request.URL.Path, "/events") && !query.Has("watch") && !query.Has("continue") && !metadataOnly {
			wholeLists.Add(1)
		}
		next.ServeHTTP(w, request)
	})
	r.run()

	r.awaitRuns(numbered(0), 3)
	requests := len(proxy.Requests("/events"))
	testbed.Consistently(t, 8*time.Second, func() error {
		return wantCount("more requests for Events", len(proxy.Requests("/events"))-requests, 0)
	})
	r.awaitMoreRuns(numbered(0), 1)
	testbed.Must(t, wantCount("lists of Events", int(wholeLists.Load()), 1))
	r.wantLists("events", 0)
	r.neverFailed()
}

func TestAFenceIsPassedThroughASlowAPIServer(t *testing.T) {
	f := newFixture(t, 1)
	gadgets := f.loadGadgets(quietGadgets)
	f.StartDispatcher(t)
	proxy := f.startWatcherBehindProxy()
	r := f.newReader(1, listsGroup(gadgets, quietGadgets), gadgets.Empty())
	r.indexGadgets(gadgets)
	r.run()
	r.awaitRuns(numbered(0), 1)

	watches := proxy.OpenWatches("/gadgets")
	proxy.DelayRequests(4 * time.Second)
	f.cluster.Namespace(t) // This write takes the cluster's version past that of the gadgets.
	testbed.Must(t, r.worker.Wake(t.Context(), controllerName, client.ObjectKey{Namespace: f.namespace, Name: "woken"}))
	r.awaitRuns("woken", 1)
	r.wantLists("gadgets", 0)
	r.neverFailed()
	if !slices.ContainsFunc(proxy.OpenWatches("/gadgets"), func(w testbed.Request) bool { return w.Query.Encode() == watches[0].Query.Encode() }) {
		t.Error("the kind's watch was interrupted, which delays its events")
	}
	proxy.DelayRequests(0)
}
