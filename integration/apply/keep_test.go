package apply_test

import (
	"errors"
	"flag"
	"fmt"
	"slices"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/wrapper"
)

var awaitCollector = flag.Bool("await-collector", false, "also wait the 40 s after which the garbage collector releases an object")

const keep = `{"metadata":{"annotations":{"crdbus.dev/keep-object":"true"}}}`

func (s *scene) deleteWrapper(name string, policy metav1.DeletionPropagation) error {
	return s.wrappers().Delete(s.t.Context(), name, metav1.DeleteOptions{PropagationPolicy: &policy})
}

// waitFinalized waits for the worker, but not for the garbage collector, which may not know the kind yet.
func (s *scene) waitFinalized(name string) {
	s.t.Helper()
	testbed.Eventually(s.t, func() error {
		if stored, err := s.wrappers().Get(s.t.Context(), name, metav1.GetOptions{}); err == nil && slices.Contains(stored.GetFinalizers(), "crdbus.dev/remove-object") {
			return fmt.Errorf("wrapper %s is not finalized: %v", name, stored.Object["status"])
		}
		return nil
	})
}

// mustBeKept requires an object that not even the garbage collector will delete.
func (s *scene) mustBeKept(name string) {
	s.t.Helper()
	object, err := s.get(name)
	testbed.Must(s.t, err)
	if len(object.GetOwnerReferences()) > 0 || object.GetDeletionTimestamp() != nil {
		s.t.Fatalf("%s will be deleted: %v", name, object.Object["metadata"])
	}
}

func TestKeptObjectOutlivesEveryDeletion(t *testing.T) {
	for _, scope := range []string{"namespaced", "cluster-scoped"} {
		t.Run(scope, func(t *testing.T) {
			s := newScene(t)
			if scope == "cluster-scoped" {
				s.crd = s.crd.ClusterScoped()
				s.grantReach(s.crd.Spec.Group, "widgets")
			}
			s.Install(t, s.crd)
			for name, test := range map[string]struct {
				annotated string
				policy    metav1.DeletionPropagation
			}{
				"background":       {"at first", metav1.DeletePropagationBackground},
				"foreground":       {"at first", metav1.DeletePropagationForeground},
				"background-later": {"later", metav1.DeletePropagationBackground},
				"foreground-later": {"later", metav1.DeletePropagationForeground},
				"orphan":           {"never", metav1.DeletePropagationOrphan},
			} {
				d := s.wrap(name, s.widget(name, 1))
				if test.annotated == "at first" {
					d.SetAnnotations(map[string]string{"crdbus.dev/keep-object": "true"})
				}
				s.submit(d)
				s.waitFor(name, wrapper.Applied, "Created")
				if test.annotated == "later" {
					s.Patch(t, d, keep)
				}
				testbed.Eventually(t, func() error { return s.deleteWrapper(name, test.policy) })
				s.waitFinalized(name)
				s.mustBeKept(name)
			}
		})
	}
}

func keptWhileNoWorkerRuns(s *scene, p *testbed.Pipeline) {
	t := s.t
	s.Install(t, s.crd)
	gadgets := newSceneOn(t, s.Cluster)
	gadgets.crd = gadgets.crd.ClusterScoped()
	gadgets.grantReach(gadgets.crd.Spec.Group, "widgets")
	s.Install(t, gadgets.crd)
	p.Start(t)
	worker := p.Spawn(t, s.crdbus.Executable, "worker", "--hooks=false")
	for _, at := range []*scene{s, gadgets} {
		at.submit(at.wrap("w", at.widget("one", 1)))
		at.waitFor("w", wrapper.Applied, "Created")
	}
	worker.Kill()

	s.Patch(t, s.wrap("w", s.crd.Empty()), keep)
	mustRefuse(t, s.deleteWrapper("w", metav1.DeletePropagationForeground), "not yet released")
	testbed.Must(t, gadgets.deleteWrapper("w", metav1.DeletePropagationOrphan))
	// This is the garbage collector's own request, which it may not have got round to.
	_, err := gadgets.wrappers().Patch(t.Context(), "w", "application/merge-patch+json",
		[]byte(`{"metadata":{"finalizers":["crdbus.dev/remove-object"]}}`), metav1.PatchOptions{})
	mustRefuse(t, err, "orphan stays")

	serveDeferred(t, p)
	testbed.Eventually(t, func() error { return s.deleteWrapper("w", metav1.DeletePropagationForeground) })
	for _, at := range []*scene{s, gadgets} {
		at.waitFinalized("w")
		at.mustBeKept("one")
	}
}

