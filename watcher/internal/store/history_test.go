package store

import (
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

// at is the cursor of an asker that saw these objects at a version, through another watch.
func at(version uint64, things ...thing) Cursor {
	cursor := Cursor{Position: protocol.Floor{Epoch: 1, Version: version}}
	for _, t := range things {
		cursor.Checksum += ChecksumOf(t.key, strconv.Itoa(t.version))
	}
	return cursor
}

// wantHistory compares one page, written as its events' "type key" and then its flags.
func (f *fixture) wantHistory(t *testing.T, from Cursor, want ...string) protocol.History {
	t.Helper()
	page := f.History(from)
	var got []string
	for _, event := range page.Events {
		got = append(got, fmt.Sprint(event.Type, " ", event.Object.String()))
	}
	if page.DeletionsMissed {
		got = append(got, "deletions missed")
	}
	if page.Expired {
		got = append(got, "expired")
	}
	if page.Refused {
		got = append(got, "refused")
	}
	if !slices.Equal(got, want) {
		t.Errorf("after %+v, got %q, want %q", from, got, want)
	}
	return page
}

func (f *fixture) age(length time.Duration) {
	time.Sleep(length + time.Second)
	f.Tidy()
}

func TestTheHistoryRepeatsEventsLongAfterTheirBodiesAreGone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := serve(Options{Paths: []string{"spec"}})
		f.Put(thing{key: "ns/a", version: 11, spec: "x", owner: "o", labels: map[string]string{"k": "v"}}.doc())
		f.Put(thing{key: "ns/a", version: 12, spec: "y"}.doc())
		f.Delete(thing{key: "ns/a", version: 13, spec: "y"}.doc())
		f.age(historyLifetime - time.Minute)
		f.events[1].Old.ResourceVersion = ""
		if page := f.History(Cursor{}); !reflect.DeepEqual(page.Events, f.events) || page.Sequence != 3 || page.Version != 13 || page.More {
			t.Errorf("got %+v, want the events %+v", page, f.events)
		}
		f.wantHistory(t, Cursor{Sequence: 2}, "deleted ns/a")
		f.wantHistory(t, at(11, thing{key: "ns/a", version: 11}), "modified ns/a", "deleted ns/a")
		f.wantHistory(t, at(99)) // The asker has heard a watcher that had a later bookmark.

		f.age(time.Minute)
		f.wantHistory(t, Cursor{Sequence: 2}, "expired")
		f.wantHistory(t, at(12, thing{key: "ns/a", version: 12}), "expired")
		f.wantHistory(t, Cursor{Sequence: 3})
		f.wantHistory(t, at(13))
	})
}

func TestEachPageOfTheHistorySaysHowFarItReaches(t *testing.T) {
	f := serve(Options{})
	const total = 2*eventsPerReply + 5
	for i := range total {
		f.Put(thing{key: "a", version: 11 + i}.doc())
	}
	reached := uint64(12)
	for page := (protocol.History{More: true}); page.More; {
		from := at(12, thing{key: "a", version: 12})
		from.Sequence = page.Sequence
		page = f.History(from)
		reached += uint64(len(page.Events))
		if page.Expired || len(page.Events) > eventsPerReply || page.Version != reached || page.Sequence != reached-10 ||
			page.Checksum != page.Events[len(page.Events)-1].Checksum {
			t.Fatalf("a page of %d events reaches sequence %d and version %d", len(page.Events), page.Sequence, page.Version)
		}
	}
	if reached != 10+total {
		t.Errorf("the pages end at version %d", reached)
	}
}

func TestTheHistoryIsBoundedInSize(t *testing.T) {
	f := serve(Options{})
	labels := map[string]string{"k": strings.Repeat("x", maxHistoryBytes/128)}
	for i := range 130 {
		f.Put(thing{key: "a", version: 11 + i, labels: labels}.doc())
	}
	f.wantHistory(t, Cursor{}, "expired")
	f.wantHistory(t, Cursor{Sequence: 129}, "modified a")
	if size := unsafe.Sizeof(change{}); size > changeOverhead {
		t.Errorf("a change takes %d bytes, and is counted as %d", size, changeOverhead)
	}
}

