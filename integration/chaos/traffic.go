package chaos

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/chaos/history"
	"github.com/crdbus/crdbus/integration/testbed"
)

const (
	widgetCount   = 16
	deferredCount = 3
	bundleCount   = 4
	// ticketCount is how many tickets exist before the oldest is deleted, beside the untouched ones.
	ticketCount = 8
	maxEditGap  = 150 * time.Millisecond
)

var (
	widgetCRD = testbed.NewCRDIn(history.Group, history.KindWidget)
	gadgetCRD = testbed.NewCRDIn(history.Group, history.KindGadget)
	choreCRD  = testbed.NewCRDIn(history.Group, history.KindChore)
	ticketCRD = testbed.NewCRDIn(history.Group, history.KindTicket)
	relicCRD  = testbed.NewCRDIn(history.Group, history.KindRelic)
	bundleCRD = testbed.NewCRDIn(history.Group, history.KindBundle)

	// choreLengths make sure that a fault meets reconciles of every age.
	choreLengths = []time.Duration{3 * time.Second, 12 * time.Second, 30 * time.Second, time.Minute, 2 * time.Minute, 5 * time.Minute}

	widgets   = widgetCRD.GVR()
	gadgets   = gadgetCRD.GVR()
	tickets   = ticketCRD.GVR()
	bundles   = bundleCRD.GVR()
	children  = corev1.SchemeGroupVersion.WithResource("configmaps")
	deferreds = schema.GroupVersionResource{Group: "crdbus.dev", Version: "v1alpha1", Resource: "deferreds"}
)

// traffic stands for the cluster's users. It makes one request at a time, and does not mind which
// succeed: checkpoints go by what the cluster holds.
type traffic struct {
	cluster *testbed.Cluster
	history *history.File
	values  int
	// tickets has the names that may be in use, oldest first.
	tickets []string
}

func (t *traffic) objects(resource schema.GroupVersionResource) dynamic.ResourceInterface {
	return t.cluster.Dynamic.Resource(resource).Namespace(history.Namespace)
}

func (t *traffic) nextValue() string {
	t.values++
	return strconv.Itoa(t.values)
}

func secret() *corev1.Secret {
	return &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: history.Namespace, Name: history.SecretName}}
}

func (t *traffic) populate(test testbed.T, planted string) {
	t.cluster.Install(test, widgetCRD, choreCRD, ticketCRD, relicCRD, bundleCRD)
	s := secret()
	s.Data = map[string][]byte{history.SecretKey: []byte(planted), "value": []byte(t.nextValue())}
	s.Annotations = map[string]string{corev1.LastAppliedConfigAnnotation: fmt.Sprintf(`{"stringData":{%q:%q}}`, history.SecretKey, planted)}
	t.cluster.Apply(test, s)
	for _, name := range []string{history.FailingKey, history.HangingKey, history.AlarmKey, history.BystanderKey} {
		testbed.Must(test, t.edit(test.Context(), name, history.Spec{}))
	}
	for i := range widgetCount {
		testbed.Must(test, t.editWidget(test.Context(), i, 0))
	}
	for i, length := range choreLengths {
		t.cluster.Apply(test, choreCRD.Object(history.Namespace, fmt.Sprint("chore-", i), object{"workMillis": length.Milliseconds()}))
	}
	for i := range history.UntouchedCount {
		name := history.UntouchedName(i)
		t.cluster.Apply(test, ticketCRD.Object(history.Namespace, name, nil), relicCRD.Object(history.Namespace, name, nil))
		testbed.Must(test, t.editBundle(test.Context(), name))
	}
	for range ticketCount {
		testbed.Must(test, t.turnTickets(test.Context()))
	}
}

func (t *traffic) run(ctx context.Context, seed uint64) {
	random := rand.New(rand.NewPCG(seed, 0))
	for ctx.Err() == nil {
		stepCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
		what, err := t.step(stepCtx, random.IntN(130), random.IntN(widgetCount), between(random, 0, 600*time.Millisecond))
		cancel()
		if err == nil {
			t.history.Record(history.Event{Type: history.Edited, Detail: what})
		}
		time.Sleep(between(random, 0, maxEditGap))
	}
}

