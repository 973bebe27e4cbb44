// Package sharedcrd installs a CustomResourceDefinition that several parties ship.
//
// Each installer is recorded on the CRD as an owner. Installers may run at once and in any order.
// None downgrades the CRD, or drops an API version that is stored or that another owner uses. An
// older copy can always join. A newer one is refused if stored objects would lose or misread data,
// or another owner's copy would lose a field, and the refusal names them. A CRD is deleted only
// when its last owner has left and it has no objects. A CRD that was installed some other way is
// used as it is: it is never changed, recorded or deleted.
package sharedcrd

import (
	"cmp"
	"context"
	"fmt"
	"io"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apiextensionsclient "k8s.io/apiextensions-apiserver/pkg/client/clientset/clientset"
	typedv1 "k8s.io/apiextensions-apiserver/pkg/client/clientset/clientset/typed/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/crdbus/crdbus/internal/crdowners"
	"github.com/crdbus/crdbus/internal/manifest"
)

type definition = apiextensionsv1.CustomResourceDefinition

// Client installs and removes shared CRDs. It needs no bus, and is safe for concurrent use.
type Client struct {
	extensions apiextensionsclient.Interface
	objects    dynamic.Interface
}

// New returns a Client for the cluster.
func New(config *rest.Config) (*Client, error) {
	extensions, err := apiextensionsclient.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	// Objects are read one page after another, which client-go's default limit would only slow down.
	paging := rest.CopyConfig(config)
	paging.QPS = cmp.Or(paging.QPS, -1)
	objects, err := dynamic.NewForConfig(paging)
	if err != nil {
		return nil, err
	}
	return &Client{extensions, objects}, nil
}

func (c *Client) crds() typedv1.CustomResourceDefinitionInterface {
	return c.extensions.ApiextensionsV1().CustomResourceDefinitions()
}

// Parse reads CRDs from YAML or JSON, and refuses anything else. Errors give name and the line.
func Parse(name string, r io.Reader) ([]*apiextensionsv1.CustomResourceDefinition, error) {
	objects, err := manifest.Parse(name, r)
	if err != nil {
		return nil, err
	}
	return manifest.CRDs(objects)
}

// Action is what happened to a CRD.
type Action string

// The actions of Install and Uninstall.
const (
	Created  Action = "created"
	Upgraded Action = "upgraded"
	// Kept means that the definition stays as it was; the owners may have changed.
	Kept Action = "kept"
	// Foreign means that the CRD was installed some other way, and was not touched.
	Foreign Action = "not shared"
	Deleted Action = "deleted"
	Absent  Action = "absent"
)

// Result is what happened to one CRD, and why.
type Result struct {
	Name   string
	Action Action
	Detail string
	// Warnings name the objects that are no longer valid, and what the installed copy lacks of the
	// owner's. String leaves them out.
	Warnings []string
}

func (r Result) String() string {
	if r.Detail == "" {
		return fmt.Sprintf("%s %s", r.Name, r.Action)
	}
	return fmt.Sprintf("%s %s: %s", r.Name, r.Action, r.Detail)
}

// Shared describes a CRD that Install created.
type Shared struct {
	Name string `json:"name"`
	// Release is that of the installed definition, if its installer gave one.
	Release string `json:"release,omitempty"`
	// Versions are the API versions that it serves.
	Versions []string `json:"versions"`
	Owners   []string `json:"owners"`
}

// List returns the shared CRDs in order of name, including those that have lost their last owner.
func (c *Client) List(ctx context.Context) ([]Shared, error) {
	list, err := c.crds().List(ctx, metav1.ListOptions{LabelSelector: crdowners.Label})
	if err != nil {
		return nil, fmt.Errorf("listing CRDs: %w", err)
	}
	all := []Shared{}
	for i := range list.Items {
		crd := &list.Items[i]
		r, err := crdowners.Read(crd)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", crd.Name, err)
		}
		if r != nil {
			owners := append([]string{}, r.Names()...)
			all = append(all, Shared{Name: crd.Name, Release: r.Release, Versions: servedVersions(crd), Owners: owners})
		}
	}
	return all, nil
}

func servedVersions(crd *definition) []string {
	names := []string{}
	for _, version := range crd.Spec.Versions {
		if version.Served {
			names = append(names, version.Name)
		}
	}
	return names
}
