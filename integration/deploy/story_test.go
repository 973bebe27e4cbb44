//go:build deploy

package deploy

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/workers"
)

// podDefaults is the kind that the hook example needs, and that arrives late.
var podDefaults = testbed.NewCRDIn("kubeflow.org", "PodDefault")

func init() { podDefaults.Spec.Versions[0].Name = "v1alpha1" }

// story drives the hook example, in which a labelled Namespace gets a few children.
type story struct {
	*testbed.Cluster
	t *testing.T
}

func (s story) cli(args ...string) (string, error) {
	return try(testbed.Command(crdbus, []string{"KUBECONFIG=" + s.Kubeconfig}, args...))
}

func (s story) newProfile() string {
	name := testbed.Unique("profile")
	s.Apply(s.t, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"pipelines.kubeflow.org/enabled": "true"}}})
	return name
}

func (s story) awaitObject(object client.Object) {
	s.t.Helper()
	testbed.Eventually(s.t, func() error { return s.Client.Get(s.t.Context(), client.ObjectKeyFromObject(object), object) })
}

func viewerOf(profile string) *appsv1.Deployment {
	return &appsv1.Deployment{ObjectMeta: metav1.ObjectMeta{Namespace: profile, Name: "artifact-viewer"}}
}

func (s story) awaitEquipped(profiles ...string) {
	s.t.Helper()
	for _, profile := range profiles {
		s.awaitObject(viewerOf(profile))
		s.awaitObject(podDefaults.Object(profile, "access-pipelines", nil))
	}
}

// checkWorking makes new work, and waits until it is done.
func (s story) checkWorking() {
	s.t.Helper()
	s.awaitEquipped(s.newProfile(), s.newProfile(), s.newProfile())
}

func (s story) awaitStatus(text string) {
	s.t.Helper()
	testbed.Eventually(s.t, func() error {
		status, err := s.cli("status")
		if err == nil && !strings.Contains(status, text) {
			err = fmt.Errorf("crdbus status does not say %q:\n%s", text, status)
		}
		return err
	})
}

// holdProfile returns a profile that waits for the PodDefault CRD.
func (s story) holdProfile() string {
	s.t.Helper()
	profile := s.newProfile()
	s.awaitStatus(podDefaults.Name)
	if err := s.Client.Get(s.t.Context(), client.ObjectKeyFromObject(viewerOf(profile)), viewerOf(profile)); !apierrors.IsNotFound(err) {
		s.t.Fatalf("the hook ran before its CRD was installed: %v", err)
	}
	return profile
}

func certificate(authority, certificate, key string) []nats.Option {
	return []nats.Option{nats.RootCAs(authority), nats.ClientCert(certificate, key)}
}

// playOwnWorker runs a team's worker in this process, starting it before its CRD is installed.
func (s story) playOwnWorker(widgets testbed.CRD, url string, credentials []nats.Option) {
	s.t.Helper()
	worker, err := workers.New(workers.Options{
		Config: s.Config, NATSURL: url, Logger: slog.New(slog.NewTextHandler(s.t.Output(), nil)),
		NATSOptions: credentials,
	})
	testbed.Must(s.t, err)
	testbed.Must(s.t, worker.Controller("widgets").For(widgets.Empty()).Complete(reconcile.Func(
		func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
			widget := widgets.Empty()
			if err := worker.Client().Get(ctx, request.NamespacedName, widget); err != nil {
				return reconcile.Result{}, client.IgnoreNotFound(err)
			}
			widget.Object["status"] = map[string]any{"seen": true}
			return reconcile.Result{}, worker.Client().Status().Update(ctx, widget)
		})))
	ctx, stop := context.WithCancel(s.t.Context())
	stopped := make(chan error)
	go func() { stopped <- worker.Run(ctx) }()
	defer func() {
		stop()
		if err := <-stopped; err != nil {
			s.t.Error(err)
		}
	}()

	s.awaitStatus(widgets.Name)
	s.Install(s.t, widgets)
	widget := widgets.Object(s.Namespace(s.t), "one", nil)
	s.Apply(s.t, widget)
	testbed.Eventually(s.t, func() error {
		err := s.Client.Get(ctx, client.ObjectKeyFromObject(widget), widget)
		if err == nil && widget.Object["status"] == nil {
			err = fmt.Errorf("the worker on the host has not reconciled %s", widget.GetName())
		}
		return err
	})
}

func get(url string) (string, error) {
	response, err := (&http.Client{Timeout: 10 * time.Second, Transport: &http.Transport{DisableKeepAlives: true}}).Get(url)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s: %s", url, response.Status, body)
	}
	return string(body), err
}
