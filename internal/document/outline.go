package document

import (
	"strings"

	"github.com/tidwall/gjson"
)

// outlineMetadata is what routing reads of an object's metadata. The resourceVersion and the
// generation are left out, so that most changes leave an object's outline as it was.
var outlineMetadata = []string{"name", "namespace", "uid", "labels", "ownerReferences", "finalizers", "deletionTimestamp"}

// Outliner cuts an object down to its outline: a document that is routed as the object is.
type Outliner struct {
	paths []string
	kept  members
}

// members names the members to keep of a JSON object. One that maps to nil is kept whole.
type members map[string]members

// NewOutliner makes an Outliner that also keeps the values at some dotted paths.
func NewOutliner(paths []string) *Outliner {
	o := &Outliner{paths: paths, kept: members{}}
	for _, name := range outlineMetadata {
		o.kept.add([]string{"metadata", name})
	}
	for _, path := range paths {
		o.kept.add(steps(path))
	}
	return o
}

// Paths gives what NewOutliner was given.
func (o *Outliner) Paths() []string { return o.paths }

// Outline shares no memory with d.
func (o *Outliner) Outline(d Document) Document {
	var outline strings.Builder
	outline.Grow(256)
	o.kept.write(&outline, gjson.Parse(string(d)))
	return Document(outline.String())
}

func (m members) add(path []string) {
	if len(path) == 0 {
		return
	}
	inner, known := m[path[0]]
	switch {
	case len(path) == 1:
		m[path[0]] = nil
	case !known:
		m[path[0]] = members{}
		m[path[0]].add(path[1:])
	case inner != nil:
		inner.add(path[1:])
	}
}

func (m members) write(to *strings.Builder, value gjson.Result) {
	if m == nil || !value.IsObject() {
		to.WriteString(value.Raw)
		return
	}
	to.WriteByte('{')
	written := 0
	value.ForEach(func(name, member gjson.Result) bool {
		if inner, kept := m[name.Str]; kept {
			if written > 0 {
				to.WriteByte(',')
			}
			to.WriteString(name.Raw)
			to.WriteByte(':')
			inner.write(to, member)
			written++
		}
		return written < len(m)
	})
	to.WriteByte('}')
}
