package store

import (
	"context"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

func gone(uid types.UID) protocol.Mark { return protocol.Mark{Gone: []types.UID{uid}} }

func TestAReadWaitsForItsWritesAndIsRefusedWithoutThem(t *testing.T) {
	fence := protocol.Fence{Epoch: 1, Count: 2}
	for name, test := range map[string]struct {
		read              protocol.Read
		notEnough, enough func(*Store)
	}{
		"a version that an event brings": {
			protocol.Read{Mark: protocol.Mark{Version: 12}},
			func(s *Store) { s.Put(thing{key: "b", version: 11}.doc()) },
			func(s *Store) { s.Put(thing{key: "b", version: 12}.doc()) },
		},
		"a version that a bookmark brings": {
			protocol.Read{Mark: protocol.Mark{Version: 12}, Keys: []protocol.Key{{Name: "a"}}},
			func(s *Store) { s.Advance(11) },
			func(s *Store) { s.Advance(13) },
		},
		"the deletion of an object that has not come yet": {
			protocol.Read{Mark: gone("b")},
			func(s *Store) { s.Put(thing{key: "b", version: 11}.doc()) },
			func(s *Store) { s.Delete(thing{key: "b", version: 12}.doc()) },
		},
		"a deletion that only a list shows": {
			protocol.Read{Mark: gone("a")},
			func(s *Store) { s.Advance(20) },
			func(s *Store) { s.Replace(listOf(21)) },
		},
		"a floor": {
			protocol.Read{Floor: protocol.Floor{Epoch: 1, Version: 12}},
			func(s *Store) { s.Put(thing{key: "b", version: 11}.doc()) },
			func(s *Store) { s.Put(thing{key: "b", version: 12}.doc()) },
		},
		"a floor that a check settles, though not one from before another watcher led": {
			protocol.Read{Floor: protocol.Floor{Epoch: 3, Version: 12}},
			func(s *Store) { s.SettleFloor(protocol.Floor{Epoch: 1, Version: 20}) },
			func(s *Store) { s.SettleFloor(protocol.Floor{Epoch: 3, Version: 12}) },
		},
		"a version that may be from after a restore of etcd": {
			protocol.Read{Mark: protocol.Mark{Version: 12}},
			func(s *Store) { s.SetUnconfirmed(true); s.Advance(20) },
			func(s *Store) { s.SetUnconfirmed(false) },
		},
		"a fence": {
			protocol.Read{Fence: fence},
			func(s *Store) { s.PassFence(protocol.Fence{Epoch: 1, Count: 1}) },
			func(s *Store) { s.PassFence(protocol.Fence{Epoch: 2}) },
		},
		"a fence that a list passes": {
			protocol.Read{Fence: fence},
			func(s *Store) { s.Replace(List{Version: 11}) },
			func(s *Store) { s.Replace(List{Version: 12, Fence: fence}) },
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := serve(Options{}, thing{key: "a"})
				began := time.Now()
				go func() {
					test.notEnough(f.Store)
					time.Sleep(3 * time.Second)
					test.enough(f.Store)
				}()
				f.AwaitFresh(t.Context(), 2*time.Second, &test.read)
				if !f.refuses(t, test.read) || time.Since(began) != 2*time.Second {
					t.Errorf("answered too early, or gave up after %v", time.Since(began))
				}
				f.AwaitFresh(t.Context(), time.Minute, &test.read)
				if f.refuses(t, test.read) || time.Since(began) != 3*time.Second {
					t.Errorf("refused, or woke after %v", time.Since(began))
				}
			})
		})
	}
}

func TestEachStateTreatsReadsAndMarksInItsOwnWay(t *testing.T) {
	for name, test := range map[string]struct {
		enter             func(*Store)
		serves, markWaits bool
	}{
		"outdated": {enter: (*Store).Outdate},
		"filling":  {enter: func(s *Store) { s.Outdate(); s.BeginList() }},
		"serving":  {enter: (*Store).Serve, serves: true, markWaits: true},
		"stopped":  {enter: func(s *Store) { s.Stop(false) }},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := serve(Options{})
				test.enter(f.Store)
				if f.refuses(t, protocol.Read{}) == test.serves || f.Keys("").Refused == test.serves {
					t.Errorf("want serving to be %v", test.serves)
				}
				unseen := protocol.Mark{Version: 11}
				began := time.Now()
				f.AwaitFresh(t.Context(), time.Second, &protocol.Read{Mark: unseen})
				if waited := time.Since(began) > 0; waited != test.serves {
					t.Errorf("a read waited: %v", waited)
				}
				if version, inTime := f.AwaitMark(t.Context(), time.Second, unseen); version != 0 || inTime == test.markWaits {
					t.Errorf("want an unseen mark to wait: %v", test.markWaits)
				}
			})
		})
	}
}

func TestAWaitEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		began := time.Now()
		if _, inTime := serve(Options{}).AwaitMark(ctx, time.Hour, protocol.Mark{Version: 11}); inTime || time.Since(began) != time.Second {
			t.Errorf("the mark counts as seen, or the wait took %v", time.Since(began))
		}
	})
}

func TestOnlyScansAreAnsweredUntilAListFollowsTheLastSchema(t *testing.T) {
	f := serve(Options{})
	f.ExpectSchema(1)
	f.ExpectSchema(2)
	for schema, trusted := range []bool{false, false, true} {
		f.Replace(List{Version: 11, Schema: uint64(schema)})
		if f.refuses(t, protocol.Read{}) == trusted || f.refuses(t, protocol.Read{Scan: true}) {
			t.Errorf("wrong after a list that follows schema %d", schema)
		}
	}
}

func TestAStoreIsAsNewAsAVersionListByVersionOrByContent(t *testing.T) {
	for name, test := range map[string]struct {
		versions VersionList
		want     bool
	}{
		"an older list":          {VersionList{Version: 9}, true},
		"the same objects":       {VersionList{Version: 20, Objects: map[string]string{"a": "5"}, Complete: true}, true},
		"the same first page":    {VersionList{Version: 20, Objects: map[string]string{"a": "5"}}, false},
		"a changed object":       {VersionList{Version: 20, Objects: map[string]string{"a": "15"}, Complete: true}, false},
		"a new object":           {VersionList{Version: 20, Objects: map[string]string{"a": "5", "b": "15"}, Complete: true}, false},
		"a deleted object":       {VersionList{Version: 20, Complete: true}, false},
		"a list with no version": {VersionList{}, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			if got := serve(Options{}, thing{key: "a", version: 5}).AwaitVersionList(t.Context(), time.Second, test.versions); got != test.want {
				t.Errorf("%s: got %v", name, got)
			}
		})
	}
}

func TestAForgottenDeletionIsRefusedRatherThanAssumed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := serve(Options{}, thing{key: "a"})
		f.Delete(thing{key: "a", version: 11}.doc())
		for _, refused := range []bool{false, true} {
			time.Sleep(deletionLifetime * 2 / 3)
			f.Tidy()
			if f.refuses(t, protocol.Read{Mark: gone("a")}) != refused {
				t.Errorf("want refused to be %v", refused)
			}
		}
	})

	var many deletions
	for i := range maxDeletions + 1 {
		many.add(types.UID(strconv.Itoa(i)))
	}
	if many.hasAll([]types.UID{"0"}) || !many.hasAll([]types.UID{"1"}) {
		t.Error("the bound on deletions did not drop exactly the oldest")
	}
}

func TestABusyStoreHoldsUpNeitherTryGetNorTheTotals(t *testing.T) {
	get := &protocol.Read{Keys: []protocol.Key{{Name: "a"}}}
	all, _ := document.Compile(protocol.KindID{}, protocol.Filter{})
	var s *Store
	var whileBusy protocol.Answer
	s = New(Options{Announce: func(protocol.Event, document.Document) string {
		// The lock is held here, so any of these would hang if it waited.
		whileBusy, _ = s.TryGet(get, all)
		if s.Tidy() || s.Sequence() != 0 {
			t.Error("an event was counted before it was announced")
		}
		return ""
	}})
	s.Replace(listOf(10))
	s.Serve()
	s.Put(thing{key: "a", version: 11}.doc())
	if after, bodies := s.TryGet(get, all); !whileBusy.Refused || after.Refused || bodies[0] == "" {
		t.Errorf("got %+v while busy, and %+v afterwards", whileBusy, after)
	}
}
