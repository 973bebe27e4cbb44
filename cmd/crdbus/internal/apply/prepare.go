package apply

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/builtin"
	"github.com/crdbus/crdbus/internal/manifest"
	"github.com/crdbus/crdbus/internal/serverside"
	"github.com/crdbus/crdbus/internal/wrapper"
)

var (
	namespaceKind      = schema.GroupKind{Kind: "Namespace"}
	podKind            = schema.GroupKind{Kind: "Pod"}
	serviceAccountKind = schema.GroupKind{Kind: "ServiceAccount"}
	roleKind           = schema.GroupKind{Group: rbacv1.GroupName, Kind: "Role"}
	clusterRoleKind    = schema.GroupKind{Group: rbacv1.GroupName, Kind: "ClusterRole"}
	priorityClassKind  = schema.GroupKind{Group: "scheduling.k8s.io", Kind: "PriorityClass"}
	runtimeClassKind   = schema.GroupKind{Group: "node.k8s.io", Kind: "RuntimeClass"}
	storageClassKind   = schema.GroupKind{Group: "storage.k8s.io", Kind: "StorageClass"}
	ingressClassKind   = schema.GroupKind{Group: "networking.k8s.io", Kind: "IngressClass"}
	ingressKind        = schema.GroupKind{Group: "networking.k8s.io", Kind: "Ingress"}
	limitRangeKind     = schema.GroupKind{Kind: "LimitRange"}
	volumeClaimKind    = schema.GroupKind{Kind: "PersistentVolumeClaim"}
)

// foundations are the kinds that other objects need, or take defaults from, in the order of writing.
var foundations = []schema.GroupKind{
	namespaceKind, serverside.CRDKind, serviceAccountKind, roleKind, clusterRoleKind,
	{Group: rbacv1.GroupName, Kind: "RoleBinding"}, {Group: rbacv1.GroupName, Kind: "ClusterRoleBinding"},
	priorityClassKind, runtimeClassKind, storageClassKind, ingressClassKind, {Group: "networking.k8s.io", Kind: "NetworkPolicy"},
	limitRangeKind, {Kind: "Secret"}, {Kind: "ConfigMap"}, {Kind: "PersistentVolume"}, volumeClaimKind, {Kind: "Service"},
}

// isGate reports whether objects of the kind can refuse others. Gates are written last: they take
// effect after an unknown delay, and often depend on a server that the same submission starts.
func isGate(kind schema.GroupKind) bool {
	return kind.Group == admissionv1.GroupName || kind.Group == "apiregistration.k8s.io" || kind == schema.GroupKind{Kind: "ResourceQuota"}
}

func rank(kind schema.GroupKind) int {
	if i := slices.Index(foundations, kind); i >= 0 {
		return i
	} else if builtin.IsGroup(kind.Group) {
		return len(foundations)
	}
	return len(foundations) + 1
}

func compareIDs(a, b objectID) int {
	if a.kind != b.kind {
		return cmp.Or(cmp.Compare(rank(a.kind), rank(b.kind)), cmp.Compare(a.kind.Group, b.kind.Group), cmp.Compare(a.kind.Kind, b.kind.Kind))
	}
	return cmp.Or(cmp.Compare(a.namespace, b.namespace), cmp.Compare(a.name, b.name))
}

// prepare refuses a submission that cannot be right, before any of it is written. It returns each
// object once, in an order that does not depend on the one given.
func (a *Applier) prepare(objects []manifest.Object) ([]manifest.Object, error) {
	crds := map[schema.GroupKind]manifest.Object{}
	for _, object := range objects {
		if kindOf(object) == serverside.CRDKind {
			crds[definedKind(object)] = object
			a.pendingCRDs[definedKind(object)] = true
		}
	}

	var problems []error
	distinct := map[objectID]manifest.Object{}
	for _, object := range objects {
		builtIn := builtin.IsGroup(kindOf(object).Group)
		kind, err := a.kinds.find(object.GroupVersionKind())
		if err != nil && builtIn {
			// Any other kind may be of a broken aggregated API, which fails only its own objects.
			return nil, err
		}
		if kind.other != nil {
			kind.namespaced = kind.other.namespaced
		} else if !kind.served {
			kind.namespaced = true
		}
		crd, defined := crds[kindOf(object)]
		if defined {
			scope, _, _ := unstructured.NestedString(crd.Object, "spec", "scope")
			kind.namespaced = scope != "Cluster"
		}
		id := a.idOf(object, kind)
		earlier, repeated := distinct[id]
		switch {
		case !kind.served && builtIn:
			problems = append(problems, fmt.Errorf("%s: this cluster has no %s", object.Position, kind))
		case defined && leavesOut(crd, object.GroupVersionKind().Version):
			problems = append(problems, fmt.Errorf("%s: its CRD, at %s, does not serve %s", object.Position, crd.Position, object.GroupVersionKind().Version))
		case a.options.EnforceNamespace && kind.namespaced && id.namespace != a.options.Namespace:
			problems = append(problems, fmt.Errorf("%s: the object is in namespace %q, but -n says %q", object.Position, id.namespace, a.options.Namespace))
		case !repeated:
			distinct[id] = object
		case !reflect.DeepEqual(bodyOf(earlier, id.namespace), bodyOf(object, id.namespace)):
			problems = append(problems, fmt.Errorf("%s: %s is also at %s, with other content; keep one of them",
				object.Position, Result{Object: object}.Name(), earlier.Position))
		}
	}

	var ordered []manifest.Object
	for _, id := range slices.SortedFunc(maps.Keys(distinct), compareIDs) {
		ordered = append(ordered, distinct[id])
	}
	return ordered, errors.Join(problems...)
}

func (a *Applier) idOf(object manifest.Object, kind kind) objectID {
	id := objectID{kind: kindOf(object), name: object.GetName()}
	if kind.namespaced {
		id.namespace = a.namespaceOf(object)
	}
	return id
}

// bodyOf returns what is sent for a manifest.
func bodyOf(object manifest.Object, namespace string) *unstructured.Unstructured {
	body := wrapper.ForApply(object.Unstructured)
	body.SetNamespace(namespace)
	return body
}

func definedKind(crd manifest.Object) schema.GroupKind {
	group, _, _ := unstructured.NestedString(crd.Object, "spec", "group")
	name, _, _ := unstructured.NestedString(crd.Object, "spec", "names", "kind")
	return schema.GroupKind{Group: group, Kind: name}
}

// leavesOut reports whether the CRD's manifest lists its versions, and does not serve this one.
func leavesOut(crd manifest.Object, version string) bool {
	field, _, _ := unstructured.NestedFieldNoCopy(crd.Object, "spec", "versions")
	versions, _ := field.([]any)
	return len(versions) > 0 && !slices.ContainsFunc(versions, func(item any) bool {
		fields, _ := item.(map[string]any)
		served, _ := fields["served"].(bool)
		return served && fields["name"] == version
	})
}
