package serverside

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/util/retry"

	"github.com/crdbus/crdbus/internal/crdchange"
	"github.com/crdbus/crdbus/internal/crdowners"
)

type definition = apiextensionsv1.CustomResourceDefinition

// CRDWriter writes CRDs. A change that would lose data is refused with a *crdchange.LossError, and
// an injected CA and the record of a shared CRD's owners stay.
type CRDWriter struct {
	// Writer's API is that of CRDs.
	Writer
	// Objects lists the objects that a change is judged by.
	Objects dynamic.Interface
	// Rewritten, if set, gives each stored object as a dry run would have left it.
	Rewritten func(stored *unstructured.Unstructured) *unstructured.Unstructured
	// Force turns a refusal into a warning.
	Force bool
}

// WrittenCRD is a CRD as it was stored, or would be.
type WrittenCRD struct {
	*apiextensionsv1.CustomResourceDefinition
	// Changed is true if the CRD is new, or has a new spec.
	Changed  bool
	Warnings []string
}

// Apply creates or updates the CRD. It returns ErrBeingDeleted for one that is terminating.
func (w CRDWriter) Apply(ctx context.Context, manifest *unstructured.Unstructured) (written WrittenCRD, err error) {
	// The API server's controllers write a CRD's status several times after each change.
	overtaken := func(err error) bool {
		return (apierrors.IsConflict(err) && !IsFieldConflict(err)) || apierrors.IsAlreadyExists(err)
	}
	schedule := retry.DefaultRetry
	schedule.Steps = 20
	err = retry.OnError(schedule, overtaken, func() error {
		written, err = w.try(ctx, manifest)
		return err
	})
	return written, err
}

func (w CRDWriter) try(ctx context.Context, manifest *unstructured.Unstructured) (WrittenCRD, error) {
	live, readErr := w.API.Get(ctx, manifest.GetName(), metav1.GetOptions{})
	if readErr == nil {
		return w.Update(ctx, manifest, live)
	} else if !apierrors.IsNotFound(readErr) && !apierrors.IsForbidden(readErr) {
		return WrittenCRD{}, readErr
	}
	unreadable := apierrors.IsForbidden(readErr)
	write := w.Create
	if unreadable && w.Force {
		write = w.Writer.Apply
	}
	stored, err := write(ctx, manifest)
	if unreadable && apierrors.IsConflict(err) {
		return WrittenCRD{}, fmt.Errorf("a change to it cannot be checked for loss of data: %w", readErr)
	} else if err != nil {
		return WrittenCRD{}, err
	}
	crd, err := decodeCRD(stored)
	return WrittenCRD{CustomResourceDefinition: crd, Changed: true}, err
}

// Update fails with a conflict unless the CRD is still as it was read.
func (w CRDWriter) Update(ctx context.Context, manifest, live *unstructured.Unstructured) (WrittenCRD, error) {
	before, offered, err := decodeChange(live, manifest)
	if err != nil {
		return WrittenCRD{}, err
	}
	manifest = manifest.DeepCopy()
	manifest.SetResourceVersion(live.GetResourceVersion())
	if crdchange.KeepCA(before, offered) {
		bundle := base64.StdEncoding.EncodeToString(offered.Spec.Conversion.Webhook.ClientConfig.CABundle)
		if err := unstructured.SetNestedField(manifest.Object, bundle, "spec", "conversion", "webhook", "clientConfig", "caBundle"); err != nil {
			return WrittenCRD{}, err
		}
	}
	if err := keepOwners(manifest, before, false); err != nil {
		return WrittenCRD{}, err
	}

	apiextensionsv1.SetDefaults_CustomResourceDefinitionSpec(&offered.Spec)
	if equality.Semantic.DeepEqual(before.Spec, offered.Spec) {
		// There is nothing to judge, and a large CRD is slow to rehearse.
		_, err := w.Writer.Update(ctx, manifest, live)
		return WrittenCRD{CustomResourceDefinition: before}, err
	}

	rehearsal, write := w.Writer, Writer.Update
	rehearsal.DryRun = true
	proposed, err := write(rehearsal, ctx, manifest, live)
	if crdchange.HasWebhook(before) && !crdchange.HasWebhook(offered) && slices.ContainsFunc(InvalidFields(err), isConversionPath) {
		write = Writer.dropWebhook
		proposed, err = write(rehearsal, ctx, manifest, live)
	}
	if err != nil {
		return WrittenCRD{}, err
	}
	after, err := decodeCRD(proposed)
	if err != nil {
		return WrittenCRD{}, err
	}
	written, err := w.judge(ctx, before, after)
	if crdchange.HasWebhook(after) && !crdchange.HasWebhook(offered) {
		written.Warnings = append(written.Warnings, "its conversion webhook stays, because another tool set it; to drop it, set spec.conversion.strategy to None")
	}
	if err != nil || w.DryRun {
		return written, err
	}
	if err := keepOwners(manifest, before, written.Changed); err != nil {
		return WrittenCRD{}, err
	}
	_, err = write(w.Writer, ctx, manifest, live)
	return written, err
}

