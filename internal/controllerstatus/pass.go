package controllerstatus

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/crdbus/crdbus/internal/protocol"
)

// restAfterWrite is how long an object is left alone, by the urgency of its next change.
var restAfterWrite = map[urgency]time.Duration{news: time.Second, traffic: 5 * time.Second}

type change struct {
	object  *Object
	urgency urgency
}

// pass brings the objects in line with the dispatcher, as far as the rate allows. One object
// that cannot be written does not hold up the others.
func (w *Writer) pass(ctx context.Context) {
	failure := w.removeForgotten(ctx)
	snapshot := w.dispatcher.Status(ctx)
	if !snapshot.Settled {
		return
	}
	for _, change := range w.changes(ctx, snapshot) {
		if !w.term.Valid() || !w.budget.Allow() {
			break
		}
		failure = cmp.Or(failure, w.write(ctx, change.object))
	}
	switch {
	case ctx.Err() != nil:
	case failure != nil:
		w.fail(failure)
	case snapshot.WatcherUp:
		w.term.Note(NoteCurrent)
	default:
		w.term.Note(NoteNoWatcher)
	}
}

func (w *Writer) known() (objects map[string]*Object, retired sets.Set[string]) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return maps.Clone(w.objects), w.retired.Clone()
}

// changes returns the writes that are due, the most urgent and longest overdue first.
func (w *Writer) changes(ctx context.Context, snapshot protocol.Status) []change {
	objects, retired := w.known()
	controllers := map[string]protocol.ControllerStatus{}
	for name, object := range objects {
		controllers[name] = remembered(object.Status)
	}
	for _, controller := range snapshot.Controllers {
		controllers[controller.Name] = controller
		object := objects[controller.Name]
		if object != nil && !retired.Has(controller.Name) && !sets.New(controller.Finalizers...).HasAll(object.Status.Finalizers...) {
			w.dispatcher.Remember(ctx, controller.Name, object.Status.Finalizers)
		}
	}

	var changes []change
	now := time.Now()
	for name, controller := range controllers {
		before := objects[name]
		if before == nil {
			before = w.newObject(name)
		}
		after := *before
		after.Status = describe(controller, snapshot.WatcherUp, before.Status, now)
		urgency := compare(before.Status, after.Status)
		if urgency != unchanged && !retired.Has(name) && now.Sub(w.writtenAt[name]) >= restAfterWrite[urgency] {
			changes = append(changes, change{&after, urgency})
		}
	}
	slices.SortFunc(changes, func(a, b change) int {
		return cmp.Or(cmp.Compare(b.urgency, a.urgency), w.writtenAt[a.object.Spec.Name].Compare(w.writtenAt[b.object.Spec.Name]))
	})
	return changes
}

func (w *Writer) newObject(controller string) *Object {
	spec := Spec{Name: controller, Lease: w.lease}
	return &Object{
		TypeMeta:   metav1.TypeMeta{APIVersion: Resource.GroupVersion().String(), Kind: "Controller"},
		ObjectMeta: metav1.ObjectMeta{Name: spec.ObjectName(), Labels: map[string]string{busLabel: hash(w.lease)}},
		Spec:       spec,
	}
}

func (w *Writer) write(ctx context.Context, object *Object) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(object)
	if err != nil {
		return err
	}
	raw := &unstructured.Unstructured{Object: content}
	if object.ResourceVersion == "" {
		raw, err = w.create(ctx, raw)
	} else {
		raw, err = w.client.Update(ctx, raw, metav1.UpdateOptions{})
	}
	w.writtenAt[object.Spec.Name] = time.Now()
	if err == nil {
		w.observe(sighting{object: raw})
	}
	if apierrors.IsNotFound(err) && object.ResourceVersion != "" {
		// It may have come and gone between two of the informer's lists. The next pass creates it.
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.objects, object.Spec.Name)
		return nil
	}
	if apierrors.IsConflict(err) {
		return nil // the informer brings what changed
	}
	return err
}

// create takes back an object that has lost its label, and so is missing from the watch.
func (w *Writer) create(ctx context.Context, raw *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	created, err := w.client.Create(ctx, raw, metav1.CreateOptions{})
	if !apierrors.IsAlreadyExists(err) {
		return created, err
	}
	existing, err := w.client.Get(ctx, raw.GetName(), metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	existing.SetLabels(raw.GetLabels())
	existing.Object["spec"] = raw.Object["spec"]
	return w.client.Update(ctx, existing, metav1.UpdateOptions{})
}

// removeForgotten answers the ForgetAnnotation, and deletes the objects of retired controllers.
func (w *Writer) removeForgotten(ctx context.Context) (failure error) {
	objects, _ := w.known()
	for name, object := range objects {
		if !metav1.HasAnnotation(object.ObjectMeta, ForgetAnnotation) || !w.dispatcher.Status(ctx).Settled {
			continue
		}
		answer := w.dispatcher.Forget(ctx, name)
		switch {
		case ctx.Err() != nil:
			return ctx.Err() // The dispatcher may not have been asked.
		case !answer.Running:
			w.Retire(name)
		case w.budget.Allow():
			refused := *object
			refused.Annotations = maps.Clone(object.Annotations)
			delete(refused.Annotations, ForgetAnnotation)
			failure = cmp.Or(failure, w.write(ctx, &refused))
		}
	}
	_, retired := w.known()
	for name := range retired {
		if !w.term.Valid() || !w.budget.Allow() {
			break
		}
		failure = cmp.Or(failure, w.remove(ctx, name))
	}
	return failure
}

func (w *Writer) remove(ctx context.Context, controller string) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	err := w.client.Delete(ctx, Spec{Name: controller, Lease: w.lease}.ObjectName(), metav1.DeleteOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	delete(w.writtenAt, controller)
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.objects, controller)
	w.retired.Delete(controller)
	return nil
}
