package store

import (
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

// thing describes an object. Its key is "name" or "namespace/name", and its UID defaults to its key.
type thing struct {
	key, uid, owner, spec string
	version               int
	labels                map[string]string
}

func (t thing) doc() document.Document {
	meta := metav1.ObjectMeta{Name: t.key, UID: types.UID(t.key), ResourceVersion: strconv.Itoa(t.version), Labels: t.labels}
	if namespace, name, found := strings.Cut(t.key, "/"); found {
		meta.Namespace, meta.Name = namespace, name
	}
	if t.uid != "" {
		meta.UID = types.UID(t.uid)
	}
	if t.owner != "" {
		meta.OwnerReferences = []metav1.OwnerReference{{Kind: "Owner", Name: t.owner, UID: types.UID(t.owner), Controller: new(true)}}
	}
	data, err := json.Marshal(struct {
		Metadata metav1.ObjectMeta `json:"metadata"`
		Spec     string            `json:"spec"`
	}{meta, t.spec})
	if err != nil {
		panic(err)
	}
	return document.Document(data)
}

func listOf(version uint64, things ...thing) List {
	list := List{Version: version}
	for _, t := range things {
		list.Objects = append(list.Objects, t.doc())
	}
	return list
}

// fixture is a serving store that notes its events.
type fixture struct {
	*Store
	events []protocol.Event
}

// serve fills a store from a list at version 10.
func serve(opts Options, things ...thing) *fixture {
	f := &fixture{}
	opts.Announce = func(event protocol.Event, _ document.Document) string {
		f.events = append(f.events, event)
		return fmt.Sprint("trace ", event.Sequence)
	}
	f.Store = New(opts)
	f.BeginList()
	f.Replace(listOf(10, things...))
	f.Serve()
	return f
}

// wantEvents compares the events so far, each written as "sequence type key".
func (f *fixture) wantEvents(t *testing.T, want ...string) {
	t.Helper()
	var got []string
	for _, event := range f.events {
		got = append(got, fmt.Sprint(event.Sequence, " ", event.Type, " ", event.Object.String()))
	}
	if !slices.Equal(got, want) {
		t.Errorf("got events %q, want %q", got, want)
	}
}

// read gives the key of each body, which is empty for an empty body.
func (f *fixture) read(t *testing.T, read protocol.Read) (answer protocol.Answer, keys []string) {
	t.Helper()
	matcher, err := document.Compile(read.Kind, read.Filter)
	if err != nil {
		t.Fatal(err)
	}
	answer, bodies := f.Read(&read, matcher)
	for _, body := range bodies {
		keys = append(keys, document.Document(body).Summary().String())
	}
	return answer, keys
}

func (f *fixture) refuses(t *testing.T, read protocol.Read) bool {
	t.Helper()
	answer, _ := f.read(t, read)
	return answer.Refused
}

func TestTheFirstListMakesEventsOnlyForANewKind(t *testing.T) {
	serve(Options{}, thing{key: "a"}).wantEvents(t)
	serve(Options{AnnounceFirstList: true}, thing{key: "a"}, thing{key: "b"}).wantEvents(t, "1 added a", "2 added b")
}

func TestASecondListGivesItsDifferences(t *testing.T) {
	a := thing{key: "a", version: 5, spec: "x"}
	for name, test := range map[string]struct {
		builtIn bool
		listed  thing
		want    []string
	}{
		"unchanged":                          {listed: a},
		"modified":                           {listed: thing{key: "a", version: 11}, builtIn: true, want: []string{"1 modified a"}},
		"made again":                         {listed: thing{key: "a", uid: "2", version: 11}, want: []string{"1 deleted a", "2 added a"}},
		"replaced by another":                {listed: thing{key: "b", version: 11}, want: []string{"1 added b", "2 deleted a"}},
		"new content at the same version":    {listed: thing{key: "a", version: 5, spec: "y"}, want: []string{"1 modified a"}},
		"a built-in object's text different": {listed: thing{key: "a", version: 5, spec: "y"}, builtIn: true},
	} {
		t.Run(name, func(t *testing.T) {
			f := serve(Options{Custom: !test.builtIn}, a)
			f.Replace(listOf(12, test.listed))
			f.wantEvents(t, test.want...)
			if want := uint64(len(test.want)); f.Sequence() != want || f.Version() != 12 {
				t.Errorf("at sequence %d and version %d, want %d and 12", f.Sequence(), f.Version(), want)
			}
		})
	}
}

func TestAnEventDescribesTheOldObjectOnlyIfRoutingCouldDiffer(t *testing.T) {
	for name, test := range map[string]struct {
		paths   []string
		after   thing
		wantOld bool
	}{
		"a field nobody claims by": {after: thing{key: "a", spec: "y"}},
		"a field claimed by":       {after: thing{key: "a", spec: "y"}, paths: []string{"spec"}, wantOld: true},
		"a label":                  {after: thing{key: "a", labels: map[string]string{"k": "v"}}, wantOld: true},
		"the owner":                {after: thing{key: "a", owner: "o"}, wantOld: true},
	} {
		f := serve(Options{}, thing{key: "a"})
		f.SetPaths(test.paths)
		f.Put(test.after.doc())
		if event := f.events[0]; (event.Old != nil) != test.wantOld || len(event.Object.Fields) != len(test.paths) {
			t.Errorf("changing %s gave %+v", name, event)
		}
	}
}

func TestTheSizeFollowsEveryChange(t *testing.T) {
	a, longer, b := thing{key: "a"}, thing{key: "a", spec: "longer"}, thing{key: "b"}
	f := serve(Options{}, a, b)
	f.Put(longer.doc())
	f.Delete(b.doc())
	f.Delete(thing{key: "never stored"}.doc())
	if f.Len() != 1 || f.Bytes() != int64(len(longer.doc())) {
		t.Errorf("%d objects of %d bytes, want one of %d", f.Len(), f.Bytes(), len(longer.doc()))
	}
	f.wantEvents(t, "1 modified a", "2 deleted b")
}

func TestOnlyAChangeThatIsNoEditCountsAsStatusOnly(t *testing.T) {
	const old = `"uid":"1","generation":1,"annotations":{"a":"1"}`
	for _, c := range []struct {
		name, before, after string
		statusOnly          bool
	}{
		{"status", old, old, true},
		{"spec", old, `"uid":"1","generation":2,"annotations":{"a":"1"}`, false},
		{"annotation", old, `"uid":"1","generation":1,"annotations":{"a":"2"}`, false},
		{"label", old, old + `,"labels":{"a":"1"}`, false},
		{"finalizer", old, old + `,"finalizers":["a"]`, false},
		{"deletion", old, old + `,"deletionTimestamp":"2026-01-01T00:00:00Z"`, false},
		{"replacement", old, `"uid":"2","generation":1,"annotations":{"a":"1"}`, false},
		{"no generations", `"uid":"1"`, `"uid":"1"`, false},
	} {
		f := serve(Options{})
		for i, metadata := range []string{c.before, c.after} {
			f.Put(document.Document(fmt.Sprintf(`{"metadata":{"name":"a","resourceVersion":"%d",%s},"status":%d}`, 11+i, metadata, i)))
		}
		if got := slices.ContainsFunc(f.events, func(e protocol.Event) bool { return e.StatusOnly }); got != c.statusOnly {
			t.Errorf("%s: StatusOnly is %t", c.name, got)
		}
	}
}

func TestAnUpdateLeavesNoEntryOfTheOldVersion(t *testing.T) {
	f := serve(Options{}, thing{key: "a", version: 1, owner: "x", labels: map[string]string{"kept": "", "changed": "1", "dropped": ""}})
	for i, owner := range []string{"x", "y", ""} {
		doc := thing{key: "a", version: 11 + i, owner: owner, labels: map[string]string{"kept": "", "changed": owner}}.doc()
		f.Put(doc)
		tags := parse(doc).tags()
		for _, under := range tags {
			if found := slices.Collect(f.objects.byTag.each(under, "", "")); len(found) != 1 || found[0].doc != doc {
				t.Errorf("update %d: the tag %v does not lead to the new version alone", i, under)
			}
		}
		if f.objects.byTag.len() != len(tags) || f.Len() != 1 || f.Bytes() != int64(len(doc)) {
			t.Errorf("update %d: %d tags, %d objects and %d bytes", i, f.objects.byTag.len(), f.Len(), f.Bytes())
		}
	}
}

func TestStopAnnouncesDeletionsOnlyIfTheKindIsGone(t *testing.T) {
	for kindGone, want := range map[bool][]string{false: nil, true: {"1 deleted a"}} {
		f := serve(Options{}, thing{key: "a"})
		f.Stop(kindGone)
		f.Put(thing{key: "late"}.doc())
		f.Serve()
		f.wantEvents(t, want...)
		if _, bodies := f.Changes(Cursor{}, protocol.Share{}); f.Len() != 0 || !f.refuses(t, protocol.Read{}) || len(bodies) != 2*len(want) {
			t.Errorf("a stopped store has %d objects and %d bodies of changes, or serves", f.Len(), len(bodies))
		}
	}
}

func TestDiscardedObjectsComeBackAsAGapAndNotAsEvents(t *testing.T) {
	f := serve(Options{}, thing{key: "a"})
	f.Discard()
	if f.Bytes() != 0 {
		t.Errorf("%d bytes are left", f.Bytes())
	}
	f.Replace(listOf(11, thing{key: "b"}))
	f.Put(thing{key: "c", version: 12}.doc())
	f.wantEvents(t, "2 added c")
}
