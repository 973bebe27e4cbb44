package crdowners_test

import (
	"crypto/rand"
	"fmt"
	"strings"
	"testing"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/validation"

	"github.com/crdbus/crdbus/internal/crdowners"
)

// withFields returns a CRD whose field names do not compress.
func withFields(count int) *apiextensionsv1.CustomResourceDefinition {
	schema := &apiextensionsv1.JSONSchemaProps{Type: "object", Properties: map[string]apiextensionsv1.JSONSchemaProps{}}
	for range count {
		schema.Properties[rand.Text()] = apiextensionsv1.JSONSchemaProps{Type: "string"}
	}
	crd := &apiextensionsv1.CustomResourceDefinition{}
	crd.Spec.Versions = []apiextensionsv1.CustomResourceDefinitionVersion{{Name: "v1", Schema: &apiextensionsv1.CustomResourceValidation{OpenAPIV3Schema: schema}}}
	return crd
}

func TestAnOutlineThatDoesNotFitStandsForTheInstalledCopy(t *testing.T) {
	installed, written := withFields(3), crdowners.New("")
	for owner, fields := range map[string]int{"small": 2, "huge": 20_000} {
		written.Owners[owner] = []string{"v1"}
		written.SetCopy(owner, withFields(fields))
	}
	written.Write(installed)
	read, err := crdowners.Read(installed)
	if err == nil {
		err = validation.ValidateAnnotationsSize(installed.Annotations)
	}
	if err != nil {
		t.Fatal(err)
	}
	for owner, want := range map[string]int{"small": 2, "huge": 3} {
		versions, err := read.Copy(owner, installed)
		if err != nil {
			t.Fatal(err)
		}
		if got := len(versions[0].Schema.OpenAPIV3Schema.Properties); got != want {
			t.Errorf("%s has %d fields, want %d", owner, got, want)
		}
	}
}

func TestADamagedRecordIsAnError(t *testing.T) {
	for text, want := range map[string]string{
		`{"format":`:   "is damaged",
		`{"format":2}`: "has format 2",
		`{"format":1,"owners":{"a":["v1"]},"outlines":{"a":"AAAA"}}`: "damaged outline for a",
	} {
		crd := withFields(1)
		crd.Annotations = map[string]string{crdowners.Annotation: text}
		record, err := crdowners.Read(crd)
		if err == nil {
			_, err = record.Copy("a", crd)
		}
		if !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s gave %v, want %q", text, err, want)
		}
	}
}
