package submitter

import (
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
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
	clientretry "k8s.io/client-go/util/retry"

	"github.com/crdbus/crdbus/internal/await"
	"github.com/crdbus/crdbus/internal/manifest"
	"github.com/crdbus/crdbus/internal/retry"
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
	records, err := e.records()
	if err != nil {
		return 0, err
	}
	if records {
		if err := e.applyAll(ctx, recordPolicy); err != nil {
			return 0, err
		}
	}
	err = clientretry.RetryOnConflict(clientretry.DefaultBackoff, func() error {
		if err := e.applyVerifying(ctx); err != nil {
			return err
		}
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

func (e Enforcer) applyAll(ctx context.Context, text string) error {
	objects, err := manifest.Parse("policies", strings.NewReader(text))
	if err != nil {
		return err
	}
	for _, object := range objects {
		if _, err := e.apply(ctx, object.Unstructured); err != nil {
			return err
		}
	}
	return nil
}

func (e Enforcer) apply(ctx context.Context, object *unstructured.Unstructured, dryRun ...string) (*unstructured.Unstructured, error) {
	resource, _ := meta.UnsafeGuessKindToResource(object.GroupVersionKind())
	applied, err := e.Dynamic.Resource(resource).Apply(ctx, object.GetName(), object,
		metav1.ApplyOptions{FieldManager: e.FieldManager, Force: true, DryRun: dryRun})
	if err != nil {
		return nil, fmt.Errorf("applying %s %s: %w", object.GetKind(), object.GetName(), err)
	}
	return applied, nil
}

// applyVerifying writes the validating policy. Replacing a sealed one leaves no moment without a
// policy, so it keeps the seal intact, and no wrapper has to be confirmed after an upgrade.
func (e Enforcer) applyVerifying(ctx context.Context) error {
	found, err := readInstalled(ctx, e.Kube.AdmissionregistrationV1())
	if errors.Is(err, ErrNotEnforced) {
		return e.applyAll(ctx, verifyPolicy)
	} else if err != nil {
		return err
	}
	objects, err := manifest.Parse("policies", strings.NewReader(verifyPolicy))
	if err != nil {
		return err
	}
	policy, binding := objects[0].Unstructured, objects[1].Unstructured
	// With this precondition, an install that runs beside this one cannot make its upgrade look like an edit.
	policy.SetResourceVersion(found.policy.ResourceVersion)
	if _, intact := found.seal(); intact {
		next, err := e.apply(ctx, policy, metav1.DryRunAll)
		if err != nil || next.GetGeneration() == found.policy.Generation {
			return err
		}
		policy.SetAnnotations(map[string]string{upgradeAnnotation: strconv.FormatInt(next.GetGeneration(), 10)})
	}
	if _, err := e.apply(ctx, policy); err != nil {
		return err
	}
	_, err = e.apply(ctx, binding)
	return err
}

func (e Enforcer) seal(ctx context.Context) (marked int, err error) {
	policies := e.Kube.AdmissionregistrationV1()
	found, err := readInstalled(ctx, policies)
	if err != nil {
		return 0, err
	}
	if seal, intact := found.seal(); intact && seal.Of == found.identity() {
		return 0, nil
	} else if intact {
		// The upgraded policy may guard a field that the upgraded CRD is about to bring.
		if err := awaitOtherServers(ctx); err != nil {
			return 0, err
		}
		return 0, e.writeSeal(ctx, found, seal.MarkedThrough)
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
	return len(unchecked), e.writeSeal(ctx, found, through)
}

func (e Enforcer) writeSeal(ctx context.Context, found installed, markedThrough string) error {
	seal, err := json.Marshal(Seal{Format: sealFormat, Of: found.identity(), MarkedThrough: markedThrough})
	if err != nil {
		return err
	}
	metav1.SetMetaDataAnnotation(&found.binding.ObjectMeta, sealAnnotation, string(seal))
	if _, err := e.Kube.AdmissionregistrationV1().ValidatingAdmissionPolicyBindings().Update(ctx, found.binding, metav1.UpdateOptions{}); err != nil {
		return fmt.Errorf("sealing the admission policy: %w", err)
	}
	return nil
}

func awaitOtherServers(ctx context.Context) error {
	retry.Sleep(ctx, otherServersLag)
	return ctx.Err()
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
	if err := awaitOtherServers(ctx); err != nil {
		return nil, err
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
