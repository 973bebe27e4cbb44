package submitter

import (
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/retry"

	"github.com/crdbus/crdbus/internal/await"
	"github.com/crdbus/crdbus/internal/manifest"
	"github.com/crdbus/crdbus/internal/wrapper"
)

// otherServersLag is how long the API servers that a probe did not reach get to load the policy.
// Each reloads its policies once a second.
const otherServersLag = 2 * time.Second

var (
	//go:embed verify.yaml
	verifyPolicy string
	//go:embed record.yaml
	recordPolicy string
)

// The API server checks this CRD before admission sees it, so it must be valid.
const probeCRD = `{"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
	"metadata": {"name": "policyprobes.crdbus.dev"},
	"spec": {"group": "crdbus.dev", "scope": "Cluster", "names": {"kind": "PolicyProbe", "plural": "policyprobes"},
		"versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}}]}}`

// Enforcer installs the policies.
type Enforcer struct {
	Kube         kubernetes.Interface
	Dynamic      dynamic.Interface
	FieldManager string
}

// Enforce applies the policies and returns once they are sealed, with the number of wrappers that
// it had to mark. Call it before the Deferred CRD is created, so that a first install marks none.
// Several may run at once. It returns ErrUnsupported on a cluster without admission policies.
func (e Enforcer) Enforce(ctx context.Context) (marked int, err error) {
	if err := Supported(e.Kube.Discovery()); err != nil {
		return 0, err
	}
	policies := verifyPolicy
	if records, err := e.records(); err != nil {
		return 0, err
	} else if records {
		policies = recordPolicy + "---\n" + verifyPolicy
	}
	if err := e.apply(ctx, policies); err != nil {
		return 0, err
	}
	err = retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		marked, err = e.seal(ctx)
		return err
	})
	return marked, err
}

// AwaitRecording waits until the API server fills in submitters, where it is able to. For up to
// five seconds after the Deferred CRD appears it answers 503 instead, while it loads the schema.
func (e Enforcer) AwaitRecording(ctx context.Context, namespace string) error {
	if records, err := e.records(); err != nil || !records {
		return err
	}
	probe := wrapper.Empty()
	probe.SetName("policy-probe")
	probe.Object["spec"] = map[string]any{
		"object": map[string]any{"apiVersion": "v1", "kind": "ConfigMap", "metadata": map[string]any{"name": "policy-probe"}},
	}
	return await.Until(ctx, "the API server to record submitters", func() error {
		// An apply, because a create sleeps for two seconds on a new CRD.
		_, err := e.Dynamic.Resource(wrapper.Resource).Namespace(namespace).Apply(ctx, probe.GetName(), probe,
			metav1.ApplyOptions{FieldManager: e.FieldManager, DryRun: []string{metav1.DryRunAll}})
		if apierrors.IsServiceUnavailable(err) || apierrors.IsNotFound(err) || deniedByPolicy(err) {
			return err
		}
		// Any other refusal, such as RBAC's or a quota's, says nothing about the policy.
		return nil
	})
}

func (e Enforcer) records() (bool, error) {
	return serves(e.Kube.Discovery(), "MutatingAdmissionPolicy")
}

func (e Enforcer) apply(ctx context.Context, text string) error {
	objects, err := manifest.Parse("policies", strings.NewReader(text))
	if err != nil {
		return err
	}
	for _, object := range objects {
		resource, _ := meta.UnsafeGuessKindToResource(object.GroupVersionKind())
		_, err := e.Dynamic.Resource(resource).Apply(ctx, object.GetName(), object.Unstructured,
			metav1.ApplyOptions{FieldManager: e.FieldManager, Force: true})
		if err != nil {
			return fmt.Errorf("applying %s %s: %w", object.GetKind(), object.GetName(), err)
		}
	}
	return nil
}

func (e Enforcer) seal(ctx context.Context) (marked int, err error) {
	policies := e.Kube.AdmissionregistrationV1()
	if _, err := ReadSeal(ctx, policies); !errors.Is(err, ErrNotEnforced) {
		return 0, err
	}
	binding, of, err := readPolicy(ctx, policies)
	if err != nil {
		return 0, err
	}
	if err := e.awaitEnforcement(ctx); err != nil {
		return 0, err
	}
	unchecked, err := e.listWrappers(ctx)
	if err != nil {
		return 0, err
	}
	// If another install sealed the policy meanwhile, the list holds wrappers that were checked.
	if _, err := ReadSeal(ctx, policies); !errors.Is(err, ErrNotEnforced) {
		return 0, err
	}
	through, err := e.mark(ctx, unchecked)
	if err != nil {
		return 0, err
	}
	seal, err := json.Marshal(Seal{Format: sealFormat, Of: of, MarkedThrough: through})
	if err != nil {
		return 0, err
	}
	metav1.SetMetaDataAnnotation(&binding.ObjectMeta, sealAnnotation, string(seal))
	if _, err := policies.ValidatingAdmissionPolicyBindings().Update(ctx, binding, metav1.UpdateOptions{}); err != nil {
		return 0, fmt.Errorf("sealing the admission policy: %w", err)
	}
	return len(unchecked), nil
}

func (e Enforcer) awaitEnforcement(ctx context.Context) error {
	probe := &unstructured.Unstructured{}
	if err := probe.UnmarshalJSON([]byte(probeCRD)); err != nil {
		return err
	}
	crds := e.Dynamic.Resource(apiextensionsv1.SchemeGroupVersion.WithResource("customresourcedefinitions"))
	return await.Until(ctx, "the admission policy to take effect", func() error {
		_, err := crds.Create(ctx, probe, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		switch {
		case deniedByPolicy(err):
			return nil
		case err == nil:
			return errors.New("it still admits what it should refuse; is the ValidatingAdmissionPolicy admission plugin off?")
		}
		return await.Stop(err)
	})
}

func deniedByPolicy(err error) bool {
	return err != nil && strings.Contains(err.Error(), PolicyName)
}

// listWrappers returns every wrapper that can have slipped past the policy.
func (e Enforcer) listWrappers(ctx context.Context) ([]unstructured.Unstructured, error) {
	wrappers := e.Dynamic.Resource(wrapper.Resource)
	if _, err := wrappers.List(ctx, metav1.ListOptions{Limit: 1}); apierrors.IsNotFound(err) {
		return nil, nil
	}
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-time.After(otherServersLag):
	}
	list, err := wrappers.List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, fmt.Errorf("listing Deferred objects: %w", err)
	}
	return list.Items, nil
}

// mark returns the latest resourceVersion among the wrappers.
func (e Enforcer) mark(ctx context.Context, wrappers []unstructured.Unstructured) (through string, err error) {
	patch := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:"true"}}}`, UnverifiedAnnotation)
	for _, w := range wrappers {
		latest, err := e.Dynamic.Resource(wrapper.Resource).Namespace(w.GetNamespace()).
			Patch(ctx, w.GetName(), types.MergePatchType, patch, metav1.PatchOptions{FieldManager: e.FieldManager})
		if apierrors.IsNotFound(err) {
			latest = &w
		} else if err != nil {
			return "", fmt.Errorf("marking Deferred %s/%s as unverified: %w", w.GetNamespace(), w.GetName(), err)
		}
		if Newer(latest.GetResourceVersion(), through) {
			through = latest.GetResourceVersion()
		}
	}
	return through, nil
}
