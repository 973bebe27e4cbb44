package merge

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"maps"
	"reflect"
	"strconv"

	corev1 "k8s.io/api/core/v1"

	"github.com/crdbus/crdbus/workers/hooks/internal/api"
)

// systemMetadata is what only the API server may set.
var systemMetadata = []string{
	"uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp",
	"deletionGracePeriodSeconds", "managedFields", "selfLink",
}

// Encode gives compact JSON with sorted keys and HTML escapes, the encoding of the last-applied
// annotation and of revision hashes. v must have been decoded from JSON.
func Encode(v any) []byte {
	encoded, err := json.Marshal(v)
	if err != nil {
		panic(err)
	}
	return encoded
}

// Intent is the part of an object that a hook can decide: all but status, system metadata and the
// last-applied annotation. The result and its metadata are the caller's to modify.
func Intent(object map[string]any) map[string]any {
	intent := withoutAnnotation(foldStringData(object), api.LastAppliedAnnotation)
	delete(intent, "status")
	for _, field := range systemMetadata {
		delete(child(intent, "metadata"), field)
	}
	return intent
}

// Object merges desired into live, and records desired in the last-applied annotation. With a nil
// live it gives the object to create. The result and its metadata are the caller's to modify.
func Object(live, desired map[string]any) map[string]any {
	merged := Maps(live, lastApplied(live), Intent(desired))
	statusSource := live
	if live == nil {
		statusSource = desired // a kind without the subresource takes its first status from the create
	}
	if status, ok := statusSource["status"]; ok {
		merged["status"] = status
	}
	return withRecord(merged, desired)
}

// Differences finds where merging desired into live would change it, and returns the live value
// at each such path. The values are either someone's edit or the server's form of what is desired.
func Differences(live, desired map[string]any) map[string]any {
	found := map[string]any{}
	if intent := Intent(desired); !contains(live, intent) {
		collect(found, "", live, Maps(live, nil, intent))
	}
	return found
}

// contains spares the merge in the usual case, where live has all of desired as it is.
func contains(live, desired any) bool {
	want, isMap := desired.(map[string]any)
	have, ok := live.(map[string]any)
	if !isMap || !ok {
		return reflect.DeepEqual(live, desired)
	}
	for key, value := range want {
		if !contains(have[key], value) {
			return false
		}
	}
	return true
}

func collect(found map[string]any, path string, live, merged any) {
	switch merged := merged.(type) {
	case map[string]any:
		if live, ok := live.(map[string]any); ok {
			for key, want := range merged {
				if have := live[key]; !reflect.DeepEqual(have, want) {
					collect(found, path+"/"+key, have, want)
				}
			}
			for key, have := range live {
				if _, kept := merged[key]; !kept {
					found[path+"/"+key] = have
				}
			}
			return
		}
	case []any:
		if live, ok := live.([]any); ok && len(live) == len(merged) {
			for i := range merged {
				collect(found, path+"/"+strconv.Itoa(i), live[i], merged[i])
			}
			return
		}
	}
	if !reflect.DeepEqual(live, merged) {
		found[path] = live
	}
}

func isSecret(object map[string]any) bool {
	return object["kind"] == "Secret" && object["apiVersion"] == "v1"
}

// redact keeps only the keys of a Secret's data, which is all that a later merge needs. kubectl's
// annotation goes too, because a hook that copies a Secret copies its data there a second time.
func redact(object map[string]any) map[string]any {
	if !isSecret(object) {
		return object
	}
	redacted := withoutAnnotation(foldStringData(object), corev1.LastAppliedConfigAnnotation)
	if data, ok := redacted["data"]; ok {
		keys := map[string]any{}
		values, _ := data.(map[string]any)
		for key := range values {
			keys[key] = ""
		}
		redacted["data"] = keys
	}
	delete(redacted, "stringData")
	return redacted
}

// foldStringData moves a Secret's stringData into its data, as the API server does.
func foldStringData(object map[string]any) map[string]any {
	if !isSecret(object) || child(object, "stringData") == nil {
		return object
	}
	data := map[string]any{}
	maps.Copy(data, child(object, "data"))
	for key, value := range child(object, "stringData") {
		text, ok := value.(string)
		if !ok && value != nil {
			return object // for the server to refuse
		}
		data[key] = base64.StdEncoding.EncodeToString([]byte(text))
	}
	folded := maps.Clone(object)
	folded["data"] = data
	delete(folded, "stringData")
	return folded
}

// sameBytes compares two base64 values, which may differ in their line breaks.
func sameBytes(a, b any) bool {
	textA, _ := a.(string)
	textB, _ := b.(string)
	bytesA, errA := base64.StdEncoding.DecodeString(textA)
	bytesB, errB := base64.StdEncoding.DecodeString(textB)
	return errA == nil && errB == nil && bytes.Equal(bytesA, bytesB)
}

func child(parent map[string]any, key string) map[string]any {
	found, _ := parent[key].(map[string]any)
	return found
}

// detach copies an object as deep as its metadata.
func detach(object map[string]any) (copied, metadata map[string]any) {
	copied, metadata = maps.Clone(object), map[string]any{}
	maps.Copy(metadata, child(object, "metadata"))
	copied["metadata"] = metadata
	return copied, metadata
}

func withAnnotation(object map[string]any, key, text string) map[string]any {
	copied, metadata := detach(object)
	annotations := map[string]any{}
	maps.Copy(annotations, child(metadata, "annotations"))
	annotations[key] = text
	metadata["annotations"] = annotations
	return copied
}

func withoutAnnotation(object map[string]any, key string) map[string]any {
	copied, metadata := detach(object)
	if _, has := child(metadata, "annotations")[key]; has {
		annotations := maps.Clone(child(metadata, "annotations"))
		delete(annotations, key)
		metadata["annotations"] = annotations
		if len(annotations) == 0 {
			delete(metadata, "annotations")
		}
	}
	return copied
}
