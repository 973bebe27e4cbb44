// Package apps fills a cluster with Deployments, Pods and Secrets of ordinary size, and keeps changing them.
//
// One of each kind is written through the API server, which adds its defaults and managedFields.
// The rest are copies, written straight to etcd, so that no side's figure includes the cost of a write.
package apps

import (
	"bytes"
	_ "embed"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/integration/testbed/bulk"
)

//go:embed pod.yaml
var podYAML []byte

// Apps is the objects of some number of apps.
type Apps struct {
	Deployments, Pods, Secrets Kind
}

// Kind is all the apps' objects of one kind.
type Kind struct {
	writer   *bulk.Writer
	resource string
	objects  []client.Object
}

// Install stores count apps.
func Install(t testbed.T, cluster *testbed.Cluster, count int) *Apps {
	deployment, pod, secret := models(t, cluster)
	writer := bulk.NewWriter(t, cluster)
	a := &Apps{Kind{writer, "deployments", nil}, Kind{writer, "pods", nil}, Kind{writer, "secrets", nil}}
	for n := range count {
		app := load.AppName(n)
		a.Secrets.add(t, secret, app, app)
		for i := range load.DeploymentsEach {
			a.Deployments.add(t, deployment, app, load.PartName(app, i))
		}
		pod.SetOwnerReferences([]metav1.OwnerReference{{APIVersion: "apps/v1", Kind: "ReplicaSet", Name: app, UID: uuid.NewUUID(), Controller: new(true)}})
		for i := range load.PodsEach {
			a.Pods.add(t, pod, app, load.PartName(app, i))
		}
	}
	return a
}

func (k *Kind) add(t testbed.T, model client.Object, app, name string) {
	object := model.DeepCopyObject().(client.Object)
	object.SetNamespace(load.Namespace)
	object.SetName(name)
	object.SetUID(uuid.NewUUID())
	object.SetResourceVersion("")
	object.GetLabels()[load.AppLabel] = app
	k.writer.Put(t, k.resource, object)
	k.objects = append(k.objects, object)
}

// Churn changes a tenth of the objects each second, chosen at random and evenly spaced, for some time.
// It makes the same changes however long they take.
func (k *Kind) Churn(t testbed.T, length time.Duration) (wait func()) {
	var changing sync.WaitGroup
	changing.Go(func() {
		err := testbed.Run(t.Context(), func(t testbed.T) {
			began, random := time.Now(), rand.New(rand.NewPCG(1, 1)) //nolint:gosec // Every side gets the same changes.
			for due := time.Duration(0); due < length; due += 10 * time.Second / time.Duration(len(k.objects)) {
				time.Sleep(time.Until(began.Add(due)))
				object := k.objects[random.IntN(len(k.objects))]
				object.GetAnnotations()["example.com/changed"] = fmt.Sprint(time.Now().UnixNano())
				k.writer.Put(t, k.resource, object)
			}
		})
		if err != nil {
			t.Errorf("changing %s: %v", k.resource, err)
		}
	})
	t.Cleanup(changing.Wait)
	return changing.Wait
}

// models gives one object of each kind as the API server stored it, in a namespace that nothing reads.
func models(t testbed.T, cluster *testbed.Cluster) (*appsv1.Deployment, *corev1.Pod, *corev1.Secret) {
	pod := &corev1.Pod{}
	testbed.Must(t, yaml.UnmarshalStrict(podYAML, pod))
	template := corev1.PodTemplateSpec{ObjectMeta: *pod.ObjectMeta.DeepCopy(), Spec: *pod.Spec.DeepCopy()}
	pod.Namespace, pod.Name, pod.Spec.NodeName = cluster.Namespace(t), "model", "node-17"
	deployment := &appsv1.Deployment{
		ObjectMeta: *pod.ObjectMeta.DeepCopy(),
		Spec:       appsv1.DeploymentSpec{Replicas: new(int32(3)), Selector: &metav1.LabelSelector{MatchLabels: template.Labels}, Template: template},
	}
	secret := &corev1.Secret{
		ObjectMeta: *pod.ObjectMeta.DeepCopy(),
		Data:       map[string][]byte{"password": bytes.Repeat([]byte("x"), 32), "ca.crt": bytes.Repeat([]byte("x"), 1200)},
	}
	podStatus := pod.Status
	for _, object := range []client.Object{deployment, pod, secret} {
		testbed.Must(t, cluster.Client.Create(t.Context(), object, client.FieldOwner("helm")))
	}
	podStatus.QOSClass = pod.Status.QOSClass
	pod.Status = podStatus
	now := metav1.Now()
	deployment.Status = appsv1.DeploymentStatus{
		ObservedGeneration: 1, Replicas: 3, UpdatedReplicas: 3, ReadyReplicas: 3, AvailableReplicas: 3,
		Conditions: []appsv1.DeploymentCondition{
			{Type: "Available", Status: "True", LastUpdateTime: now, LastTransitionTime: now, Reason: "MinimumReplicasAvailable", Message: "Deployment has minimum availability."},
			{Type: "Progressing", Status: "True", LastUpdateTime: now, LastTransitionTime: now, Reason: "NewReplicaSetAvailable", Message: `ReplicaSet "shop-7c9d8f6b54" has successfully progressed.`},
		},
	}
	testbed.Must(t, cluster.Client.Status().Update(t.Context(), pod, client.FieldOwner("kubelet")))
	testbed.Must(t, cluster.Client.Status().Update(t.Context(), deployment, client.FieldOwner("kube-controller-manager")))

	deployment.SetGroupVersionKind(appsv1.SchemeGroupVersion.WithKind("Deployment"))
	pod.SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind("Pod"))
	secret.SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind("Secret"))
	return deployment, pod, secret
}