// Preview is Apply with nothing but reads. It takes the manifest for the whole of the result.
func (w CRDWriter) Preview(ctx context.Context, manifest *unstructured.Unstructured) (WrittenCRD, error) {
	live, err := w.API.Get(ctx, manifest.GetName(), metav1.GetOptions{})
	if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) {
		crd, err := decodeCRD(manifest)
		return WrittenCRD{CustomResourceDefinition: crd, Changed: true}, err
	} else if err != nil {
		return WrittenCRD{}, err
	}
	before, after, err := decodeChange(live, manifest)
	if err != nil {
		return WrittenCRD{}, err
	}
	if after.Spec.Conversion == nil {
		// An operator may have set it, and an apply would leave that.
		after.Spec.Conversion = before.Spec.Conversion
	}
	return w.judge(ctx, before, after)
}

func (w CRDWriter) judge(ctx context.Context, before, after *definition) (WrittenCRD, error) {
	warnings, err := crdchange.Judge(ctx, w.Objects, crdchange.Change{Live: before, Proposed: after, Force: w.Force, Rewritten: w.Rewritten})
	return WrittenCRD{after, !equality.Semantic.DeepEqual(before.Spec, after.Spec), warnings}, err
}

func decodeChange(live, manifest *unstructured.Unstructured) (before, offered *definition, err error) {
	if live.GetDeletionTimestamp() != nil {
		return nil, nil, ErrBeingDeleted
	}
	before, liveErr := decodeCRD(live)
	offered, manifestErr := decodeCRD(manifest)
	return before, offered, errors.Join(liveErr, manifestErr)
}

func decodeCRD(object *unstructured.Unstructured) (*definition, error) {
	crd := &definition{}
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, crd); err != nil {
		return nil, apierrors.NewBadRequest("not a valid CustomResourceDefinition: " + err.Error())
	}
	return crd, nil
}

// keepOwners puts the live record of owners in the manifest, in place of any that an export carries.
// When the spec changes, the record gains what the owners' own copies declare, since the installed
// CRD will no longer show that.
func keepOwners(manifest *unstructured.Unstructured, live *definition, changed bool) error {
	unstructured.RemoveNestedField(manifest.Object, "metadata", "annotations", crdowners.Annotation)
	unstructured.RemoveNestedField(manifest.Object, "metadata", "labels", crdowners.Label)
	record, err := crdowners.Read(live)
	if err != nil || record == nil {
		return err
	}
	for _, owner := range record.Names() {
		if changed && record.HasInstalledCopy(owner) {
			record.SetCopy(owner, live)
		}
	}
	carrier := &definition{ObjectMeta: metav1.ObjectMeta{Labels: manifest.GetLabels(), Annotations: manifest.GetAnnotations()}}
	record.Write(carrier)
	manifest.SetLabels(carrier.Labels)
	manifest.SetAnnotations(carrier.Annotations)
	return nil
}

func isConversionPath(path string) bool { return strings.HasPrefix(path, "spec.conversion") }

// dropWebhook is Update for a manifest without the live conversion webhook. An apply would leave the
// part that a CA injector holds, so a patch changes the whole spec first.
func (w Writer) dropWebhook(ctx context.Context, manifest, live *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	spec := map[string]any{}
	given, _ := manifest.Object["spec"].(map[string]any)
	maps.Copy(spec, given)
	spec["conversion"] = map[string]any{"strategy": apiextensionsv1.NoneConverter, "webhook": nil}
	patch, err := json.Marshal(map[string]any{"metadata": map[string]any{"resourceVersion": live.GetResourceVersion()}, "spec": spec})
	if err != nil {
		return nil, err
	}
	live, err = w.API.Patch(ctx, manifest.GetName(), types.MergePatchType, patch, metav1.PatchOptions{FieldManager: w.Manager, DryRun: w.dryRun()})
	if err != nil || w.DryRun {
		return live, err
	}
	return w.Update(ctx, following(manifest, live), live)
}
