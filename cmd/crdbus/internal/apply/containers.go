package apply

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/metadata"

	"github.com/crdbus/crdbus/internal/builtin"
	"github.com/crdbus/crdbus/internal/serverside"
)

var namespaceResource = corev1.SchemeGroupVersion.WithResource("namespaces")

// containers looks up the namespaces and CRDs that objects live in, each once. The API server
// accepts an update in one that is terminating, and then deletes the object.
type containers struct {
	api    metadata.Interface
	states map[container]containerState
}

type container struct {
	resource schema.GroupVersionResource
	name     string
}

type containerState int

const (
	// A container that the caller may not read counts as present.
	present containerState = iota
	missing
	terminating
)

func newContainers(api metadata.Interface) *containers {
	return &containers{api: api, states: map[container]containerState{}}
}

func (c *containers) forget() { clear(c.states) }

// noteNamespace saves the look-up of a namespace that has just been applied.
func (c *containers) noteNamespace(name string) {
	c.states[container{namespaceResource, name}] = present
}

func (c *containers) namespace(ctx context.Context, name string) (containerState, error) {
	return c.state(ctx, container{namespaceResource, name})
}

func crdOf(kind kind) container {
	return container{serverside.CRDResource, kind.resource + "." + kind.Group}
}

func (c *containers) state(ctx context.Context, of container) (containerState, error) {
	state, known := c.states[of]
	if known {
		return state, nil
	}
	switch found, err := c.api.Resource(of.resource).Get(ctx, of.name, metav1.GetOptions{}); {
	case apierrors.IsNotFound(err):
		state = missing
	case apierrors.IsForbidden(err):
	case err != nil:
		return present, err
	case found.DeletionTimestamp != nil:
		state = terminating
	}
	c.states[of] = state
	return state, nil
}

// checkNamespace returns an error if the namespace is being deleted. "" is no namespace.
func (c *containers) checkNamespace(ctx context.Context, name string) error {
	if name == "" {
		return nil
	}
	state, err := c.namespace(ctx, name)
	if state == terminating {
		return errNamespaceTerminating
	}
	return err
}

// checkKind returns an error if a served kind's CRD is being deleted.
func (c *containers) checkKind(ctx context.Context, kind kind) error {
	if builtin.IsGroup(kind.Group) {
		return nil
	}
	state, err := c.state(ctx, crdOf(kind))
	if state == terminating {
		return errKindTerminating
	}
	return err
}
