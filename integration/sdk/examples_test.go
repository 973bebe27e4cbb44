package sdk

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/examples/adoption"
	"github.com/crdbus/crdbus/workers/examples/scheduler"
)

func (r *rig) readExample(path string, into client.Object) {
	r.t.Helper()
	data, err := os.ReadFile(filepath.Join("../../workers/examples", path))
	r.must(err)
	r.must(yaml.UnmarshalStrict(data, into))
}

func (r *rig) installExample(path string) testbed.CRD {
	r.t.Helper()
	crd := testbed.CRD{CustomResourceDefinition: &apiextensionsv1.CustomResourceDefinition{}}
	r.readExample(path, crd.CustomResourceDefinition)
	r.cluster.Install(r.t, crd)
	return crd
}

func (r *rig) sample(path string) *unstructured.Unstructured {
	r.t.Helper()
	sample := &unstructured.Unstructured{}
	r.readExample(path, sample)
	sample.SetNamespace(r.namespace)
	return sample
}

func (r *rig) awaitCondition(object *unstructured.Unstructured, want string) {
	r.t.Helper()
	r.eventually(func() error {
		if err := r.cluster.Client.Get(r.t.Context(), client.ObjectKeyFromObject(object), object); err != nil {
			return err
		}
		conditions, _, _ := unstructured.NestedSlice(object.Object, "status", "conditions")
		got := ""
		for _, condition := range conditions {
			c := condition.(map[string]any)
			got += fmt.Sprintf("%s=%s %s", c["type"], c["status"], c["reason"])
		}
		return same(want, got)
	})
}

func TestAdoptionExample(t *testing.T) {
	r := newIdleRig(t)
	r.Start(t)
	buckets, queues := r.installExample("adoption/crds/buckets.yaml"), r.installExample("adoption/crds/queues.yaml")
	start := func(service string) {
		options := r.WorkerOptions(t)
		r.background(func(ctx context.Context) error { return adoption.Run(ctx, service, options) })
	}
	start("storage")

	// Without the shared CRD, the rest of the operator works.
	r.awaitCondition(r.put(buckets, "logs", "id", "logs-1"), "Ready=True Managed")
	r.awaitStatus("storage-adoptions", "waiting", func(s protocol.ControllerStatus) bool { return s.State == protocol.ControllerWaiting })

	adoptions := r.installExample("adoption/crds/adoptions.yaml")
	adopt := func(name, group, kind string) *unstructured.Unstructured {
		object := adoptions.Object(r.namespace, name, map[string]any{"target": specOf("group", group, "kind", kind, "id", name+"-2")})
		r.cluster.Apply(t, object)
		return object
	}
	orders, photos := adopt("orders", queues.Spec.Group, "Queue"), r.sample("adoption/sample.yaml")
	untouched := orders.GetResourceVersion()
	r.cluster.Apply(t, photos)
	r.awaitCondition(photos, "Adopted=True Adopted")
	r.awaitField(buckets.Object(r.namespace, "photos", nil), "spec.id", "photos-7f3a")
	r.awaitCondition(adopt("disk", buckets.Spec.Group, "Disk"), "Adopted=False UnknownKind")
	r.awaitCondition(adopt("logs", buckets.Spec.Group, "Bucket"), "Adopted=False NameTaken")

	// The other's group meets silence, until its own operator comes.
	r.awaitField(orders, "metadata.resourceVersion", untouched)
	start("messaging")
	r.awaitCondition(orders, "Adopted=True Adopted")
	r.awaitCondition(queues.Object(r.namespace, "orders", nil), "Ready=True Managed")
	r.awaitField(photos, "metadata.resourceVersion", photos.GetResourceVersion())
}

func TestSchedulerExample(t *testing.T) {
	r := newIdleRig(t)
	r.Start(t)
	for range 2 {
		options := r.WorkerOptions(t)
		r.background(func(ctx context.Context) error { return scheduler.Run(ctx, options) })
	}
	r.installExample("scheduler/crd.yaml")
	schedule := r.sample("scheduler/sample.yaml")
	r.must(unstructured.SetNestedField(schedule.Object, int64(1), "spec", "everySeconds"))
	r.cluster.Apply(t, schedule)
	jobs := func() []batchv1.Job {
		var list batchv1.JobList
		r.must(r.cluster.Client.List(t.Context(), &list, client.InNamespace(r.namespace)))
		return list.Items
	}
	r.eventually(func() error { return same(true, len(jobs()) >= 3) })

	toggle := &corev1.ConfigMap{ObjectMeta: r.meta("maintenance"), Data: map[string]string{"paused": "true"}}
	r.cluster.Apply(t, toggle)
	r.awaitField(schedule, "status.paused", "true")
	started := jobs()
	r.awaitField(schedule, "status.active", fmt.Sprint(len(started)))
	testbed.Consistently(t, 1500*time.Millisecond, func() error { return same(len(started), len(jobs())) })

	// The cluster has no Job controller to finish them.
	for _, job := range started {
		r.must(r.cluster.Client.Status().Patch(t.Context(), &job, mergePatch(`{"status":{"startTime":%q,"conditions":[
			{"type":"FailureTarget","status":"True"},{"type":"Failed","status":"True"}]}}`, time.Now().Format(time.RFC3339))))
	}
	r.eventually(func() error { return same(1, len(jobs())) })
	r.awaitField(schedule, "status.active", "")

	r.delete(toggle)
	r.eventually(func() error { return same(true, len(jobs()) > 1) })
	r.delete(schedule)
	r.cluster.WaitGone(t, schedule)
	r.must(same(0, len(jobs())))
}
