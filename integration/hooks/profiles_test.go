package hooks

import (
	"fmt"
	"strings"
	"testing"

	"github.com/crdbus/crdbus/integration/testbed"
)

func TestKubeflowsProfileControllerWaitsForPodDefault(t *testing.T) {
	f := parallel(t)
	profiles := testbed.StartProfiles(t)
	profiles.Enable(t, cluster, f.id)
	profiles.Controller.SetLabels(map[string]string{"engine": crdbus.name})
	cluster.Apply(t, profiles.Controller)

	f.expectEvent(profiles.Controller, "WaitingForKind", "poddefaults.kubeflow.org")
	testbed.Consistently(t, 2*quiet, func() error {
		if calls, requests := profiles.Calls(), len(crdbus.api.Requests("kubeflow.org")); calls+requests > 0 {
			return fmt.Errorf("%d hook calls and %d requests for the missing kind", calls, requests)
		}
		return nil
	})

	cluster.Install(t, profiles.PodDefaults)
	children := profiles.WaitEquipped(t, cluster, f.id)
	f.expectEvent(profiles.Controller, "Started", "")
	namespace := f.expect(f.ref("apiVersion: v1, kind: Namespace", f.id), `status: {phase: Active}`)
	f.expectNoErrors(profiles.Controller, namespace)
	if events := strings.Join(cluster.Events(t, profiles.Controller), "\n"); crdbus.Exited() || strings.Contains(events, "Stopp") {
		t.Errorf("something restarted:\n%s", events)
	}

	// Further syncs make no request, although there is a Secret among the children.
	sync := func() {
		for range 2 {
			calls := profiles.Calls()
			f.patch(namespace, `metadata: {annotations: {mark: `+testbed.Unique("mark")+`}}`)
			testbed.Eventually(t, func() error { return match("called", profiles.Calls() > calls, true) })
		}
	}
	sync()
	before := len(f.requests())
	sync()
	if requests := f.requests(); len(requests) > before {
		t.Errorf("syncs of an unchanged namespace made requests: %v", requests[before:])
	}
	f.expectUntouched(children[0])
	f.remove(profiles.Controller)
}
