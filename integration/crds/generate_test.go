package crds_test

import (
	"encoding/json"
	"maps"
	"math/rand/v2"
	"slices"
)

// fieldNames is short, so that a new property often takes the name of an unknown field.
var fieldNames = []string{"a", "b", "c"}

// node is a schema that encodes as OpenAPI.
type node struct {
	Type        string           `json:"type,omitempty"`
	Properties  map[string]*node `json:"properties,omitempty"`
	Items       *node            `json:"items,omitempty"`
	Values      *node            `json:"-"`
	AnyValues   bool             `json:"-"`
	Nullable    bool             `json:"nullable,omitempty"`
	IntOrString bool             `json:"x-kubernetes-int-or-string,omitempty"`
	Preserves   bool             `json:"x-kubernetes-preserve-unknown-fields,omitempty"`
	Embedded    bool             `json:"x-kubernetes-embedded-resource,omitempty"`
	Default     string           `json:"default,omitempty"`
	MaxLength   int              `json:"maxLength,omitempty"`
	Minimum     int              `json:"minimum,omitempty"`
}

func (n *node) MarshalJSON() ([]byte, error) {
	type plain node
	encoded := struct {
		plain
		AdditionalProperties any `json:"additionalProperties,omitempty"`
	}{plain: plain(*n)}
	if n.Values != nil {
		encoded.AdditionalProperties = n.Values
	} else if n.AnyValues {
		encoded.AdditionalProperties = true
	}
	// The API server wants an embedded resource to have fields of one sort or the other.
	encoded.Preserves = n.Preserves || (n.Embedded && len(n.Properties) == 0)
	return json.Marshal(encoded)
}

func (n *node) String() string {
	text, _ := json.Marshal(n) // A node always encodes.
	return string(text)
}

// all returns n and every schema inside it, in an order that depends on nothing but n.
func (n *node) all() []*node {
	if n == nil {
		return nil
	}
	nodes := slices.Concat([]*node{n}, n.Items.all(), n.Values.all())
	for _, name := range slices.Sorted(maps.Keys(n.Properties)) {
		nodes = append(nodes, n.Properties[name].all()...)
	}
	return nodes
}

// generator makes up schemas, values that fit them, and changes to them.
type generator struct{ *rand.Rand }

func (g generator) oneIn(n int) bool { return g.IntN(n) == 0 }

func pick[T any](g generator, choices ...T) T { return choices[g.IntN(len(choices))] }

func (g generator) schema(depth int) *node {
	n := pick(g, &node{Type: "string"}, &node{Type: "string", Default: "d"}, &node{Type: "integer"}, &node{Type: "number"},
		&node{Type: "boolean"}, &node{IntOrString: true}, &node{Preserves: true}, &node{Type: "object", AnyValues: true})
	if depth > 0 {
		switch g.IntN(6) {
		case 0, 1:
			n = g.object(depth)
		case 2:
			n = &node{Type: "array", Items: g.schema(depth - 1), Preserves: g.oneIn(6)}
		case 3:
			n = &node{Type: "object", Values: g.schema(depth - 1)}
		}
	}
	n.Nullable = g.oneIn(3)
	return n
}

func (g generator) object(depth int) *node {
	n := &node{Type: "object", Properties: map[string]*node{}, Preserves: g.oneIn(3), Embedded: g.oneIn(6)}
	for _, name := range fieldNames {
		if !g.oneIn(4) {
			n.Properties[name] = g.schema(depth - 1)
		}
	}
	return n
}

// change edits one schema inside root, or one of root's settings.
func (g generator) change(root *node) {
	n, name := pick(g, root.all()...), pick(g, fieldNames...)
	switch choice := g.IntN(6); {
	case choice == 0 && n != root:
		*n = *g.schema(1)
	case choice == 1:
		n.Nullable = !n.Nullable
	case n.Properties != nil && choice == 2:
		n.Preserves = !n.Preserves
	case n.Properties != nil && choice == 3:
		n.Embedded = !n.Embedded
	case n.Properties != nil && choice == 4:
		delete(n.Properties, name)
	case n.Properties != nil:
		n.Properties[name] = g.schema(1)
	case n.Type == "object":
		*n = *g.object(1)
	case n.Type == "array":
		n.Preserves = !n.Preserves
	case n.Type == "string":
		n.MaxLength, n.Default = g.IntN(2), pick(g, "", "e")
	default:
		*n = pick(g, node{Type: "integer", Minimum: 5}, node{Type: "number"}, node{IntOrString: true}, node{Preserves: true})
	}
}

func (g generator) value(n *node) any {
	switch {
	case n.Nullable && g.oneIn(3):
		return nil
	case n.IntOrString:
		return pick[any](g, secret, int64(2))
	case n.Type == "object":
		return g.fields(n)
	case n.Type == "array":
		return []any{g.value(n.Items), g.value(n.Items)}[:g.IntN(3)]
	case n.Type == "number":
		return pick[any](g, 1.5, int64(2))
	case n.Type == "":
		return g.anyValue()
	}
	return map[string]any{"string": secret, "integer": int64(2), "boolean": true}[n.Type]
}

// fields gives any object unknown fields too, and leaves it to the API server to keep or prune them.
func (g generator) fields(n *node) map[string]any {
	fields := map[string]any{}
	for _, name := range fieldNames {
		switch property := n.Properties[name]; {
		case g.oneIn(4):
		case property != nil:
			fields[name] = g.value(property)
		case n.Values != nil:
			fields[name] = g.value(n.Values)
		default:
			fields[name] = g.anyValue()
		}
	}
	if n.Embedded || (n.Preserves && g.oneIn(2)) {
		fields["apiVersion"], fields["kind"], fields["metadata"] = "v1", "Part", map[string]any{"name": "part", "note": secret}
	}
	return fields
}

func (g generator) anyValue() any {
	return pick[any](g, secret, int64(2), 1.5, true, map[string]any{pick(g, fieldNames...): secret}, []any{secret}, []any{map[string]any{"a": int64(2)}})
}
