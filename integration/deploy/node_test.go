//go:build deploy

package deploy

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
)

var ofChart = client.MatchingLabels{"app.kubernetes.io/name": "crdbus"}

// node does the work of the workload controllers and a kubelet, with a container for each pod on a
// closed Docker network. It fails the test on any part of a pod that it cannot honour.
type node struct {
	*testbed.Cluster
	t       *testing.T
	network string
	// gateway is the host's address on the network, where the API server listens.
	gateway string
	running map[string]*corev1.Pod // by container
	// refreshes bring the mounted Secrets up to date.
	refreshes []func()
}

func newNode(t *testing.T, apiServerFlags ...string) *node {
	n := &node{t: t, network: testbed.Unique(prefix), running: map[string]*corev1.Pod{}}
	docker(t, "network", "create", "--internal", "--label", n.network, n.network)
	t.Cleanup(func() {
		for container := range strings.FieldsSeq(docker(t, "ps", "--all", "--format", "{{.Names}}", "--filter", "label="+n.network)) {
			if t.Failed() {
				t.Logf("log of %s:\n%s", container, process.Tail(containerLog(container)))
			}
			docker(t, "rm", "--force", container)
		}
		for volume := range strings.FieldsSeq(docker(t, "volume", "ls", "--quiet", "--filter", "label="+n.network)) {
			docker(t, "volume", "rm", volume)
		}
		docker(t, "network", "rm", n.network)
	})
	n.gateway = inspect(t, n.network, "{{(index .IPAM.Config 0).Gateway}}")
	n.Cluster = testbed.NewCluster(t, devcluster.Options{BindAddress: n.gateway, APIServerFlags: apiServerFlags})
	return n
}

// pods returns what the chart's workloads ask for, once admission has accepted it. NATS comes first.
func (n *node) pods() (pods []*corev1.Pod) {
	var sets appsv1.StatefulSetList
	var jobs batchv1.JobList
	var deployments appsv1.DeploymentList
	for _, list := range []client.ObjectList{&sets, &jobs, &deployments} {
		testbed.Must(n.t, n.Client.List(n.t.Context(), list, ofChart))
	}
	add := func(owner client.Object, template corev1.PodTemplateSpec, replicas int32, finish func(*corev1.Pod)) {
		for i := range replicas {
			pod := &corev1.Pod{ObjectMeta: *template.ObjectMeta.DeepCopy(), Spec: *template.Spec.DeepCopy()}
			pod.Namespace, pod.Name = owner.GetNamespace(), fmt.Sprintf("%s-%d", owner.GetName(), i)
			finish(pod)
			testbed.Must(n.t, n.Client.Create(n.t.Context(), pod.DeepCopy(), client.DryRunAll))
			pods = append(pods, pod)
		}
	}
	for _, set := range sets.Items {
		add(&set, set.Spec.Template, *set.Spec.Replicas, func(pod *corev1.Pod) {
			pod.Spec.Subdomain = set.Spec.ServiceName
			for _, claim := range set.Spec.VolumeClaimTemplates {
				pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: claim.Name, VolumeSource: corev1.VolumeSource{
					PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name + "-" + pod.Name},
				}})
			}
		})
	}
	for _, job := range jobs.Items {
		add(&job, job.Spec.Template, 1, func(*corev1.Pod) {})
	}
	for _, deployment := range deployments.Items {
		add(&deployment, deployment.Spec.Template, *deployment.Spec.Replicas, func(*corev1.Pod) {})
	}
	return pods
}

// sync starts new pods together, and replaces changed ones one at a time.
func (n *node) sync() {
	n.t.Helper()
	pods := n.pods()
	for _, pod := range pods {
		container := n.container(pod.Name)
		switch old := n.running[container]; {
		case old == nil:
			n.start(pod)
		case !reflect.DeepEqual(old, pod):
			n.stop(old)
			n.start(pod)
			n.await(pod)
		}
	}
	for _, pod := range pods {
		n.await(pod)
	}
}

func (n *node) container(pod string) string { return n.network + "-" + pod }

func (n *node) address(pod string) string {
	return inspect(n.t, n.container(pod), "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}")
}

func (n *node) start(pod *corev1.Pod) {
	if len(pod.Spec.Containers) != 1 || len(pod.Spec.InitContainers) > 0 || len(pod.Spec.Containers[0].Command) > 0 {
		n.t.Fatalf("%s needs more than one container, or a command", pod.Name)
	}
	c, security := pod.Spec.Containers[0], pod.Spec.SecurityContext
	args := []string{
		"run", "--detach", "--name", n.container(pod.Name), "--hostname", pod.Name, "--label", n.network, "--network", n.network,
		"--user", fmt.Sprintf("%d:%d", *security.RunAsUser, *security.RunAsGroup),
		"--read-only=" + strconv.FormatBool(*c.SecurityContext.ReadOnlyRootFilesystem),
		"--cap-drop=ALL", "--security-opt=no-new-privileges", // admission has required both
		"--memory", strconv.FormatInt(c.Resources.Limits.Memory().Value(), 10),
		"--env", "KUBERNETES_SERVICE_HOST=" + n.gateway, "--env", fmt.Sprint("KUBERNETES_SERVICE_PORT=", n.Server.Port),
		"--volume", n.writeFiles(map[string][]byte{
			"token":     []byte(n.ServiceAccount(n.t, pod.Namespace, pod.Spec.ServiceAccountName).Config.BearerToken),
			"ca.crt":    n.Config.CAData,
			"namespace": []byte(pod.Namespace),
		}) + ":/var/run/secrets/kubernetes.io/serviceaccount:ro",
	}
	for _, name := range n.dnsNames(pod) {
		args = append(args, "--network-alias", name)
	}
	for _, variable := range c.Env {
		args = append(args, "--env", variable.Name+"="+n.value(pod, variable))
	}
	for _, mount := range c.VolumeMounts {
		volume := pod.Spec.Volumes[slices.IndexFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == mount.Name })]
		mode := map[bool]string{true: ":ro", false: ":rw"}[mount.ReadOnly]
		args = append(args, "--volume", n.source(pod, volume)+":"+mount.MountPath+mode)
	}
	docker(n.t, slices.Concat(args, []string{c.Image}, c.Args)...)
	n.running[n.container(pod.Name)] = pod
}