func TestCollectorReleasesWhatTheSubmitterNoLongerCan(t *testing.T) {
	s := newScene(t)
	s.Install(t, s.crd)
	binding := s.serviceAccount("installer")
	s.submit(s.wrap("w", s.widget("one", 1), "serviceAccountName", "installer"))
	s.waitFor("w", wrapper.Applied, "Created")
	testbed.Must(t, s.Client.Delete(t.Context(), binding))
	installer, err := client.New(s.ServiceAccount(t, s.namespace, "installer").Config, client.Options{})
	testbed.Must(t, err)
	testbed.Eventually(t, func() error {
		if err := installer.Patch(t.Context(), s.widget("one", 1), client.RawPatch(types.MergePatchType, []byte("{}"))); !apierrors.IsForbidden(err) {
			return errors.Join(errors.New("the installer has yet to lose its right"), err)
		}
		return nil
	})
	s.submit(s.wrap("w", s.widget("one", 2), "serviceAccountName", "installer"))
	s.waitFor("w", wrapper.Rejected, "Forbidden")

	s.Patch(t, s.wrap("w", s.crd.Empty()), keep)
	testbed.Must(t, s.deleteWrapper("w", metav1.DeletePropagationBackground))
	s.waitFor("w", wrapper.Waiting, "Releasing")
	if !*awaitCollector {
		return
	}
	testbed.EventuallyWithin(t, time.Minute+testbed.Patience, func() error {
		if names := s.wrapperNames(); len(names) > 0 {
			return fmt.Errorf("wrappers remain: %v", names)
		}
		return nil
	})
	s.mustBeKept("one")
}

func TestWrapperOwnsItsObjectAgainWithoutTheAnnotation(t *testing.T) {
	s := newScene(t)
	s.Install(t, s.crd)
	d := s.wrap("w", s.widget("one", 1))
	d.SetAnnotations(map[string]string{"crdbus.dev/keep-object": "true"})
	s.submit(d)
	s.waitFor("w", wrapper.Applied, "Created")
	s.submit(s.wrap("w", s.widget("one", 1)))
	testbed.Eventually(t, func() error {
		if owners := s.waitSize("one", 1).GetOwnerReferences(); len(owners) != 1 {
			return fmt.Errorf("the owners are %v", owners)
		}
		return nil
	})
	s.remove("w")
	s.mustLack("one")
}

func TestEditDeletesNoObjectOnAGuess(t *testing.T) {
	s := newScene(t)
	s.limitSize(10)
	s.Install(t, s.crd)
	s.submit(s.wrap("w", s.widget("one", 1)))
	s.waitFor("w", wrapper.Applied, "Created")

	misspelt := s.widget("one", 1)
	misspelt.SetKind("Widgte")
	s.submit(s.wrap("w", misspelt))
	s.waitFor("w", wrapper.Waiting, "KindAbsent")
	s.submit(s.wrap("w", s.widget("two", 50)))
	s.waitFor("w", wrapper.Rejected, "Invalid")
	s.submit(s.wrap("w", s.crd.Object("default", "one", nil)))
	s.waitFor("w", wrapper.Rejected, "OutOfBounds")
	_, err := s.get("one")
	testbed.Must(t, err)

	kept := s.wrap("w", s.widget("two", 2))
	kept.SetAnnotations(map[string]string{"crdbus.dev/keep-object": "true"})
	s.submit(kept)
	s.waitSize("two", 2)
	s.mustBeKept("one")
}