func TestAPositionThatAListJumpedOverMayHaveMissedDeletions(t *testing.T) {
	a, b, edited := thing{key: "a", version: 5}, thing{key: "b", version: 6}, thing{key: "a", version: 15}
	f := serve(Options{}, a, b)
	f.wantHistory(t, at(5, a), "expired")
	beforeTheFirstList := at(6, a, b, thing{key: "gone", version: 4})
	f.wantHistory(t, beforeTheFirstList, "expired")
	beforeTheFirstList.Past = PastConfirmed
	f.wantHistory(t, beforeTheFirstList, "deletions missed")
	f.wantHistory(t, at(6, a, b))
	f.Replace(listOf(20, edited))
	f.wantHistory(t, at(10, a, b), "modified a", "deleted b")
	f.wantHistory(t, at(12, a, b), "modified a", "deleted b")
	f.wantHistory(t, at(15, edited, b), "deleted b", "deletions missed")
	f.wantHistory(t, at(18, edited))
	f.wantHistory(t, at(20, edited))
	if slices.ContainsFunc(f.events, func(e protocol.Event) bool { return e.Through != 0 }) {
		t.Errorf("a list's differences come in no order of versions, but got %+v", f.events)
	}
}

func TestAListInPagesMovesTheVersionAndDeletesOnlyAtItsEnd(t *testing.T) {
	f := serve(Options{}, thing{key: "a", version: 5}, thing{key: "b", version: 6}, thing{key: "c", version: 7})
	before := f.Progress()
	f.BeginList()
	abandoned, first, last := listOf(19, thing{key: "b", version: 6}), listOf(20, thing{key: "a", version: 15}), listOf(20, thing{key: "c", version: 7})
	abandoned.More, first.More, last.Continued = true, true, true
	f.Replace(abandoned)
	f.Replace(first)
	f.wantEvents(t, "1 modified a")
	if _, keys := f.read(t, protocol.Read{}); len(keys) != 3 || f.Version() != 10 || f.Progress().Checksum != before.Checksum {
		t.Errorf("between pages the store serves %q at version %d", keys, f.Version())
	}
	f.Replace(last)
	f.wantEvents(t, "1 modified a", "2 deleted b")
	if got := f.Progress(); got != (Progress{Sequence: 2, Version: 20, Checksum: at(20, thing{key: "a", version: 15}, thing{key: "c", version: 7}).Checksum}) {
		t.Errorf("the store has come to %+v", got)
	}
}

func TestARestoreGivesItsDifferencesAndThenExpiresThoseWhoSawWhatItUndid(t *testing.T) {
	for name, listVersion := range map[string]uint64{"the server is behind": 10, "the server has passed the store": 30} {
		t.Run(name, func(t *testing.T) {
			backedUp, edited, lost := thing{key: "a", version: 5}, thing{key: "a", version: 11}, thing{key: "b", version: 12}
			f := serve(Options{}, backedUp)
			f.Put(edited.doc())
			f.Put(lost.doc())
			f.Replace(listOf(listVersion, backedUp))
			added := thing{key: "c", version: int(listVersion) + 1}
			f.Put(added.doc())
			f.Advance(40)

			page := f.wantHistory(t, Cursor{Sequence: 2}, "modified a", "deleted b")
			page = f.wantHistory(t, Cursor{Sequence: page.Sequence}, "expired")
			if want := at(listVersion, backedUp); page.Sequence != 5 || page.Version != listVersion || page.Checksum != want.Checksum {
				t.Errorf("the asker is to go on from %+v", page)
			}
			f.wantHistory(t, Cursor{Sequence: 5}, "added c")

			// Positions from after the restore hold at once.
			f.wantHistory(t, at(listVersion, backedUp), "added c")
			f.wantHistory(t, at(35, backedUp, added))

			page = f.wantHistory(t, at(35, edited, lost), "expired")
			f.wantHistory(t, Cursor{Sequence: page.Sequence}, "modified a", "deleted b")
		})
	}
}

