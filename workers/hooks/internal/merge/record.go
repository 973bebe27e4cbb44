package merge

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"slices"

	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	kjson "sigs.k8s.io/json"

	"github.com/crdbus/crdbus/workers/hooks/internal/api"
)

// longestOutline bounds what a damaged summary can unpack to. No stored object is this large.
const longestOutline = 16 << 20

// summary takes the place of a record that is too large for an annotation. It keeps the two things
// that a later merge needs. It is a JSON object, because Metacontroller fails on anything else.
type summary struct {
	// Digest tells whether the desire has changed.
	Digest string `json:"crdbus.dev/sha256"`
	// Outline is gzipped JSON with the desire's keys, and tells which of them are no longer wanted.
	Outline []byte `json:"crdbus.dev/outline"`
}

// withRecord records desired on object: in full if the API server would accept that, and otherwise
// as a summary.
func withRecord(object, desired map[string]any) map[string]any {
	recorded := withAnnotation(object, api.LastAppliedAnnotation, record(desired))
	size := 0
	for key, value := range child(child(recorded, "metadata"), "annotations") {
		text, _ := value.(string)
		size += len(key) + len(text)
	}
	if size <= apivalidation.TotalAnnotationSizeLimitB {
		return recorded
	}
	var packed bytes.Buffer
	packer := gzip.NewWriter(&packed)
	_, _ = packer.Write(Encode(outline(Intent(desired)))) // a Buffer never fails
	_ = packer.Close()
	return withAnnotation(object, api.LastAppliedAnnotation, string(Encode(summary{digestOf(desired), packed.Bytes()})))
}

func record(desired map[string]any) string {
	return string(Encode(redact(withoutAnnotation(desired, api.LastAppliedAnnotation))))
}

func recordOn(live map[string]any) string {
	text, _ := child(child(live, "metadata"), "annotations")[api.LastAppliedAnnotation].(string)
	return text
}

// digestOf leaves out a Secret's values, since a weak one could be found from its digest.
func digestOf(desired map[string]any) string {
	return fmt.Sprintf("%x", sha256.Sum256(Encode(redact(Intent(desired)))))
}

// outline drops every value but those that identify the elements of a list.
func outline(value any) any {
	switch value := value.(type) {
	case map[string]any:
		keys := make(map[string]any, len(value))
		for key, field := range value {
			keys[key] = outline(field)
		}
		return keys
	case []any:
		elements := make([]any, len(value))
		for i, element := range value {
			elements[i] = outline(element)
			fields, _ := element.(map[string]any)
			for key, field := range fields {
				if key == "protocol" || slices.Contains(listKeys, key) {
					elements[i].(map[string]any)[key] = field
				}
			}
		}
		return elements
	}
	return nil
}

func summaryOn(live map[string]any) (found summary, ok bool) {
	text := []byte(recordOn(live))
	// Looking for the key first spares an ordinary record a second decoding.
	return found, bytes.Contains(text, []byte(`"crdbus.dev/outline"`)) && json.Unmarshal(text, &found) == nil && found.Digest != ""
}

// unpack returns nil if the outline is damaged.
func (s summary) unpack() []byte {
	unpacker, err := gzip.NewReader(bytes.NewReader(s.Outline))
	if err != nil {
		return nil
	}
	text, err := io.ReadAll(io.LimitReader(unpacker, longestOutline))
	if err != nil {
		return nil
	}
	return text
}

// lastApplied is the Intent recorded on live, or its outline. It is nil if there is no readable record.
func lastApplied(live map[string]any) map[string]any {
	text := []byte(recordOn(live))
	if found, ok := summaryOn(live); ok {
		text = found.unpack()
	}
	var last map[string]any
	if err := kjson.UnmarshalCaseSensitivePreserveInts(text, &last); err != nil || last == nil {
		return nil
	}
	return Intent(last)
}

// Recorded reports whether live's last-applied annotation says the same as desired, however it is
// encoded. A Secret's values are not recorded, so they are compared with the live ones.
func Recorded(live, desired map[string]any) bool {
	if isSecret(desired) {
		for key, want := range child(foldStringData(desired), "data") {
			if !sameBytes(want, child(live, "data")[key]) {
				return false
			}
		}
	}
	if recordOn(live) == record(desired) {
		return true
	}
	if found, ok := summaryOn(live); ok {
		return found.Digest == digestOf(desired)
	}
	return bytes.Equal(Encode(redact(lastApplied(live))), Encode(redact(Intent(desired))))
}
