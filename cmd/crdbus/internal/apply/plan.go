package apply

import (
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/crdchange"
)

// plan is what a dry run has only pretended to write.
type plan struct {
	created map[objectID]bool
	// crds are those that would be created or changed.
	crds map[schema.GroupKind]*plannedCRD
	// rewritten holds, as they would be stored, the objects by which a refused CRD is judged again.
	rewritten map[objectID]*unstructured.Unstructured
	// grants is true if the submission may change the caller's own rights.
	grants bool
}

type plannedCRD struct {
	*apiextensionsv1.CustomResourceDefinition
	validator *crdchange.Validator
	// allowed holds the namespaces in which the caller is known to have the right to create objects.
	allowed map[string]bool
}

func newPlan() *plan {
	return &plan{created: map[objectID]bool{}, crds: map[schema.GroupKind]*plannedCRD{}, rewritten: map[objectID]*unstructured.Unstructured{}}
}

// note takes the answer to a dry run, which is nil if the API server could give none.
func (p *plan) note(id objectID, stored *unstructured.Unstructured, crdPending bool) {
	if stored == nil || stored.GetResourceVersion() == "" {
		p.created[id] = true
	}
	if stored != nil && crdPending {
		p.rewritten[id] = stored
	}
	p.grants = p.grants || id.kind.Group == roleKind.Group
}

func (p *plan) createsNamespace(name string) bool {
	return p.created[objectID{kind: namespaceKind, name: name}]
}

// rewrite returns a stored object as the dry run would have left it.
func (p *plan) rewrite(stored *unstructured.Unstructured) *unstructured.Unstructured {
	planned := p.rewritten[objectID{stored.GroupVersionKind().GroupKind(), stored.GetNamespace(), stored.GetName()}]
	if planned == nil {
		return stored
	}
	planned = planned.DeepCopy()
	planned.SetAPIVersion(stored.GetAPIVersion())
	return planned
}
