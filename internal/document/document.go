// Package document reads parts of a Kubernetes object's JSON without decoding it.
//
// The watcher and the workers select objects through it, so they cannot disagree on a match. A
// field selector means here what it means to the API server.
package document

import (
	"hash/crc64"
	"regexp"
	"strings"

	"github.com/tidwall/gjson"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Document is an object's JSON, as the API server sent it. What its methods return shares its memory.
type Document string

// Summary describes the object, with the values at paths and without labels.
func (d Document) Summary(paths ...string) protocol.Object {
	var object protocol.Object
	for name, value := range d.metadata {
		switch name {
		case "name":
			object.Name = value.Str
		case "namespace":
			object.Namespace = value.Str
		case "uid":
			object.UID = types.UID(value.Str)
		case "resourceVersion":
			object.ResourceVersion = value.Str
		case "generation":
			object.Generation = value.Int()
		case "deletionTimestamp":
			object.Deleting = value.Str != ""
		case "finalizers":
			for _, finalizer := range value.Array() {
				object.Finalizers = append(object.Finalizers, finalizer.Str)
			}
		case "ownerReferences":
			object.Owner = controllingOwner(value)
		}
	}
	if len(paths) > 0 {
		object.Fields = make(map[string]string, len(paths))
		for _, path := range paths {
			object.Fields[path] = d.Field(path)
		}
	}
	return object
}

func controllingOwner(references gjson.Result) protocol.Owner {
	for _, reference := range references.Array() {
		if reference.Get("controller").Bool() {
			owner := protocol.Owner{Kind: reference.Get("kind").Str, Name: reference.Get("name").Str, UID: types.UID(reference.Get("uid").Str)}
			if group, _, grouped := strings.Cut(reference.Get("apiVersion").Str, "/"); grouped {
				owner.Group = group
			}
			return owner
		}
	}
	return protocol.Owner{}
}

var checksumTable = crc64.MakeTable(crc64.ECMA)

// Checksum tells one text from another, and is the same in every process.
func (d Document) Checksum() uint64 { return crc64.Checksum([]byte(d), checksumTable) }

// Labels returns the object's labels.
func (d Document) Labels() labels.Set {
	var set labels.Set
	d.metadataMember("labels").ForEach(func(name, value gjson.Result) bool {
		if set == nil {
			set = labels.Set{}
		}
		set[name.Str] = value.Str
		return true
	})
	return set
}

// SameAnnotations reports whether two versions of an object have the same text for their annotations.
func (d Document) SameAnnotations(other Document) bool {
	return d.metadataMember("annotations").Raw == other.metadataMember("annotations").Raw
}

// Dots separate the steps of a path. A backslash before a dot makes the dot part of a step.
var pathStep = regexp.MustCompile(`(?:\\\.|[^.])+`)

// Field returns the scalar at a dotted path as text, or "" if there is none.
func (d Document) Field(path string) string { return d.scalar(gjsonPath(path)) }

// steps splits a dotted path into the names of members.
func steps(path string) []string {
	names := pathStep.FindAllString(path, -1)
	for i, name := range names {
		names[i] = strings.ReplaceAll(name, `\.`, ".")
	}
	return names
}

// gjsonPath escapes the characters in a dotted path that gjson would read as wildcards or queries.
func gjsonPath(path string) string {
	names := steps(path)
	for i, name := range names {
		names[i] = gjson.Escape(name)
	}
	return strings.Join(names, ".")
}

func (d Document) scalar(gjsonPath string) string {
	value := gjson.Get(string(d), gjsonPath)
	if value.Type == gjson.JSON {
		return ""
	}
	return value.String()
}
