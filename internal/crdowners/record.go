// Package crdowners keeps the record of who shares a CustomResourceDefinition, and of what each
// owner's copy of it declares.
//
// The record lives on the CRD itself, so one compare-and-swap changes the definition and its owners.
// Where it does not say what an owner's copy declares, that copy is taken to be the installed one.
package crdowners

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	// Annotation holds the record.
	Annotation = "crdbus.dev/owners"
	// Label marks the CRDs that have a record, so that a list can skip the others' large schemas.
	Label = "crdbus.dev/shared"

	format = 1
	// maxRecordBytes is half of what the API server allows for all of an object's annotations.
	maxRecordBytes = 128 << 10
)

type definition = apiextensionsv1.CustomResourceDefinition

// Record says who owns a CRD.
type Record struct {
	Format int `json:"format"`
	// Release is that of the installed definition, if its installer gave one.
	Release string `json:"release,omitempty"`
	// Owners maps each owner to the API versions that its copy of the CRD serves.
	Owners map[string][]string `json:"owners"`
	// Outlines holds the compressed outline of each owner's copy that is not the installed one.
	Outlines map[string][]byte `json:"outlines,omitempty"`
}

// New returns a record with no owners.
func New(release string) *Record {
	return &Record{Format: format, Release: release, Owners: map[string][]string{}, Outlines: map[string][]byte{}}
}

// Read returns nil for a CRD that has no record.
func Read(crd *definition) (*Record, error) {
	text, found := crd.Annotations[Annotation]
	if !found {
		return nil, nil
	}
	var stored Record
	if err := json.Unmarshal([]byte(text), &stored); err != nil {
		return nil, fmt.Errorf("annotation %s is damaged: %w", Annotation, err)
	}
	if stored.Format != format {
		return nil, fmt.Errorf("annotation %s has format %d, and this release of crdbus reads only %d", Annotation, stored.Format, format)
	}
	r := New(stored.Release)
	maps.Copy(r.Owners, stored.Owners)
	maps.Copy(r.Outlines, stored.Outlines)
	return r, nil
}

// Write puts the record on crd. It leaves out the largest outlines if there is no room for all.
func (r *Record) Write(crd *definition) {
	text, _ := json.Marshal(r) // Strings, numbers and bytes always encode.
	for len(text) > maxRecordBytes && len(r.Outlines) > 0 {
		delete(r.Outlines, slices.MaxFunc(slices.Sorted(maps.Keys(r.Outlines)), func(a, b string) int {
			return cmp.Compare(len(r.Outlines[a]), len(r.Outlines[b]))
		}))
		text, _ = json.Marshal(r)
	}
	metav1.SetMetaDataAnnotation(&crd.ObjectMeta, Annotation, string(text))
	metav1.SetMetaDataLabel(&crd.ObjectMeta, Label, "true")
}

// Names returns the owners in order.
func (r *Record) Names() []string { return slices.Sorted(maps.Keys(r.Owners)) }

// Others returns all the owners but one, in order.
func (r *Record) Others(owner string) []string {
	return slices.DeleteFunc(r.Names(), func(name string) bool { return name == owner })
}

// Remove takes an owner out of the record.
func (r *Record) Remove(owner string) {
	delete(r.Owners, owner)
	delete(r.Outlines, owner)
}

// Uses reports whether any owner uses the API version.
func (r *Record) Uses(version string) bool {
	for _, versions := range r.Owners {
		if slices.Contains(versions, version) {
			return true
		}
	}
	return false
}
