package main

import (
	"time"

	"github.com/crdbus/crdbus/integration/testbed"
)

// profileStory deploys a webhook controller like Kubeflow's before one of its children's CRDs.
func profileStory(s *stage) {
	s.scene("Deploying a Kubeflow-style CompositeController, whose parent is Namespace, before the PodDefault CRD")
	profiles := testbed.StartProfiles(s)
	namespace := s.cluster.Namespace(s)
	profiles.Enable(s, s.cluster, namespace)
	s.cluster.Apply(s, profiles.Controller)
	s.say("Event %s", s.cluster.WaitEvent(s, profiles.Controller, "WaitingForKind", profiles.PodDefaults.Name))
	if calls := profiles.Calls(); calls > 0 {
		s.Fatalf("the hook was called %d times while a child kind was missing", calls)
	}
	s.say("its hook has not been called")

	s.scene("Installing PodDefault")
	start := time.Now()
	s.cluster.Install(s, profiles.PodDefaults)
	children := profiles.WaitEquipped(s, s.cluster, namespace)
	s.say("%d ms later (the API server holds creates of a new kind for 2 s), namespace %s has its children:", time.Since(start).Milliseconds(), namespace)
	for _, child := range children {
		s.say("  %-10s %s", child.GetKind(), child.GetName())
	}
}