// step does one thing, which draw chooses by falling into its share of the numbers below 130.
func (t *traffic) step(ctx context.Context, draw, i int, work time.Duration) (what string, err error) {
	widget, deferred, bundle := widgetName(i), fmt.Sprint("deferred-", i%deferredCount), fmt.Sprint("bundle-", i%bundleCount)
	switch {
	case draw < 15:
		return "edit " + widget + " slowly", t.editWidget(ctx, i, work)
	case draw < 62:
		return "edit " + widget, t.editWidget(ctx, i, 0)
	case draw < 68:
		return "delete " + widget, t.objects(widgets).Delete(ctx, widget, metav1.DeleteOptions{})
	case draw < 85:
		return "delete a child", t.deleteChild(ctx, i)
	case draw < 88:
		patch := fmt.Appendf(nil, `{"stringData":{"value":%q}}`, t.nextValue())
		return "edit the Secret", t.cluster.Client.Patch(ctx, secret(), client.RawPatch(types.MergePatchType, patch))
	case draw < 95:
		return "edit " + deferred, t.editDeferred(ctx, deferred)
	case draw < 96:
		return "delete " + deferred, t.objects(deferreds).Delete(ctx, deferred, metav1.DeleteOptions{})
	case draw < 98:
		return "install gadgets", t.cluster.Client.Create(ctx, gadgetCRD.DeepCopy())
	case draw < 100:
		return "remove gadgets", t.cluster.Client.Delete(ctx, gadgetCRD.DeepCopy())
	case draw < 108:
		return "edit " + bundle, t.editBundle(ctx, bundle)
	case draw < 110:
		return "delete " + bundle, t.objects(bundles).Delete(ctx, bundle, metav1.DeleteOptions{})
	}
	return "turn the tickets", t.turnTickets(ctx)
}

func (t *traffic) editBundle(ctx context.Context, name string) error {
	return t.apply(ctx, bundles, bundleCRD.Object(history.Namespace, name, object{"value": t.nextValue()}))
}

// turnTickets creates a ticket, and deletes the oldest.
func (t *traffic) turnTickets(ctx context.Context) error {
	name := "ticket-" + t.nextValue()
	t.tickets = append(t.tickets, name)
	err := t.apply(ctx, tickets, ticketCRD.Object(history.Namespace, name, nil))
	if len(t.tickets) <= ticketCount {
		return err
	}
	oldest := t.tickets[0]
	t.tickets = t.tickets[1:]
	return errors.Join(err, t.objects(tickets).Delete(ctx, oldest, metav1.DeleteOptions{}))
}

func widgetName(i int) string { return fmt.Sprint("widget-", i) }

func (t *traffic) editWidget(ctx context.Context, i int, work time.Duration) error {
	return t.edit(ctx, widgetName(i), history.Spec{WorkMillis: work.Milliseconds(), HasGadget: i%4 == 0, UsesSecret: i%5 == 1})
}

// edit gives a widget a new value, creating it if need be.
func (t *traffic) edit(ctx context.Context, name string, spec history.Spec) error {
	spec.Value = t.nextValue()
	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(&spec)
	if err != nil {
		return err
	}
	return t.apply(ctx, widgets, widgetCRD.Object(history.Namespace, name, content))
}

func (t *traffic) editDeferred(ctx context.Context, name string) error {
	gadget := gadgetCRD.Object(history.Namespace, name, map[string]any{"value": t.nextValue()})
	wrapper := &unstructured.Unstructured{Object: map[string]any{"spec": map[string]any{"object": gadget.Object}}}
	wrapper.SetGroupVersionKind(deferreds.GroupVersion().WithKind("Deferred"))
	wrapper.SetName(name)
	return t.apply(ctx, deferreds, wrapper)
}

func (t *traffic) apply(ctx context.Context, resource schema.GroupVersionResource, object *unstructured.Unstructured) error {
	_, err := t.objects(resource).Apply(ctx, object.GetName(), object, metav1.ApplyOptions{FieldManager: "traffic", Force: true})
	return err
}

func (t *traffic) deleteChild(ctx context.Context, i int) error {
	list, err := t.objects(children).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	touchable := slices.DeleteFunc(list.Items, func(child unstructured.Unstructured) bool { return history.IsUntouched(child.GetName()) })
	if len(touchable) == 0 {
		return nil
	}
	return t.objects(children).Delete(ctx, touchable[i*len(touchable)/widgetCount].GetName(), metav1.DeleteOptions{})
}