func TestAPositionAtWhichTheKindWasDifferentExpiresAndKeepsItsDeletions(t *testing.T) {
	a, broughtBack, c := thing{key: "a", version: 5}, thing{key: "b", version: 6}, thing{key: "c", version: 11}
	f := serve(Options{}, a, broughtBack)
	f.Put(c.doc())
	f.Delete(thing{key: "a", version: 15}.doc())
	f.wantHistory(t, at(12, a, broughtBack, c), "deleted a")
	page := f.wantHistory(t, at(12, a, c), "expired")
	f.wantHistory(t, Cursor{Sequence: page.Sequence}, "deleted a")
}

func TestAPositionBeyondTheStoreIsRefusedUntilItIsReachedOrChecked(t *testing.T) {
	a := thing{key: "a", version: 15}
	f := serve(Options{})
	f.wantHistory(t, at(20, a), "refused")
	f.Put(a.doc())
	if page := f.wantHistory(t, at(20, a)); page.Version != 15 {
		t.Errorf("the asker is to go on from %+v", page)
	}
	undone := at(20, a, thing{key: "b", version: 16})
	f.wantHistory(t, undone, "refused")
	f.SettleFloor(undone.Position)
	f.wantHistory(t, undone, "expired")
}

func TestACheckThatSucceedsDuringAListExpiresNoPosition(t *testing.T) {
	a := thing{key: "a", version: 15}
	f := serve(Options{})
	f.BeginList()
	first, last := listOf(20, a), listOf(20)
	first.More, last.Continued = true, true
	f.Replace(first)
	f.SettleFloor(at(15, a).Position)
	f.wantHistory(t, at(15, a), "refused")
	f.Replace(last)
	f.wantHistory(t, at(15, a))
}

func TestAnObjectThatTakesAnothersNameKeepsTheChecksumsRight(t *testing.T) {
	first, second := thing{key: "a", version: 5}, thing{key: "a", uid: "second", version: 12}
	f := serve(Options{}, first)
	f.Put(second.doc())
	f.wantHistory(t, at(11, first), "deleted a", "added a")
	f.wantHistory(t, at(12, second))
}

func TestChangesComeInOrderWithBothBodies(t *testing.T) {
	first, second := thing{key: "a", version: 11}.doc(), thing{key: "a", version: 12}.doc()
	f := serve(Options{})
	f.Put(first)
	f.Put(second)
	f.Delete(second)
	changes, bodies := f.Changes(Cursor{}, protocol.Share{})
	want := []string{"", string(first), string(first), string(second), string(second), ""}
	if !slices.Equal(bodies, want) || changes.Through != 3 || !slices.Equal(changes.Traces, []string{"trace 1", "trace 2", "trace 3"}) {
		t.Errorf("got %+v with %q", changes, bodies)
	}
	if _, bodies := f.Changes(at(11, thing{key: "a", version: 11}), protocol.Share{}); !slices.Equal(bodies, want[2:]) {
		t.Errorf("after a version, got %q", bodies)
	}

	for range changesPerReply {
		f.Put(first)
	}
	if changes, bodies := f.Changes(Cursor{Sequence: 1}, protocol.Share{}); changes.Through != 1+changesPerReply || len(bodies) != 2*changesPerReply {
		t.Errorf("a full reply reaches %d with %d bodies", changes.Through, len(bodies))
	}
}

