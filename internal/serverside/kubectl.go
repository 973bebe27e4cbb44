package serverside

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/jsonmergepatch"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	"k8s.io/client-go/util/csaupgrade"

	"github.com/crdbus/crdbus/internal/builtin"
	"github.com/crdbus/crdbus/internal/crdowners"
)

// The field managers of `kubectl apply`, without and with --server-side.
const (
	kubectlClientSide = "kubectl-client-side-apply"
	kubectlServerSide = "kubectl"
)

func appliedByKubectl(object *unstructured.Unstructured) bool {
	return lastApplied(object) != "" || holdsKubectlFields(object)
}

func lastApplied(object *unstructured.Unstructured) string {
	return object.GetAnnotations()[corev1.LastAppliedConfigAnnotation]
}

// holdsKubectlFields reports whether kubectl holds fields that its annotation does not account for.
func holdsKubectlFields(object *unstructured.Unstructured) bool {
	return slices.ContainsFunc(object.GetManagedFields(), func(entry metav1.ManagedFieldsEntry) bool {
		return isKubectlApply(entry) || (entry.Manager == kubectlClientSide && entry.Subresource == "" && lastApplied(object) == "")
	})
}

func isKubectlApply(entry metav1.ManagedFieldsEntry) bool {
	return entry.Manager == kubectlServerSide && entry.Operation == metav1.ManagedFieldsOperationApply && entry.Subresource == ""
}

// patchAsKubectl makes the three-way patch of a client-side apply. It keeps kubectl's annotation up
// to date, under kubectl's manager, so that the two tools can take turns.
func (w Writer) patchAsKubectl(ctx context.Context, object, live *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	patchType, patch, err := threeWayPatch(object, live)
	if err != nil {
		return nil, fmt.Errorf("merging with what kubectl applied before (annotation %s): %w", corev1.LastAppliedConfigAnnotation, err)
	}
	if string(patch) == "{}" {
		return live, nil
	}
	patched, err := w.API.Patch(ctx, object.GetName(), patchType, patch,
		metav1.PatchOptions{FieldManager: kubectlClientSide, FieldValidation: metav1.FieldValidationStrict, DryRun: w.dryRun()})
	if slices.Contains(InvalidFields(err), "patch") {
		// This error quotes the whole object, which may be a Secret. An apply names only the field.
		w.DryRun = true
		if _, err := w.force(ctx, object, w.Manager); err != nil {
			return nil, err
		}
		return nil, errors.New("the API server cannot decode the manifest merged with what kubectl applied before")
	}
	return patched, err
}

func threeWayPatch(object, live *unstructured.Unstructured) (types.PatchType, []byte, error) {
	wanted, err := withLastApplied(object)
	if err != nil {
		return "", nil, err
	}
	if object.GetResourceVersion() != "" {
		// The patch holds only differences, and must hold the precondition.
		live = live.DeepCopy()
		live.SetResourceVersion("")
	}
	current, err := live.MarshalJSON()
	if err != nil {
		return "", nil, err
	}
	original := []byte(lastApplied(live))
	typed, err := builtin.Types().New(object.GroupVersionKind())
	if err != nil {
		// Only the kinds that have Go types merge their lists by key.
		patch, err := jsonmergepatch.CreateThreeWayJSONMergePatch(original, wanted, current)
		return types.MergePatchType, patch, err
	}
	mergeKeys, err := strategicpatch.NewPatchMetaFromStruct(typed)
	if err != nil {
		return "", nil, err
	}
	patch, err := strategicpatch.CreateThreeWayMergePatch(original, wanted, current, mergeKeys, true)
	return types.StrategicMergePatchType, patch, err
}

// withLastApplied encodes the manifest with a copy of itself in kubectl's annotation. If that would
// be too large, the annotation is null, which removes it.
func withLastApplied(object *unstructured.Unstructured) ([]byte, error) {
	annotations := object.GetAnnotations()
	if annotations == nil {
		annotations = map[string]string{}
	}
	wanted := object.DeepCopy()
	wanted.SetResourceVersion("")
	wanted.SetUID("")
	wanted.SetAnnotations(annotations)
	recorded := wanted.DeepCopy()
	// Were these recorded as applied, kubectl's next apply would remove a shared CRD's owners.
	unstructured.RemoveNestedField(recorded.Object, "metadata", "annotations", crdowners.Annotation)
	unstructured.RemoveNestedField(recorded.Object, "metadata", "labels", crdowners.Label)
	text, err := recorded.MarshalJSON()
	if err != nil {
		return nil, err
	}
	var value any
	annotations[corev1.LastAppliedConfigAnnotation] = string(text)
	if validation.ValidateAnnotationsSize(annotations) == nil {
		value = string(text)
	}
	if err := unstructured.SetNestedField(wanted.Object, value, "metadata", "annotations", corev1.LastAppliedConfigAnnotation); err != nil {
		return nil, err
	}
	wanted.SetResourceVersion(object.GetResourceVersion())
	return wanted.MarshalJSON()
}

// inheritKubectlFields makes kubectl's fields our manager's, so that our next apply can drop them.
func (w Writer) inheritKubectlFields(ctx context.Context, live *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	live = live.DeepCopy()
	entries := live.GetManagedFields()
	for i := range entries {
		if isKubectlApply(entries[i]) {
			entries[i].Operation = metav1.ManagedFieldsOperationUpdate // The library moves only these.
		}
	}
	live.SetManagedFields(entries)
	managers := sets.New(kubectlServerSide)
	if lastApplied(live) == "" {
		managers.Insert(kubectlClientSide)
	}
	patch, err := csaupgrade.UpgradeManagedFieldsPatch(live, managers, w.Manager)
	if err != nil {
		return nil, fmt.Errorf("taking over the fields that kubectl applied: %w", err)
	}
	return w.API.Patch(ctx, live.GetName(), types.JSONPatchType, patch, metav1.PatchOptions{FieldManager: w.Manager})
}
