package sdk

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/cert"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/webhook"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/crdbus/crdbus/integration/testbed"
)

// validateWidgets sends new widgets to the webhook server that it returns.
func (r *rig) validateWidgets() webhook.Server {
	certificate, key, err := cert.GenerateSelfSignedCertKey("127.0.0.1", nil, nil)
	r.must(err)
	dir, port := r.t.TempDir(), testbed.FreePort(r.t)
	r.must(os.WriteFile(filepath.Join(dir, "tls.crt"), certificate, 0o600))
	r.must(os.WriteFile(filepath.Join(dir, "tls.key"), key, 0o600))
	r.cluster.Apply(r.t, &admissionv1.ValidatingWebhookConfiguration{
		ObjectMeta: metav1.ObjectMeta{Name: r.group},
		Webhooks: []admissionv1.ValidatingWebhook{{
			Name: r.group, AdmissionReviewVersions: []string{"v1"}, SideEffects: new(admissionv1.SideEffectClassNone),
			ClientConfig: admissionv1.WebhookClientConfig{URL: new(fmt.Sprintf("https://127.0.0.1:%d/validate", port)), CABundle: certificate},
			Rules: []admissionv1.RuleWithOperations{{
				Operations: []admissionv1.OperationType{admissionv1.Create},
				Rule:       admissionv1.Rule{APIGroups: []string{r.group}, APIVersions: []string{"v1"}, Resources: []string{"widgets"}},
			}},
		}},
	})
	return webhook.NewServer(webhook.Options{Host: "127.0.0.1", Port: port, CertDir: dir})
}

func answers(ctx context.Context, url string) error {
	_, err := testbed.Fetch(ctx, url)
	return err
}

func TestManagersWebhookKeepsAnsweringWhileNATSIsDown(t *testing.T) {
	r := newRig(t)
	r.put(r.gadgets, "allowed-first")
	r.put(r.gadgets, "allowed-second")
	r.NATS.Stop()

	probes, metrics := testbed.FreeAddress(t), testbed.FreeAddress(t)
	mgr, err := manager.New(r.cluster.Config, manager.Options{
		Scheme: testbed.NewScheme(), WebhookServer: r.validateWidgets(),
		HealthProbeBindAddress: probes, Metrics: metricsserver.Options{BindAddress: metrics},
	})
	r.must(err)
	r.must(mgr.AddReadyzCheck("ping", healthz.Ping))
	var keys journal
	w := r.worker()
	r.must(w.Controller("widgets").For(r.widgets.Empty()).Reads(r.gadgets.Empty()).Complete(&keys))
	r.must(mgr.Add(w))
	r.must(same(false, w.NeedLeaderElection()))
	// The webhook reads through the worker's client, which must not need the bus either.
	mgr.GetWebhookServer().Register("/validate", &admission.Webhook{Handler: admission.HandlerFunc(func(ctx context.Context, request admission.Request) admission.Response {
		if err := w.Client().Get(ctx, r.key(request.Name), r.gadgets.Empty()); err != nil {
			return admission.Denied(err.Error())
		}
		return admission.Allowed("")
	})})
	r.background(mgr.Start)

	checkWithoutNATS := func(allowed string) {
		r.eventually(func() error {
			return mentions(r.cluster.Client.Create(t.Context(), r.widgets.Object(r.namespace, testbed.Unique("denied"), nil)), "denied the request", "not found")
		})
		r.put(r.widgets, allowed)
		r.must(answers(t.Context(), "http://"+probes+"/readyz"))
		r.must(answers(t.Context(), "http://"+metrics+"/metrics"))
		r.NATS.Start(t)
		r.await(&keys, allowed)
	}
	checkWithoutNATS("allowed-first")
	r.NATS.Stop()
	checkWithoutNATS("allowed-second")
}
