package sharedcrd

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	recordAnnotation = "crdbus.dev/owners"
	// sharedLabel lets List skip other CRDs, whose schemas can be large.
	sharedLabel  = "crdbus.dev/shared"
	recordFormat = 1
)

// record lives on the CRD itself, so one compare-and-swap changes the definition and its owners.
type record struct {
	Format  int    `json:"format"`
	Release string `json:"release,omitempty"`
	// Owners maps each owner to the API versions that its copy of the CRD serves.
	Owners map[string][]string `json:"owners"`
}

// readRecord returns nil for a CRD that was installed some other way.
func readRecord(crd *definition) (*record, error) {
	text, found := crd.Annotations[recordAnnotation]
	if !found {
		return nil, nil
	}
	r := &record{}
	if err := json.Unmarshal([]byte(text), r); err != nil {
		return nil, fmt.Errorf("%s: annotation %s is damaged: %w", crd.Name, recordAnnotation, err)
	}
	if r.Format != recordFormat {
		return nil, fmt.Errorf("%s: annotation %s has format %d, and this release of crdbus reads only %d", crd.Name, recordAnnotation, r.Format, recordFormat)
	}
	if r.Owners == nil {
		r.Owners = map[string][]string{}
	}
	return r, nil
}

func (r *record) writeTo(crd *definition) {
	text, _ := json.Marshal(r) // Strings and numbers always encode.
	metav1.SetMetaDataAnnotation(&crd.ObjectMeta, recordAnnotation, string(text))
	metav1.SetMetaDataLabel(&crd.ObjectMeta, sharedLabel, "true")
}

func (r *record) ownerNames() []string { return slices.Sorted(maps.Keys(r.Owners)) }

// uses reports whether any owner uses the API version.
func (r *record) uses(version string) bool {
	for _, versions := range r.Owners {
		if slices.Contains(versions, version) {
			return true
		}
	}
	return false
}
