package document

import (
	"bytes"
	"encoding/json"
	"maps"
	"testing"

	"pgregory.net/rapid"
)

func TestTheMetadataIsFoundInAnyLayout(t *testing.T) {
	names := rapid.SampledFrom([]string{"apiVersion", "data", "labels", "metadata", "name", "spec", `","metadata":{"`, "}"})
	var object func(depth int) *rapid.Generator[map[string]any]
	object = func(depth int) *rapid.Generator[map[string]any] {
		values := []*rapid.Generator[any]{names.AsAny(), rapid.SampledFrom([]any{nil, true, 7, "", []any{}, []any{1, "}"}})}
		if depth > 0 {
			values = append(values, object(depth-1).AsAny())
		}
		return rapid.MapOfN(names, rapid.OneOf(values...), 0, 4)
	}
	rapid.Check(t, func(t *rapid.T) {
		content := object(2).Draw(t, "object")
		delete(content, "metadata")
		if rapid.IntRange(0, 9).Draw(t, "has metadata") > 0 {
			content["metadata"] = object(1).Draw(t, "metadata")
		}
		text, err := json.Marshal(content)
		if err != nil {
			t.Fatal(err)
		}
		// A space may stand at either end, and around any token.
		var spaced bytes.Buffer
		if err := json.Indent(&spaced, text, " ", " "); err != nil {
			t.Fatal(err)
		}
		for _, layout := range []string{string(text), " " + string(text) + "\n", spaced.String()} {
			var decoded struct{ Metadata map[string]json.RawMessage }
			if err := json.Unmarshal([]byte(layout), &decoded); err != nil {
				t.Fatal(err)
			}
			found := map[string]string{}
			for name, value := range Document(layout).metadata {
				found[name] = value.Raw
			}
			if !maps.EqualFunc(found, decoded.Metadata, func(a string, b json.RawMessage) bool { return a == string(b) }) {
				t.Fatalf("found %q in %s", found, layout)
			}
		}
	})
}
