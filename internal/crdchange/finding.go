package crdchange

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/api/equality"
)

const maxPathBytes = 200

var listIndex = regexp.MustCompile(`\[\d+\]`)

// effect is what would happen to a field, in words that follow its path.
type effect string

const (
	dropped  effect = "would be dropped"
	changed  effect = "would be read as another value"
	mistyped effect = "would have the wrong type"
)

// finding is one effect on one field, whose path is such as .spec.ports[0].name.
type finding struct {
	path   string
	effect effect
}

// differences returns what before has and after does not. What after adds is no difference.
func differences(before, after object) []finding {
	var found []finding
	var compare func(path string, was, is any)
	compare = func(path string, was, is any) {
		wasFields, wasObject := was.(object)
		isFields, isObject := is.(object)
		wasItems, wasList := was.([]any)
		isItems, isList := is.([]any)
		switch {
		case wasObject && isObject:
			for name, value := range wasFields {
				if kept, ok := isFields[name]; ok {
					compare(path+"."+name, value, kept)
				} else {
					found = append(found, finding{path + "." + name, dropped})
				}
			}
		case wasList && isList && len(wasItems) == len(isItems):
			for i := range wasItems {
				compare(path+"["+strconv.Itoa(i)+"]", wasItems[i], isItems[i])
			}
		case !equality.Semantic.DeepEqual(was, is):
			found = append(found, finding{path, changed})
		}
	}
	compare("", before, after)
	return found
}

// without removes the findings that are already true, or that lie inside a field already dropped.
func without(found, already []finding) []finding {
	known := map[finding]bool{}
	for _, f := range already {
		known[f] = true
	}
	return slices.DeleteFunc(found, func(f finding) bool {
		for path := f.path; path != ""; path = path[:strings.LastIndexAny(path, ".[")] {
			if known[finding{path, dropped}] {
				return true
			}
		}
		return known[f]
	})
}

// generalize returns each finding once and in order, with [*] for the places in lists.
func generalize(found []finding) []finding {
	distinct := map[finding]bool{}
	for _, f := range found {
		distinct[finding{listIndex.ReplaceAllString(f.path, "[*]"), f.effect}] = true
	}
	return slices.SortedFunc(maps.Keys(distinct), compareFindings)
}

func compareFindings(a, b finding) int {
	return cmp.Or(cmp.Compare(a.path, b.path), cmp.Compare(a.effect, b.effect))
}

// describe shortens and escapes the path, since the keys of a map are anyone's text.
func (f finding) describe(version string) string {
	path := f.path
	if len(path) > maxPathBytes {
		path = path[:maxPathBytes] + "..."
	}
	if quoted := strconv.Quote(path); quoted != `"`+path+`"` {
		path = quoted
	}
	return fmt.Sprintf("%s %s %s", version, path, f.effect)
}
