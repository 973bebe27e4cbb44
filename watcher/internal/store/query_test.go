package store

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

func keysOf(names ...string) (keys []protocol.Key) {
	for _, name := range names {
		keys = append(keys, protocol.Key{Name: name})
	}
	return keys
}

func TestAGetAnswersInOrderAsFarAsItFits(t *testing.T) {
	labels := map[string]string{"k": "v"}
	f := serve(Options{}, thing{key: "a", labels: labels}, thing{key: "b"}, thing{key: "huge", spec: strings.Repeat("x", bytesPerGet)})
	for name, test := range map[string]struct {
		read protocol.Read
		want []string
	}{
		"a missing object":     {protocol.Read{Keys: keysOf("b", "missing", "a")}, []string{"b", "", "a"}},
		"a filter":             {protocol.Read{Keys: keysOf("b", "a"), Filter: protocol.Filter{Labels: "k=v"}}, []string{"", "a"}},
		"a huge object later":  {protocol.Read{Keys: keysOf("a", "huge", "b")}, []string{"a"}},
		"a huge object itself": {protocol.Read{Keys: keysOf("huge", "a")}, []string{"huge"}},
	} {
		if answer, got := f.read(t, test.read); !slices.Equal(got, test.want) || answer.Version != 10 {
			t.Errorf("%s: got %q at version %d, want %q", name, got, answer.Version, test.want)
		}
	}
}

// The trees are only a short cut, so every List must equal a filter over all the objects.
func TestPagedListsEqualAPlainFilterThroughRandomChanges(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	f := serve(Options{})
	model := map[string]document.Document{}
	for step := range 2000 {
		object := thing{
			key: fmt.Sprint(pick("n", "n-1", "n1"), "/", random.IntN(40)), version: 11 + step, owner: pick("", "p", "q"),
			labels: map[string]string{pick("app", "tier"): pick("x", "y"), "all": ""},
		}
		if random.IntN(4) == 0 {
			f.Delete(object.doc())
			delete(model, object.key)
		} else {
			f.Put(object.doc())
			model[object.key] = object.doc()
		}
		if step%10 != 0 {
			continue
		}

		read := protocol.Read{Limit: random.IntN(8)}
		read.Namespaces = strings.Fields(pick("", "n", "n1", "n n-1"))
		read.Labels = pick("", "app=x", "all=,tier=y", "app!=x", "tier")
		if random.IntN(2) == 0 {
			read.Owner = new(types.UID(pick("", "p")))
		}
		matcher, _ := document.Compile(read.Kind, read.Filter)
		want := slices.DeleteFunc(slices.Sorted(maps.Keys(model)), func(key string) bool { return !matcher.Matches(model[key]) })
		var got []string
		for {
			answer, page := f.read(t, read)
			got = append(got, page...)
			if read.Limit > 0 && len(page) > read.Limit {
				t.Fatalf("%+v gave a page of %d", read, len(page))
			}
			if answer.Next == "" {
				break
			}
			read.After = answer.Next
		}
		if !slices.Equal(got, want) {
			t.Fatalf("step %d: %+v gave %q, want %q", step, read, got, want)
		}
	}
}

func TestOnlyAListWithoutASelectorCountsWhatRemains(t *testing.T) {
	f := serve(Options{}, thing{key: "m/a"}, thing{key: "m/b"}, thing{key: "m/c"}, thing{key: "n/a"})
	for want, filter := range map[int64]protocol.Filter{3: {}, 2: {Namespaces: []string{"m"}}, 0: {Labels: "!k"}} {
		if answer, _ := f.read(t, protocol.Read{Limit: 1, Filter: filter}); answer.Remaining != want || answer.Next != "m/a" {
			t.Errorf("%+v gave %+v, want %d remaining", filter, answer, want)
		}
	}
}

func TestAScanIsPagedBySize(t *testing.T) {
	half := strings.Repeat("x", bytesPerScan/2)
	f := serve(Options{}, thing{key: "a", spec: half}, thing{key: "b", spec: half}, thing{key: "c"})
	if answer, keys := f.read(t, protocol.Read{Scan: true}); answer.Next != "b" || len(keys) != 2 {
		t.Errorf("got %q, and then %q", keys, answer.Next)
	}
}

func TestKeysComeInPagesWithTheirVersionsAndFields(t *testing.T) {
	var things []thing
	for i := range keysPerPage + 1 {
		things = append(things, thing{key: fmt.Sprintf("%04d", i), version: i, spec: "s"})
	}
	f := serve(Options{Paths: []string{"spec"}}, things...)
	first := f.Keys("")
	second := f.Keys(first.Next)
	if len(first.Objects) != keysPerPage || len(second.Objects) != 1 || second.Next != "" {
		t.Fatalf("got pages of %d and %d", len(first.Objects), len(second.Objects))
	}
	// The dispatcher orders a resync by these versions.
	if last := second.Objects[0]; last.Version() != keysPerPage || last.Fields["spec"] != "s" {
		t.Errorf("got %+v", last)
	}
}