func TestSharesHaveEachChangeOfAStretchOnceAndInOrder(t *testing.T) {
	const objects, until = 10, 25
	f := serve(Options{})
	for i := range 3 * objects {
		f.Put(thing{key: fmt.Sprint(i % objects), version: 11 + i}.doc())
	}
	_, whole := f.Changes(Cursor{}, protocol.Share{})
	for index := range uint32(3) {
		share := protocol.Share{Index: index, Of: 3, Until: until}
		var want []string
		for i := range until {
			if share.Has(document.Document(whole[2*i+1]).Summary().Key) {
				want = append(want, whole[2*i], whole[2*i+1])
			}
		}
		changes, bodies := f.Changes(Cursor{}, share)
		if changes.Through != until || changes.Version != 10+until {
			t.Errorf("share %d reaches sequence %d and version %d", index, changes.Through, changes.Version)
		}
		changes.Pack(bodies)
		for old := 0; old < len(bodies); old += 2 {
			if bodies[old] != "" {
				t.Errorf("share %d sends body %d twice", index, old)
			}
		}
		if err := changes.Unpack(bodies); err != nil || len(want) == 0 || !slices.Equal(bodies, want) {
			t.Errorf("share %d has %q, want %q: %v", index, bodies, want, err)
		}
	}
}

func TestChangesThatHaveLostTheirBodiesAreGivenFromWhatIsLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := serve(Options{}, thing{key: "moved", owner: "old"}, thing{key: "gone"})
		edited, moved, gone := thing{key: "edited", version: 12}.doc(), thing{key: "moved", version: 13}.doc(), thing{key: "gone", version: 14, spec: "x"}.doc()
		f.Put(thing{key: "edited", version: 11}.doc())
		f.Put(edited)
		f.Put(moved)
		f.Delete(gone)
		f.age(bodyLifetime)
		changes, bodies := f.Changes(Cursor{}, protocol.Share{})
		if !slices.Equal(changes.Outlines, []int{1}) || changes.Through != 4 || document.Document(bodies[2]).Summary().Owner.Name != "old" {
			t.Fatalf("got %+v with %q", changes, bodies)
		}
		if want := []string{"", string(edited), bodies[2], string(moved), "", string(moved), string(gone), ""}; !slices.Equal(bodies, want) {
			t.Errorf("got %q, want %q", bodies, want)
		}
	})
}

func TestADeletionBeyondTheBoundOnBodiesIsGivenAsAnOutline(t *testing.T) {
	f := serve(Options{}, thing{key: "0"}, thing{key: "1"}, thing{key: "2"})
	for i := range 3 {
		f.Delete(thing{key: fmt.Sprint(i), version: 11 + i, owner: "o", spec: strings.Repeat("x", maxBodyBytes/3)}.doc())
	}
	changes, bodies := f.Changes(Cursor{}, protocol.Share{})
	if !slices.Equal(changes.Outlines, []int{0}) || changes.Through != 2 {
		t.Fatalf("got %+v", changes)
	}
	if outline := document.Document(bodies[0]); outline.Summary().Owner.Name != "o" || outline.Field("spec") != "" || bodies[1] != "" {
		t.Errorf("got %.200s", outline)
	}
}

func TestAStoppedStoreIsFinishedOnceItsLastBodiesHaveAged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := serve(Options{}, thing{key: "a"})
		f.Stop(true)
		f.wantHistory(t, at(10, thing{key: "a"}), "deleted a")
		time.Sleep(bodyLifetime / 2)
		if f.Tidy() {
			t.Error("finished while its last change is young")
		}
		time.Sleep(bodyLifetime)
		if !f.Tidy() {
			t.Error("never finished")
		}
	})
}

func BenchmarkPut(b *testing.B) {
	s := New(Options{AnnounceFirstList: true, Announce: func(protocol.Event, document.Document) string { return "" }})
	docs := make([]document.Document, 1000)
	for i := range docs {
		docs[i] = thing{key: fmt.Sprint("ns/", i), version: i + 1, owner: "o", spec: strings.Repeat("x", 1000), labels: map[string]string{"k": "v"}}.doc()
	}
	for i := 0; b.Loop(); i++ {
		s.Put(docs[i%len(docs)])
	}
}
