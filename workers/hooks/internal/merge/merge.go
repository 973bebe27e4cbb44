// Package merge is the three-way merge behind the dynamic-apply strategy. It needs no schema.
//
// A merge sets what is desired, removes what was desired last time and no longer is, and keeps
// what others have added. The desired elements of a list end up in the desired order. Merging the
// same desire into the result changes nothing. No function here modifies its arguments, but results
// share memory with them.
package merge

import (
	"fmt"
	"maps"
	"slices"
)

// listKeys are the fields that may identify the elements of a list, in order of priority.
var listKeys = []string{"containerPort", "port", "mountPath", "name", "uid", "ip", "path"}

// Maps merges desired into live. last is what was desired the time before, or nil.
func Maps(live, last, desired map[string]any) map[string]any {
	merged := make(map[string]any, len(live))
	maps.Copy(merged, live)
	for key := range last {
		delete(merged, key)
	}
	for key, want := range desired {
		merged[key] = value(live[key], last[key], want)
	}
	return merged
}

func value(live, last, desired any) any {
	switch live := live.(type) {
	case map[string]any:
		if want, ok := desired.(map[string]any); ok || desired == nil {
			before, _ := last.(map[string]any)
			return Maps(live, before, want)
		}
	case []any:
		if want, ok := desired.([]any); ok || desired == nil {
			before, _ := last.([]any)
			if key, ok := sharedKey(live, before, want); ok {
				return associativeLists(key, live, before, want)
			}
		}
	}
	return desired
}

// sharedKey finds the first of listKeys that every element of the lists has.
func sharedKey(lists ...[]any) (string, bool) {
	elements := slices.Concat(lists...)
	for _, key := range listKeys {
		lacking := slices.ContainsFunc(elements, func(element any) bool {
			fields, _ := element.(map[string]any)
			_, has := fields[key]
			return !has
		})
		if !lacking {
			return key, len(elements) > 0
		}
	}
	return "", false
}

// identity tells the elements of a list apart. The key alone is not always enough: a port may be
// listed for TCP and for UDP, and an Ingress path once for each path type.
type identity struct {
	key, protocol string
	occurrence    int
}

// keyedList is a list with an identity for each element.
type keyedList struct {
	order    []identity
	elements map[identity]map[string]any
	repeats  bool
}

func index(list []any, key string, byProtocol bool) keyedList {
	keyed := keyedList{elements: make(map[identity]map[string]any, len(list))}
	seen := make(map[identity]int, len(list))
	for _, element := range list {
		fields := element.(map[string]any)
		first := identity{key: fmt.Sprint(fields[key])}
		if protocol, _ := fields["protocol"].(string); byProtocol && protocol != "TCP" { // TCP is the default
			first.protocol = protocol
		}
		id := first
		id.occurrence = seen[first]
		seen[first]++
		keyed.repeats = keyed.repeats || id.occurrence > 0
		keyed.order = append(keyed.order, id)
		keyed.elements[id] = fields
	}
	return keyed
}

func associativeLists(key string, liveList, lastList, desiredList []any) []any {
	live, last, desired := index(liveList, key, false), index(lastList, key, false), index(desiredList, key, false)
	// Without repeats the protocol is an ordinary field, so that changing it edits the element.
	if live.repeats || last.repeats || desired.repeats {
		live, last, desired = index(liveList, key, true), index(lastList, key, true), index(desiredList, key, true)
	}
	// An element that someone else added stays behind the desired one that it followed, or at the front.
	merged := make([]any, 0, len(liveList))
	followers := map[identity][]any{}
	var leader *identity
	for _, id := range live.order {
		switch {
		case desired.elements[id] != nil:
			leader = &id
		case last.elements[id] != nil:
		case leader == nil:
			merged = append(merged, live.elements[id])
		default:
			followers[*leader] = append(followers[*leader], live.elements[id])
		}
	}
	for _, id := range desired.order {
		merged = append(merged, Maps(live.elements[id], last.elements[id], desired.elements[id]))
		merged = append(merged, followers[id]...)
	}
	return merged
}