// entries gives one value for each unindexed object of an answer that has just been given.
func (f *fixture) entries(answer protocol.Answer, keys []string, value string) (entries []protocol.IndexEntry) {
	for _, key := range keys[len(keys)-answer.Unindexed:] {
		doc := f.objects.get(key).doc
		entries = append(entries, protocol.IndexEntry{
			Key: protocol.Key{Name: key}, ResourceVersion: doc.Summary().ResourceVersion, Checksum: doc.Checksum(), Values: []string{value},
		})
	}
	return entries
}

// index posts those values, as a worker would.
func (f *fixture) index(name string, answer protocol.Answer, keys []string, value string) {
	f.PostIndex(name, f.entries(answer, keys, value))
}

func TestValuesFromAnotherStoreCountOnlyForTheSameObject(t *testing.T) {
	read := protocol.Read{Index: "i", IndexValue: "x"}
	for custom, wantUnindexed := range map[bool]int{false: 1, true: 2} {
		leader := serve(Options{Custom: custom}, thing{key: "same", version: 1}, thing{key: "newer", version: 2}, thing{key: "other-text", version: 3})
		standby := serve(Options{Custom: custom}, thing{key: "same", version: 1}, thing{key: "newer", version: 4}, thing{key: "other-text", version: 3, spec: "s"})
		answer, keys := leader.read(t, read)
		standby.PostIndex("i", leader.entries(answer, keys, "x"))
		if answer, keys := standby.read(t, read); answer.Unindexed != wantUnindexed || len(keys) != 3 {
			t.Errorf("custom %v: got %q, %d of them unindexed", custom, keys, answer.Unindexed)
		}
	}
}

func TestOnlyRestingIndexesGiveWayToTheBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const installs = 40
		f := serve(Options{}, thing{key: "a"})
		large := strings.Repeat("x", indexBudget/installs)
		// use reports whether the index was there already.
		use := func(number int) bool {
			time.Sleep(time.Second)
			name := fmt.Sprint("index ", number)
			answer, keys := f.read(t, protocol.Read{Index: name})
			f.index(name, answer, keys, large)
			f.Tidy()
			return answer.Unindexed == 0
		}
		for round := range 2 {
			for number := range installs {
				if use(number) != (round == 1) {
					t.Fatalf("round %d: index %d gave way while in use", round, number)
				}
			}
		}
		time.Sleep(indexRest)
		if !use(2) || !use(1) || use(0) {
			t.Error("more or less than the index unused for longest gave way")
		}
	})
}

func TestAnIndexFollowsItsObjects(t *testing.T) {
	f := serve(Options{}, thing{key: "a"})
	lookUp := func(value string, wantKeys, wantUnindexed int) (protocol.Answer, []string) {
		t.Helper()
		answer, keys := f.read(t, protocol.Read{Index: "i", IndexValue: value})
		if len(keys) != wantKeys || answer.Unindexed != wantUnindexed {
			t.Fatalf("%q gave %q, %d of them unindexed", value, keys, answer.Unindexed)
		}
		return answer, keys
	}

	outdated, keys := lookUp("x", 1, 1)
	late := f.entries(outdated, keys, "x")
	f.Put(thing{key: "a", version: 11}.doc())
	f.PostIndex("i", late)
	current, keys := lookUp("x", 1, 1) // The values of the older version were not taken.

	f.index("i", current, keys, "y")
	f.index("i", current, keys, "x") // Nor is a second worker's post.
	lookUp("y", 1, 0)
	lookUp("x", 0, 0)

	f.Put(thing{key: "a", version: 12}.doc())
	current, keys = lookUp("y", 1, 1)
	f.index("i", current, keys, "y")
	f.Delete(thing{key: "a", version: 13}.doc())
	lookUp("y", 0, 0)
}

func TestALargeBacklogIsIndexedInPartsBeforeAnyMatchIsGiven(t *testing.T) {
	f := serve(Options{}, thing{key: "a"}, thing{key: "b"}, thing{key: "c"})
	read := protocol.Read{Index: "i", IndexValue: "x", IndexBytes: 1}
	for _, want := range []struct{ backlog, bodies int }{{2, 1}, {1, 1}, {0, 3}} {
		answer, keys := f.read(t, read)
		if answer.Backlog != want.backlog || len(keys) != want.bodies {
			t.Fatalf("got %q with a backlog of %d, want %+v", keys, answer.Backlog, want)
		}
		f.index("i", answer, keys, "x")
	}
}

func TestUnusedIndexesGiveWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := serve(Options{}, thing{key: "a"})
		// use reports whether the index was there already.
		use := func(number int) bool {
			time.Sleep(time.Second)
			name := fmt.Sprint("index ", number)
			answer, keys := f.read(t, protocol.Read{Index: name})
			f.index(name, answer, keys, "x")
			return answer.Unindexed == 0
		}
		for number := range maxIndexes {
			use(number)
		}
		use(0)
		use(maxIndexes)
		if !use(0) || use(1) {
			t.Error("the index that gave way was not the one unused for longest")
		}
		time.Sleep(indexLifetime + time.Second)
		f.Tidy()
		if use(0) {
			t.Error("an unused index outlived its lifetime")
		}
	})
}
