package routing_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/routing"
)

var widgets = protocol.Kind{KindID: protocol.KindID{Group: "example.com"}, Kind: "Widget", Namespaced: true}

func widget(namespace, class string, finalizers ...string) *protocol.Object {
	return &protocol.Object{
		Key: protocol.Key{Namespace: namespace, Name: "w"}, UID: "uid", Generation: 3,
		Fields: map[string]string{"spec.class": class}, Finalizers: finalizers,
	}
}

func child(namespace, group, kind, owner string) *protocol.Object {
	return &protocol.Object{Key: protocol.Key{Namespace: namespace, Name: "child"}, Owner: protocol.Owner{Group: group, Kind: kind, Name: owner}}
}

func TestAnObjectWakesTheBuildThatWantsIt(t *testing.T) {
	rules := routing.Rules{
		Kind: widgets, Namespaces: []string{"ours"}, Finalizers: []string{"own"},
		Claim: &protocol.Claim{Path: "spec.class", Values: []string{"a", ""}},
	}
	for name, test := range map[string]struct {
		change routing.Change
		// by is the value that the wake-up names, with * if only the finalizer keeps the object, or - for no wake-up.
		by string
	}{
		"claimed":                 {routing.Change{Object: widget("ours", "a")}, "a"},
		"claimed by no value":     {routing.Change{Object: widget("ours", "")}, ""},
		"cluster-scoped":          {routing.Change{Object: widget("", "a")}, "a"},
		"deleted":                 {routing.Change{Object: widget("ours", "a"), Gone: true}, "a"},
		"entering the claim":      {routing.Change{Object: widget("ours", "a"), Old: widget("ours", "b")}, "a"},
		"leaving the claim":       {routing.Change{Object: widget("ours", "b"), Old: widget("ours", "a")}, "a"},
		"kept by its finalizer":   {routing.Change{Object: widget("ours", "b", "own")}, "b*"},
		"its finalizer removed":   {routing.Change{Object: widget("ours", "b"), Old: widget("ours", "b", "own")}, "-"},
		"another's finalizer":     {routing.Change{Object: widget("ours", "b", "other")}, "-"},
		"another's, deleted":      {routing.Change{Object: widget("ours", "b"), Gone: true}, "-"},
		"in another namespace":    {routing.Change{Object: widget("theirs", "a")}, "-"},
		"elsewhere and finalized": {routing.Change{Object: widget("theirs", "b", "own")}, "-"},
	} {
		var want []protocol.Wake
		if test.by != "-" {
			value, kept := strings.CutSuffix(test.by, "*")
			want = append(want, protocol.Wake{
				Key: test.change.Object.Key, UID: "uid", Generation: 3, Gone: test.change.Gone, Trace: "t",
				Claimed: protocol.Claimed{Path: "spec.class", Value: value, Kept: kept},
			})
		}
		if got := rules.AppendWakes(nil, protocol.For, test.change, protocol.Wake{Trace: "t"}); !slices.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", name, got, want)
		}
	}
}

func TestAChildWakesItsOwners(t *testing.T) {
	clusterScoped := widgets
	clusterScoped.Namespaced = false
	owned := func(namespace, owner string) *protocol.Object {
		return child(namespace, "example.com", "Widget", owner)
	}
	for name, test := range map[string]struct {
		owners protocol.Kind
		change routing.Change
		want   []string
	}{
		"owned":                {widgets, routing.Change{Object: owned("ours", "x")}, []string{"ours/x"}},
		"deleted":              {widgets, routing.Change{Object: owned("ours", "x"), Gone: true}, []string{"ours/x"}},
		"same owner":           {widgets, routing.Change{Object: owned("ours", "x"), Old: owned("ours", "x")}, []string{"ours/x"}},
		"changing hands":       {widgets, routing.Change{Object: owned("ours", "x"), Old: owned("ours", "y")}, []string{"ours/x", "ours/y"}},
		"orphaned":             {widgets, routing.Change{Object: child("ours", "", "", ""), Old: owned("ours", "y")}, []string{"ours/y"}},
		"cluster-scoped owner": {clusterScoped, routing.Change{Object: owned("ours", "x")}, []string{"x"}},
		"cluster-scoped child": {widgets, routing.Change{Object: owned("", "x")}, nil},
		"another kind":         {widgets, routing.Change{Object: child("ours", "example.com", "Gadget", "x")}, nil},
		"another group":        {widgets, routing.Change{Object: child("ours", "example.org", "Widget", "x")}, nil},
		"another namespace":    {clusterScoped, routing.Change{Object: owned("theirs", "x")}, nil},
		"an impossible name":   {widgets, routing.Change{Object: owned("ours", strings.Repeat("x", protocol.MaxKeyBytes))}, nil},
	} {
		rules := routing.Rules{Kind: test.owners, Namespaces: []string{"ours"}}
		var got []string
		for _, wake := range rules.AppendWakes(nil, protocol.Owns, test.change, protocol.Wake{}) {
			got = append(got, wake.String())
			if wake.Gone || wake.UID != "" {
				t.Errorf("%s: the wake-up %+v describes the child, not the owner", name, wake)
			}
		}
		if !slices.Equal(got, test.want) {
			t.Errorf("%s: got %v, want %v", name, got, test.want)
		}
	}
}

func TestAKeyNeedNotNameAnObject(t *testing.T) {
	rules := routing.Rules{Namespaces: []string{"ours"}}
	for key, want := range map[protocol.Key]bool{
		{}: true, {Namespace: "ours"}: true, {Namespace: "theirs"}: false, {Name: strings.Repeat("x", protocol.MaxKeyBytes+1)}: false,
	} {
		if got := rules.Admits(key); got != want {
			t.Errorf("Admits(%.20q) = %v", key, got)
		}
	}
}

func TestClaimsOverlapWhenOneObjectCouldMatchBoth(t *testing.T) {
	claimant := func(name, path, value string, namespaces ...string) *protocol.Controller {
		return &protocol.Controller{Name: name, Claim: &protocol.Claim{Path: path, Values: []string{value}}, Namespaces: namespaces}
	}
	one := claimant("one", "spec.class", "a", "x")
	for name, test := range map[string]struct {
		other *protocol.Controller
		want  string
	}{
		"same value":         {claimant("two", "spec.class", "a"), `both claim widgets with spec.class="a"`},
		"a shared namespace": {claimant("two", "spec.class", "a", "x", "y"), "both claim"},
		"another path":       {claimant("two", "spec.type", "b"), "one object could match both"},
		"another value":      {claimant("two", "spec.class", "b"), ""},
		"another namespace":  {claimant("two", "spec.class", "a", "y"), ""},
		"another build":      {claimant("one", "spec.class", "a"), ""},
		"no claim":           {&protocol.Controller{Name: "two"}, ""},
	} {
		got := routing.Overlap(one, test.other, "widgets")
		if (got == "") != (test.want == "") || !strings.Contains(got, test.want) {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}
