package objects

import (
	"bytes"
	"strings"
	"unicode/utf8"

	"github.com/goccy/go-json/v2"
)

// decodeStringMap decodes labels, annotations and their like, which are most of an object's allocations. The
// usual map is made at its full size, and all its strings share one copy of data, which is valid JSON.
func decodeStringMap(data []byte, target *map[string]string) error {
	if *target == nil && bytes.IndexByte(data, '\\') < 0 && utf8.Valid(data) {
		if members, ok := splitMembers(string(data)); ok {
			*target = members
			return nil
		}
	}
	return json.Unmarshal(data, target, kubernetesRules)
}

// splitMembers takes valid JSON with no escapes, in which every quotation mark therefore starts or ends
// a string. It gives up unless that is an object of strings, with no space between them.
func splitMembers(text string) (_ map[string]string, ok bool) {
	rest, more := strings.CutPrefix(text, `{"`)
	if !more {
		return nil, false
	}
	members := make(map[string]string, strings.Count(text, `"`)/4)
	for more {
		var name string
		name, rest, _ = strings.Cut(rest, `"`)
		if rest, ok = strings.CutPrefix(rest, `:"`); !ok {
			return nil, false
		}
		members[name], rest, _ = strings.Cut(rest, `"`)
		rest, more = strings.CutPrefix(rest, `,"`)
	}
	return members, rest == "}"
}