// stop expects a pod to leave cleanly within its grace period.
func (n *node) stop(pod *corev1.Pod) {
	n.t.Helper()
	container := n.container(pod.Name)
	docker(n.t, "stop", "-t", fmt.Sprint(*pod.Spec.TerminationGracePeriodSeconds), container)
	log := containerLog(container)
	if code := inspect(n.t, container, "{{.State.ExitCode}}"); code != "0" || strings.Contains(strings.ToLower(log), "violation") {
		n.t.Errorf("%s exited with %s, or was refused a subject:\n%s", pod.Name, code, process.Tail(log))
	}
	docker(n.t, "rm", container)
	delete(n.running, container)
}

// await waits until a Job's pod has succeeded, or another passes its probes.
func (n *node) await(pod *corev1.Pod) {
	n.t.Helper()
	c := pod.Spec.Containers[0]
	testbed.Eventually(n.t, func() error {
		state := inspect(n.t, n.container(pod.Name), "{{.State.Status}} {{.State.ExitCode}}")
		switch job := pod.Spec.RestartPolicy != corev1.RestartPolicyAlways; {
		case job && state == "exited 0":
			return nil
		case state != "running 0":
			n.t.Fatalf("%s has %s", pod.Name, state)
		case job:
			return fmt.Errorf("%s is still running", pod.Name)
		}
		for _, probe := range []*corev1.Probe{c.LivenessProbe, c.ReadinessProbe} {
			if _, err := get(fmt.Sprintf("http://%s:%d%s", n.address(pod.Name), portNamed(c, probe.HTTPGet.Port.StrVal), probe.HTTPGet.Path)); err != nil {
				return fmt.Errorf("%s: %w", pod.Name, err)
			}
		}
		return nil
	})
}

func portNamed(c corev1.Container, name string) int32 {
	for _, port := range c.Ports {
		if port.Name == name {
			return port.ContainerPort
		}
	}
	return 0
}

// dnsNames returns the names under which Services lead to the pod. Nothing translates ports.
func (n *node) dnsNames(pod *corev1.Pod) (names []string) {
	var services corev1.ServiceList
	testbed.Must(n.t, n.Client.List(n.t.Context(), &services, client.InNamespace(pod.Namespace), ofChart))
	for _, service := range services.Items {
		port := service.Spec.Ports[0]
		if labels.SelectorFromSet(service.Spec.Selector).Matches(labels.Set(pod.Labels)) && portNamed(pod.Spec.Containers[0], port.TargetPort.StrVal) == port.Port {
			name := service.Name + "." + service.Namespace + ".svc"
			if names = append(names, name); service.Name == pod.Spec.Subdomain {
				names = append(names, pod.Name+"."+name)
			}
		}
	}
	return names
}

func (n *node) value(pod *corev1.Pod, variable corev1.EnvVar) string {
	switch from := variable.ValueFrom; {
	case from == nil:
		return variable.Value
	case from.SecretKeyRef != nil:
		return string(n.secret(pod.Namespace, from.SecretKeyRef.Name, from.SecretKeyRef.Key)[from.SecretKeyRef.Key])
	case from.ResourceFieldRef != nil && from.ResourceFieldRef.Resource == "limits.memory":
		return fmt.Sprint(pod.Spec.Containers[0].Resources.Limits.Memory().Value() / from.ResourceFieldRef.Divisor.Value())
	}
	n.t.Fatalf("%s: cannot set %s", pod.Name, variable.Name)
	return ""
}

// source returns a Docker volume or a directory.
func (n *node) source(pod *corev1.Pod, volume corev1.Volume) string {
	if claim := volume.PersistentVolumeClaim; claim != nil {
		return docker(n.t, "volume", "create", "--label", n.network, n.container(claim.ClaimName))
	}
	if volume.Secret == nil {
		n.t.Fatalf("%s: cannot mount %s", pod.Name, volume.Name)
	}
	dir := n.writeFiles(nil)
	refresh := func() {
		for _, item := range volume.Secret.Items {
			content := n.secret(pod.Namespace, volume.Secret.SecretName, item.Key)[item.Key]
			testbed.Must(n.t, os.WriteFile(filepath.Join(dir, item.Path), content, 0o644))
		}
	}
	refresh()
	n.refreshes = append(n.refreshes, refresh)
	return dir
}

// secret waits until a Secret has a key, and returns all of its data.
func (n *node) secret(namespace, name, key string) map[string][]byte {
	n.t.Helper()
	var secret corev1.Secret
	testbed.Eventually(n.t, func() error {
		err := n.Client.Get(n.t.Context(), client.ObjectKey{Namespace: namespace, Name: name}, &secret)
		if err == nil && secret.Data[key] == nil {
			err = fmt.Errorf("the Secret %s/%s has no %s", namespace, name, key)
		}
		return err
	})
	return secret.Data
}

// writeFiles returns a directory that any user of a container can read.
func (n *node) writeFiles(files map[string][]byte) string {
	dir := n.t.TempDir()
	testbed.Must(n.t, os.Chmod(dir, 0o755))
	for name, content := range files {
		testbed.Must(n.t, os.WriteFile(filepath.Join(dir, name), content, 0o644))
	}
	return dir
}
