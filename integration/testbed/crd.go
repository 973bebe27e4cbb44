package testbed

import (
	"strings"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
)

// CRD describes a custom kind. Edit its Spec before Install for anything unusual.
type CRD struct {
	*apiextensionsv1.CustomResourceDefinition
}

// NewCRD describes a namespaced kind in a group of its own, with one version, v1, that has a status
// subresource and accepts any content.
func NewCRD(kind string) CRD {
	return NewCRDIn(Unique("test")+".example.com", kind)
}

// NewCRDIn is NewCRD in a given group.
func NewCRDIn(group, kind string) CRD {
	plural := strings.ToLower(kind) + "s"
	return CRD{&apiextensionsv1.CustomResourceDefinition{
		ObjectMeta: metav1.ObjectMeta{Name: plural + "." + group},
		Spec: apiextensionsv1.CustomResourceDefinitionSpec{
			Group: group,
			Scope: apiextensionsv1.NamespaceScoped,
			Names: apiextensionsv1.CustomResourceDefinitionNames{Kind: kind, Plural: plural},
			Versions: []apiextensionsv1.CustomResourceDefinitionVersion{{
				Name: "v1", Served: true, Storage: true,
				Subresources: &apiextensionsv1.CustomResourceSubresources{Status: &apiextensionsv1.CustomResourceSubresourceStatus{}},
				Schema: &apiextensionsv1.CustomResourceValidation{
					OpenAPIV3Schema: &apiextensionsv1.JSONSchemaProps{Type: "object", XPreserveUnknownFields: new(true)},
				},
			}},
		},
	}}
}

// ClusterScoped returns a copy whose objects have no namespace.
func (d CRD) ClusterScoped() CRD {
	d = CRD{d.DeepCopy()}
	d.Spec.Scope = apiextensionsv1.ClusterScoped
	return d
}

// WithVersion returns a copy that also serves a version like its first.
func (d CRD) WithVersion(name string) CRD {
	d = CRD{d.DeepCopy()}
	version := d.Spec.Versions[0].DeepCopy()
	version.Name, version.Served, version.Storage = name, true, false
	d.Spec.Versions = append(d.Spec.Versions, *version)
	return d
}

// GVK returns the kind at its first served version.
func (d CRD) GVK() schema.GroupVersionKind {
	kind := schema.GroupVersionKind{Group: d.Spec.Group, Kind: d.Spec.Names.Kind}
	for _, version := range d.Spec.Versions {
		if version.Served {
			kind.Version = version.Name
			break
		}
	}
	return kind
}

// GVR returns the resource at its first served version.
func (d CRD) GVR() schema.GroupVersionResource {
	return d.GVK().GroupVersion().WithResource(d.Spec.Names.Plural)
}

// Empty returns an object that has only its kind, for Get or a controller's For.
func (d CRD) Empty() *unstructured.Unstructured {
	object := &unstructured.Unstructured{}
	object.SetGroupVersionKind(d.GVK())
	return object
}

// EmptyList returns a list that has only its kind.
func (d CRD) EmptyList() *unstructured.UnstructuredList {
	list := &unstructured.UnstructuredList{}
	list.SetGroupVersionKind(d.GVK().GroupVersion().WithKind(d.Spec.Names.Kind + "List"))
	return list
}

// Object returns an object of the kind. Spec may be nil.
func (d CRD) Object(namespace, name string, spec map[string]any) *unstructured.Unstructured {
	object := d.Empty()
	object.SetNamespace(namespace)
	object.SetName(name)
	if spec != nil {
		object.Object["spec"] = spec
	}
	return object
}

// Install creates or updates CRDs, and returns once each can be listed and discovered.
func (c *Cluster) Install(t T, crds ...CRD) {
	t.Helper()
	for _, d := range crds {
		c.Apply(t, d.DeepCopy())
	}
	for _, d := range crds {
		Eventually(t, func() error {
			if _, err := c.Objects(d).List(t.Context(), metav1.ListOptions{Limit: 1}); err != nil {
				return err
			}
			_, err := c.Client.RESTMapper().RESTMapping(d.GVK().GroupKind(), d.GVK().Version)
			return err
		})
	}
}

// Uninstall deletes CRDs, and returns once they are gone.
func (c *Cluster) Uninstall(t T, crds ...CRD) {
	t.Helper()
	for _, d := range crds {
		Must(t, c.Client.Delete(t.Context(), d.DeepCopy()))
	}
	for _, d := range crds {
		c.WaitGone(t, d.CustomResourceDefinition)
	}
}

// Objects returns a client for the kind that depends on no discovery.
func (c *Cluster) Objects(d CRD) dynamic.NamespaceableResourceInterface {
	return c.Dynamic.Resource(d.GVR())
}
