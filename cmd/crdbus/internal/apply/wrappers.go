package apply

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"

	"github.com/crdbus/crdbus/internal/manifest"
	"github.com/crdbus/crdbus/internal/submitter"
	"github.com/crdbus/crdbus/internal/wrapper"
)

const (
	managedByLabel = "app.kubernetes.io/managed-by"
	managedBy      = "crdbus-apply"
	maxNamePrefix  = 50
)

var notInNames = regexp.MustCompile(`[^a-z0-9]+`)

// wrappers writes and removes the Deferred objects of `crdbus apply`.
type wrappers struct {
	kube kubernetes.Interface
	api  dynamic.NamespaceableResourceInterface
	// caller is nil until available has succeeded.
	caller *authenticationv1.UserInfo
	// known holds the names of the wrappers in each namespace that has been listed.
	known map[string]map[string]bool
	// submitted dates each wrapper that this submission stored.
	submitted map[types.NamespacedName]time.Time
}

func newWrappers(kube kubernetes.Interface, api dynamic.Interface) *wrappers {
	return &wrappers{
		kube: kube, api: api.Resource(wrapper.Resource),
		known: map[string]map[string]bool{}, submitted: map[types.NamespacedName]time.Time{},
	}
}

// wrapperName is the same for every submission of an object, so a later one replaces an earlier.
func wrapperName(object manifest.Object) string {
	readable := notInNames.ReplaceAllString(strings.ToLower(object.GetKind()+"-"+object.GetName()), "-")
	sum := sha256.Sum256([]byte(object.GroupVersionKind().GroupKind().String() + "/" + object.GetName()))
	return strings.TrimLeft(fmt.Sprintf("%s-%x", strings.TrimRight(readable[:min(len(readable), maxNamePrefix)], "-"), sum[:6]), "-")
}

// available says why nothing can be deferred on this cluster, if that is so.
func (w *wrappers) available(ctx context.Context, kinds *kinds) error {
	if w.caller != nil {
		return nil
	}
	if err := submitter.Supported(w.kube.Discovery()); err != nil {
		return err
	}
	if kind, err := kinds.at(wrapper.Kind); err != nil {
		return err
	} else if !kind.served {
		return errors.New("crdbus is not installed; run `crdbus install`")
	}
	// Without the policy, a wrapper would wait for someone to confirm it. Few callers may look.
	if _, err := submitter.ReadSeal(ctx, w.kube.AdmissionregistrationV1()); errors.Is(err, submitter.ErrNotEnforced) {
		return err
	}
	review, err := w.kube.AuthenticationV1().SelfSubjectReviews().Create(ctx, &authenticationv1.SelfSubjectReview{}, metav1.CreateOptions{})
	if err != nil {
		return fmt.Errorf("asking who you are: %w", err)
	}
	w.caller = &review.Status.UserInfo
	return nil
}

func (w *wrappers) submit(ctx context.Context, namespace string, object manifest.Object, once wrapper.Once, dryRun bool) error {
	options := metav1.ApplyOptions{FieldManager: wrapper.SubmitManager, Force: true}
	if dryRun {
		options.DryRun = []string{metav1.DryRunAll}
	}
	d := wrapper.Deferred{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: wrapperName(object), Labels: map[string]string{managedByLabel: managedBy}},
		Spec:       wrapper.Spec{Object: wrapper.ForApply(object.Unstructured).Object, Submitter: w.caller, Once: &once},
	}
	body, err := d.Unstructured()
	if err != nil {
		return err
	}
	stored, err := w.api.Namespace(namespace).Apply(ctx, d.Name, body, options)
	if seen := once.Replaces; err != nil && seen != nil && seen.Digest != "" && strings.Contains(err.Error(), "digest: field not declared") {
		// The cluster has an older crdbus, which goes by the generation alone.
		once.Replaces = &wrapper.Revision{UID: seen.UID, Generation: seen.Generation}
		return w.submit(ctx, namespace, object, once, dryRun)
	}
	if err != nil && strings.Contains(err.Error(), "byCommand: field not declared") {
		return errors.New("deferring it: the cluster has an older crdbus; upgrade that, or run `crdbus install`")
	} else if err != nil {
		return fmt.Errorf("deferring it: %w", err)
	}
	w.submitted[types.NamespacedName{Namespace: namespace, Name: d.Name}] = once.SubmittedAt.Truncate(time.Microsecond)
	if names := w.known[namespace]; names != nil {
		names[d.Name] = true
	}
	if _, marked := stored.GetAnnotations()[submitter.UnverifiedAnnotation]; marked && !dryRun {
		// The whole spec is now the caller's, and the version keeps it so.
		confirm := fmt.Appendf(nil, `{"metadata":{"resourceVersion":%q,"annotations":{%q:null}}}`, stored.GetResourceVersion(), submitter.UnverifiedAnnotation)
		_, err = w.api.Namespace(namespace).Patch(ctx, d.Name, types.MergePatchType, confirm, metav1.PatchOptions{FieldManager: wrapper.SubmitManager})
		if apierrors.IsConflict(err) {
			return w.submit(ctx, namespace, object, once, dryRun)
		}
	}
	return err
}

// wrote reports whether existing is what this submission's wrapper of the object wrote.
func (w *wrappers) wrote(namespace string, object manifest.Object, existing metav1.Object) bool {
	written, err := time.Parse(time.RFC3339Nano, existing.GetAnnotations()[wrapper.SubmittedAnnotation])
	return err == nil && written.Equal(w.submitted[types.NamespacedName{Namespace: namespace, Name: wrapperName(object)}])
}

// list returns the wrappers of `crdbus apply` in a namespace, by name.
func (w *wrappers) list(ctx context.Context, namespace string) (map[string]*wrapper.Deferred, error) {
	list, err := w.api.Namespace(namespace).List(ctx, metav1.ListOptions{LabelSelector: managedByLabel + "=" + managedBy})
	if err != nil {
		return nil, err
	}
	found := map[string]*wrapper.Deferred{}
	for _, item := range list.Items {
		if found[item.GetName()], err = wrapper.From(&item); err != nil {
			return nil, err
		}
	}
	return found, nil
}

// cancel removes the wrapper that holds an earlier copy of an object. A caller who may not do so
// loses nothing, because such a wrapper yields to an object that exists.
func (w *wrappers) cancel(ctx context.Context, namespace string, object manifest.Object) error {
	needless := func(err error) bool { return err == nil || apierrors.IsNotFound(err) || apierrors.IsForbidden(err) }
	if w.known[namespace] == nil {
		found, err := w.list(ctx, namespace)
		if !needless(err) {
			return fmt.Errorf("applied, but looking for an earlier deferred copy failed: %w", err)
		}
		w.known[namespace] = map[string]bool{}
		for name := range found {
			w.known[namespace][name] = true
		}
	}
	if name := wrapperName(object); w.known[namespace][name] {
		if err := w.api.Namespace(namespace).Delete(ctx, name, metav1.DeleteOptions{}); !needless(err) {
			return fmt.Errorf("applied, but removing the earlier deferred copy failed: %w", err)
		}
	}
	return nil
}
