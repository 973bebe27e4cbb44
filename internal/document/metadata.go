package document

import (
	"strings"

	"github.com/tidwall/gjson"
)

// metadata yields the members of the object's metadata in one pass, and reads nothing that follows them.
// With managedFields the metadata is half of a typical object, and a path would have gjson read it twice.
func (d Document) metadata(yield func(name string, value gjson.Result) bool) {
	text := d.fromMetadata()
	gjson.Parse(text).ForEach(func(name, value gjson.Result) bool {
		// ForEach would go on past the closing brace.
		return yield(name.Str, value) && !strings.HasPrefix(following(text, value), "}")
	})
}

// fromMetadata gives a text that starts with the metadata, or "" if there is none. If the object is laid
// out as the API server's encoder does it, the metadata's end is not looked for.
func (d Document) fromMetadata() (text string) {
	gjson.Parse(string(d)).ForEach(func(name, value gjson.Result) bool {
		if name.Str == "metadata" {
			text = value.Raw
		} else if next, ok := strings.CutPrefix(following(string(d), value), `,"metadata":`); ok && strings.HasPrefix(next, `{"`) {
			text = next
		}
		return text == ""
	})
	return text
}

// following gives the rest of text from the first token after a value in it.
func following(text string, value gjson.Result) string {
	return strings.TrimLeft(text[min(value.Index+len(value.Raw), len(text)):], " \t\r\n")
}

func (d Document) metadataMember(wanted string) gjson.Result {
	for name, value := range d.metadata {
		if name == wanted {
			return value
		}
	}
	return gjson.Result{}
}
