package apply

import (
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/discovery"
)

// kind is what discovery says of one kind at one version.
type kind struct {
	schema.GroupVersionKind
	resource           string
	served, namespaced bool
	// terminating is true of a kind that counts as not served because its CRD is being deleted.
	terminating bool
	// other is the same kind at a version that is served, and similar a served kind with nearly its name.
	other   *kind
	similar string
}

// String describes a kind that is not served.
func (k kind) String() string {
	text := fmt.Sprintf("kind %s in %s", k.Kind, k.GroupVersion())
	switch {
	case k.terminating:
		return text + " (its CRD is being deleted)"
	case k.other != nil:
		return fmt.Sprintf("%s (the cluster serves it as %s)", text, k.other.GroupVersion())
	case k.similar != "":
		return fmt.Sprintf("%s (did you mean %s?)", text, k.similar)
	}
	return text
}

// kinds reads discovery one group version at a time, so a broken API elsewhere does not matter.
type kinds struct {
	discovery discovery.DiscoveryInterface
	groups    *metav1.APIGroupList
	resources map[schema.GroupVersion][]metav1.APIResource
}

func newKinds(api discovery.DiscoveryInterface) *kinds {
	return &kinds{discovery: api, resources: map[schema.GroupVersion][]metav1.APIResource{}}
}

func (k *kinds) forget() {
	k.groups = nil
	clear(k.resources)
}

// recheck is find with a fresh look at the kind's own version.
func (k *kinds) recheck(gvk schema.GroupVersionKind) (kind, error) {
	delete(k.resources, gvk.GroupVersion())
	return k.find(gvk)
}

func (k *kinds) find(gvk schema.GroupVersionKind) (kind, error) {
	found, err := k.at(gvk)
	if err != nil || found.served {
		return found, err
	}
	versions, err := k.versionsOf(gvk.Group)
	if err != nil {
		return found, err
	}
	var names []string
	for _, version := range versions {
		other, err := k.at(gvk.GroupKind().WithVersion(version))
		if err != nil {
			return found, err
		}
		if other.served {
			found.other = &other
			return found, nil
		}
		for _, resource := range k.resources[other.GroupVersion()] {
			names = append(names, resource.Kind)
		}
	}
	found.similar = closest(gvk.Kind, names)
	return found, nil
}

func (k *kinds) at(gvk schema.GroupVersionKind) (kind, error) {
	resources, known := k.resources[gvk.GroupVersion()]
	if !known {
		list, err := k.discovery.ServerResourcesForGroupVersion(gvk.GroupVersion().String())
		if err == nil {
			resources = slices.DeleteFunc(list.APIResources, func(r metav1.APIResource) bool { return strings.Contains(r.Name, "/") })
		} else if !apierrors.IsNotFound(err) {
			return kind{}, fmt.Errorf("discovering %s: %w", gvk.GroupVersion(), err)
		}
		k.resources[gvk.GroupVersion()] = resources
	}
	for _, resource := range resources {
		if resource.Kind == gvk.Kind {
			return kind{GroupVersionKind: gvk, resource: resource.Name, served: true, namespaced: resource.Namespaced}, nil
		}
	}
	return kind{GroupVersionKind: gvk}, nil
}

func (k *kinds) versionsOf(group string) (versions []string, err error) {
	if k.groups == nil {
		if k.groups, err = k.discovery.ServerGroups(); err != nil {
			return nil, fmt.Errorf("discovering API groups: %w", err)
		}
	}
	for _, g := range k.groups.Groups {
		for _, version := range g.Versions {
			if g.Name == group {
				versions = append(versions, version.Version)
			}
		}
	}
	return versions, nil
}

// closest returns the candidate that the fewest edits make of name, if they are few enough for a slip.
func closest(name string, candidates []string) (best string) {
	limit := 2 + len(name)/12
	for _, candidate := range candidates {
		if d := editDistance(strings.ToLower(name), strings.ToLower(candidate)); d <= limit {
			best, limit = candidate, d-1
		}
	}
	return best
}

func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
