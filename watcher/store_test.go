package watcher

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

func doc(name, uid string, version int, spec string) document.Document {
	return document.Document(fmt.Sprintf(`{"metadata":{"name":%q,"uid":%q,"resourceVersion":"%d"},"spec":%q}`, name, uid, version, spec))
}

// listedStore has one object, and notes its events as "sequence type name".
func listedStore() (*store, *[]string) {
	var events []string
	s := newStore(protocol.KindID{}, func(event protocol.Event, _ document.Document) string {
		events = append(events, fmt.Sprint(event.Sequence, " ", event.Type, " ", event.Object.Name))
		return ""
	})
	s.custom = true
	s.replace([]document.Document{doc("a", "1", 5, "x")}, 10, protocol.Fence{})
	s.setPhase(serving)
	return s, &events
}

func TestASecondListGivesItsDifferencesAfterAGap(t *testing.T) {
	for name, test := range map[string]struct {
		list []document.Document
		want []string
	}{
		"unchanged":                       {[]document.Document{doc("a", "1", 5, "x")}, nil},
		"re-created":                      {[]document.Document{doc("a", "2", 11, "x")}, []string{"2 deleted a", "3 added a"}},
		"new content at the same version": {[]document.Document{doc("a", "1", 5, "y")}, []string{"2 modified a"}},
		"replaced by another":             {[]document.Document{doc("b", "2", 11, "x")}, []string{"2 added b", "3 deleted a"}},
	} {
		s, events := listedStore()
		if s.replace(test.list, 12, protocol.Fence{}); !slices.Equal(*events, test.want) || s.announced.Load() == 0 {
			t.Errorf("%s: got %q at sequence %d, want %q", name, *events, s.announced.Load(), test.want)
		}
	}
}

func TestReadsAreRefusedUntilTheReadersWritesHaveCome(t *testing.T) {
	s, _ := listedStore()
	all, _ := document.Compile(protocol.KindID{}, protocol.Filter{})
	refuses := func(read protocol.Read) bool {
		answer, _ := s.list(&read, all)
		return answer.Refused
	}
	created, deleted := protocol.Read{Mark: protocol.Mark{Version: 11}}, protocol.Read{Mark: protocol.Mark{Gone: []types.UID{"2"}}}
	fenced := protocol.Read{Fence: protocol.Fence{Epoch: 1, Count: 1}}
	if !refuses(created) || !refuses(deleted) || !refuses(fenced) {
		t.Fatal("answered before the writes came")
	}
	if s.apply(doc("b", "2", 11, ""), false); refuses(created) || !refuses(deleted) {
		t.Fatal("wrong after the creation")
	}
	s.apply(doc("b", "2", 12, ""), true)
	if s.setProven(fenced.Fence); refuses(deleted) || refuses(fenced) {
		t.Fatal("refused after the deletion and the proof")
	}
}

func TestValuesOfAnOlderRevisionAreNotIndexed(t *testing.T) {
	s, _ := listedStore()
	all, _ := document.Compile(protocol.KindID{}, protocol.Filter{})
	read := &protocol.Read{Index: "i", IndexValue: "y"}
	post := func(answer protocol.Answer, value string) {
		s.post(protocol.IndexValues{Index: "i", Entries: []protocol.IndexEntry{{Key: protocol.Key{Name: "a"}, Serial: answer.Unindexed[0], Values: []string{value}}}})
	}
	first, _ := s.list(read, all)
	s.apply(doc("a", "1", 11, "y"), false)
	post(first, "x")
	second, _ := s.list(read, all)
	if len(second.Unindexed) != 1 {
		t.Fatal("the edited object counts as indexed")
	}
	post(second, "y")
	if third, bodies := s.list(read, all); len(third.Unindexed) != 0 || len(bodies) != 1 {
		t.Fatalf("got %d bodies, %d of them unindexed", len(bodies), len(third.Unindexed))
	}
}

func TestForgottenChangesAreReportedAsExpired(t *testing.T) {
	s, _ := listedStore()
	large := strings.Repeat("x", maxChangeBytes/8)
	for version := 11; version < 20; version++ {
		s.apply(doc("a", "1", version, large), false)
	}
	if changes, _ := s.changesAfter(0); !changes.Expired {
		t.Error("history grew past its bound")
	}
	if changes, bodies := s.changesAfter(8); changes.Expired || len(bodies) != 2 || changes.Through != 9 {
		t.Errorf("the last change: %+v with %d bodies", changes, len(bodies))
	}
}

func TestASecretKeepsNothingThatCanHoldItsData(t *testing.T) {
	got := secretMetadata(`{"data":{"k":"PLANTED"},"metadata":{"name":"s","managedFields":[{"manager":"PLANTED"}],` +
		`"annotations":{"kubectl.kubernetes.io/last-applied-configuration":"PLANTED","crdbus.dev/owner":"o"}}}`)
	if strings.Contains(string(got), "PLANTED") || got.Field(`metadata.annotations.crdbus\.dev/owner`) != "o" {
		t.Errorf("got %s", got)
	}
}

// The dispatcher orders a resync by these versions.
func TestKeysCarryTheirVersions(t *testing.T) {
	s := newStore(protocol.KindID{Resource: "things"}, nil)
	s.apply(`{"metadata":{"name":"a","uid":"1","resourceVersion":"7"}}`, false)
	s.setPhase(serving)
	if page := s.keys(""); len(page.Objects) != 1 || page.Objects[0].Version() != 7 {
		t.Errorf("got %+v", page)
	}
}
