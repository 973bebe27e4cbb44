// Package submitter makes sure that a Deferred names nobody more powerful than its last editor.
//
// An admission policy checks each edit. That alone would trust a wrapper forged while the policy
// was missing, so Enforce marks every wrapper that it finds as unverified and only then seals the
// policy. The seal breaks when the policy or its binding is edited or re-created, except by an
// upgrade. A wrapper is trusted only under an intact seal, and only without the mark; removing the
// mark counts as an edit.
//
// The policy also holds back the two kinds of deletion that could lose an object that should stay.
package submitter

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/client-go/discovery"
	admissionclient "k8s.io/client-go/kubernetes/typed/admissionregistration/v1"
)

const (
	// PolicyName names the admission policies and their bindings.
	PolicyName = "deferred-submitter.crdbus.dev"
	// UnverifiedAnnotation marks a wrapper that may have been written with no policy in force.
	UnverifiedAnnotation = "crdbus.dev/unverified"

	sealAnnotation = "crdbus.dev/seal"
	sealFormat     = 1
	// upgradeAnnotation is written in the request that upgrades a sealed policy. It holds the
	// generation which that request gives the policy, so no later edit can pass for the upgrade.
	upgradeAnnotation = "crdbus.dev/upgraded-to"
)

var (
	// ErrUnsupported means that the cluster cannot check submitters, so Deferred is off.
	ErrUnsupported = errors.New("this cluster serves no ValidatingAdmissionPolicy (Kubernetes 1.30 and later do), so nothing can check who submits a Deferred")
	// ErrNotEnforced means that the policy is missing, or has changed since it was sealed.
	ErrNotEnforced = errors.New("the admission policy " + PolicyName + " is missing or was changed; run `crdbus install`")
)

// Seal records, on the binding, that the policy has been in force without a break.
type Seal struct {
	Format int `json:"format"`
	// Of identifies the policy and the binding, each by UID and generation.
	Of string `json:"of"`
	// MarkedThrough is the resourceVersion of the last wrapper that Enforce marked.
	MarkedThrough string `json:"markedThrough,omitempty"`
}

// Covers reports whether the policy checked the wrapper's last edit. The wrapper must have been
// read before the seal, and may come from a cache that has yet to see its mark.
func (s Seal) Covers(wrapper metav1.Object) bool {
	_, marked := wrapper.GetAnnotations()[UnverifiedAnnotation]
	return !marked && Newer(wrapper.GetResourceVersion(), s.MarkedThrough)
}

// Newer reports whether one wrapper's resourceVersion comes after another's, or after none.
func Newer(version, than string) bool {
	order, err := resourceversion.CompareResourceVersion(version, than)
	return than == "" || (err == nil && order > 0)
}

// ReadSeal asks the API server for the seal, and returns ErrNotEnforced unless it is intact.
func ReadSeal(ctx context.Context, policies admissionclient.AdmissionregistrationV1Interface) (Seal, error) {
	found, err := readInstalled(ctx, policies)
	if err != nil {
		return Seal{}, err
	}
	seal, intact := found.seal()
	if !intact {
		return Seal{}, ErrNotEnforced
	}
	return seal, nil
}

// installed is the validating policy and its binding, as the API server has them.
type installed struct {
	policy  *admissionv1.ValidatingAdmissionPolicy
	binding *admissionv1.ValidatingAdmissionPolicyBinding
}

func readInstalled(ctx context.Context, policies admissionclient.AdmissionregistrationV1Interface) (found installed, err error) {
	found.policy, err = policies.ValidatingAdmissionPolicies().Get(ctx, PolicyName, metav1.GetOptions{})
	if err == nil {
		found.binding, err = policies.ValidatingAdmissionPolicyBindings().Get(ctx, PolicyName, metav1.GetOptions{})
	}
	if apierrors.IsNotFound(err) {
		return installed{}, ErrNotEnforced
	} else if err != nil {
		return installed{}, fmt.Errorf("reading the admission policy: %w", err)
	}
	return found, nil
}

// identity is what a seal made now would be of.
func (i installed) identity() string { return i.identityAt(i.policy.Generation) }

func (i installed) identityAt(policyGeneration int64) string {
	return fmt.Sprintf("%s@%d,%s@%d", i.policy.UID, policyGeneration, i.binding.UID, i.binding.Generation)
}

// seal returns the seal, which is intact if it is of this policy or of the one just upgraded to it.
func (i installed) seal() (seal Seal, intact bool) {
	if json.Unmarshal([]byte(i.binding.Annotations[sealAnnotation]), &seal) != nil || seal.Format != sealFormat {
		return Seal{}, false
	}
	upgraded := i.policy.Annotations[upgradeAnnotation] == strconv.FormatInt(i.policy.Generation, 10)
	return seal, seal.Of == i.identity() || (upgraded && seal.Of == i.identityAt(i.policy.Generation-1))
}

// Supported returns ErrUnsupported if the cluster has no admission policies. It needs no rights.
func Supported(api discovery.ServerResourcesInterface) error {
	served, err := serves(api, "ValidatingAdmissionPolicy")
	if err == nil && !served {
		return ErrUnsupported
	}
	return err
}

func serves(api discovery.ServerResourcesInterface, kind string) (bool, error) {
	list, err := api.ServerResourcesForGroupVersion(admissionv1.SchemeGroupVersion.String())
	if apierrors.IsNotFound(err) {
		return false, nil
	} else if err != nil {
		return false, fmt.Errorf("discovering admission policies: %w", err)
	}
	for _, resource := range list.APIResources {
		if resource.Kind == kind {
			return true, nil
		}
	}
	return false, nil
}
