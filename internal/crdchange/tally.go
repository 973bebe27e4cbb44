package crdchange

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

const (
	// maxFindingsKept bounds memory where every object has keys of its own.
	maxFindingsKept = 1000
	maxNamesShown   = 3
)

// tally counts the objects that each finding is true of.
type tally map[finding]*affected

type affected struct {
	// version is the first whose schema gave the finding.
	version string
	// names are the first few objects, and last is the one counted last.
	names []string
	last  string
	count int
}

// add takes all that one object has to add before it takes the next object.
func (t tally) add(name, version string, found []finding) {
	for _, f := range generalize(found) {
		if t[f] == nil && len(t) < maxFindingsKept {
			t[f] = &affected{version: version}
		}
		if a := t[f]; a != nil && a.last != name {
			a.last = name
			a.count++
			if len(a.names) < maxNamesShown {
				a.names = append(a.names, name)
			}
		}
	}
}

// merge takes in a tally of the same objects, read in another version.
func (t tally) merge(other tally) {
	for f, a := range other {
		if t[f] == nil || t[f].count < a.count {
			t[f] = a
		}
	}
}

func (t tally) describe() []string {
	var texts []string
	for _, f := range slices.SortedFunc(maps.Keys(t), compareFindings) {
		texts = append(texts, f.describe(t[f].version)+" in "+someNames(t[f].names, t[f].count))
	}
	return texts
}

// someNames lists the first few of count names.
func someNames(names []string, count int) string {
	text := strings.Join(names[:min(len(names), maxNamesShown)], ", ")
	if count > maxNamesShown {
		text += fmt.Sprintf(" and %d more", count-maxNamesShown)
	}
	return text
}
