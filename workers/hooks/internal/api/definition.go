package api

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// OptionalKindsAnnotation on a controller lists the child and related kinds that it can do without,
// as plural.group=Kind. The Kind must be given because a missing definition cannot tell it.
const OptionalKindsAnnotation = "crdbus.dev/optional-kinds"

// The kinds of controller.
const (
	Composite = "CompositeController"
	Decorator = "DecoratorController"
)

// ID names a controller object.
type ID struct {
	Kind string `json:"kind"`
	Name string `json:"name"`
}

func (id ID) String() string { return id.Kind + "/" + id.Name }

// Finalizer is what the controller puts on its parents if it has a finalize hook.
func (id ID) Finalizer() string {
	return "metacontroller.io/" + strings.ToLower(id.Kind) + "-" + id.Name
}

// ResourceOf names one of this API's three kinds by its plural.
func ResourceOf(kind string) Resource {
	return Resource{APIVersion: GroupVersion.String(), Resource: strings.ToLower(kind) + "s"}
}

// Definition is a controller of either kind, in the terms that they share.
type Definition struct {
	ID
	Spec
	Object   *unstructured.Unstructured
	Parents  []ParentRule // one for each group and resource
	Children []ChildRule
	Optional map[string]string // plural.group to Kind
	// Revision changes when the controller must be restarted.
	Revision string
}

// Parse reads a controller object. With an error it still gives the ID, the Object and at least one
// parent, so that the fault can be reported under the controller's usual names.
func Parse(object *unstructured.Unstructured) (*Definition, error) {
	d := &Definition{ID: ID{object.GetKind(), object.GetName()}, Object: object, Optional: map[string]string{}}
	if err := d.read(); err != nil {
		d.Parents = d.legibleParents()
		return d, err
	}
	return d, nil
}

func (d *Definition) read() error {
	spec, err := json.Marshal(d.Object.Object["spec"])
	if err == nil {
		err = json.Unmarshal(spec, &d.Spec)
	}
	if err != nil {
		return fmt.Errorf("spec: %w", err)
	}
	optional := d.Object.GetAnnotations()[OptionalKindsAnnotation]
	for entry := range strings.FieldsFuncSeq(optional, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		resource, kind, _ := strings.Cut(entry, "=")
		if resource == "" || kind == "" {
			return fmt.Errorf("annotation %s: %q is not plural.group=Kind", OptionalKindsAnnotation, entry)
		}
		d.Optional[resource] = kind
	}
	d.Revision = fmt.Sprintf("%.8x", sha256.Sum256(fmt.Append(spec, d.Object.GetUID(), optional)))

	d.Parents, d.Children = []ParentRule{d.ParentResource}, d.ChildResources
	if d.Kind == Decorator {
		d.Parents, d.Children = lastOfEachKind(d.Resources), d.Attachments
		for i, rule := range d.Children {
			d.Children[i].UpdateStrategy.Method = Method(strings.TrimPrefix(string(rule.UpdateStrategy.Method), "Rolling"))
		}
	}
	return d.validate()
}

func lastOfEachKind(rules []ParentRule) (kept []ParentRule) {
	for _, rule := range rules {
		kept = append(slices.DeleteFunc(kept, func(earlier ParentRule) bool { return earlier.String() == rule.String() }), rule)
	}
	return kept
}

// legibleParents finds the parent kinds of an invalid controller. If it names none, the controller's
// own kind stands in.
func (d *Definition) legibleParents() []ParentRule {
	spec, _ := d.Object.Object["spec"].(map[string]any)
	entries, _ := spec["resources"].([]any)
	var rules []ParentRule
	for _, entry := range slices.Concat(entries, []any{spec["parentResource"]}) {
		fields, _ := entry.(map[string]any)
		apiVersion, _ := fields["apiVersion"].(string)
		plural, _ := fields["resource"].(string)
		if resource := (Resource{apiVersion, plural}); resource.namesAKind() {
			rules = append(rules, ParentRule{Resource: resource})
		}
	}
	if len(rules) == 0 {
		return []ParentRule{{Resource: ResourceOf(d.Kind)}}
	}
	return lastOfEachKind(rules)
}

func (r Resource) namesAKind() bool {
	parsed, err := schema.ParseGroupVersion(r.APIVersion)
	return err == nil && parsed.Version != "" && r.Resource != ""
}

func (d *Definition) validate() error {
	if d.Hooks == nil {
		return errors.New("spec.hooks is missing")
	}
	if len(d.Parents) == 0 {
		return errors.New("spec.resources is empty")
	}
	for _, rule := range d.Children {
		if method := rule.UpdateStrategy.Method; method != "" && method != OnDelete && !method.Updates() && !method.Recreates() {
			return fmt.Errorf("%s: %q is not an update method", rule, method)
		}
	}
	for _, resource := range d.Kinds() {
		if !resource.namesAKind() {
			return fmt.Errorf("apiVersion %q and resource %q do not name a kind", resource.APIVersion, resource.Resource)
		}
	}
	return nil
}

// Rolls reports whether the controller keeps ControllerRevisions.
func (d *Definition) Rolls() bool {
	return slices.ContainsFunc(d.Children, func(rule ChildRule) bool { return rule.UpdateStrategy.Method.Rolls() })
}

// Kinds lists the kinds that the controller declares or implies.
func (d *Definition) Kinds() []Resource {
	var kinds []Resource
	for _, rule := range d.Parents {
		kinds = append(kinds, rule.Resource)
	}
	for _, rule := range d.Children {
		kinds = append(kinds, rule.Resource)
	}
	if d.Rolls() {
		kinds = append(kinds, RevisionResource)
	}
	return kinds
}

// RevisionResource names ControllerRevision.
var RevisionResource = ResourceOf("ControllerRevision")
