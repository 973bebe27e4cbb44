package mirror_test

import (
	"sync"
	"testing"
	"time"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/watcher/internal/mirror"
)

const (
	// largeKind is more objects than one page of a version list shows.
	largeKind = 600
	// hugeKind is more objects than are worth comparing before a bookmark has had its chance.
	hugeKind = 10_001
)

func fence(count uint64) protocol.Fence { return protocol.Fence{Epoch: 1, Count: count} }

func getA(count uint64) protocol.Read {
	return protocol.Read{Keys: []protocol.Key{{Name: "a"}}, Fence: fence(count)}
}

func firstOfList(count uint64) protocol.Read { return protocol.Read{Limit: 1, Fence: fence(count)} }

func TestAListPassesTheFencesHeardBeforeItBeganAndNoOthers(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		f.fence.Hear(fence(1))
		f.server.SetFaults(faults{ListDelay: time.Second})
		f.start()
		f.fence.Hear(fence(2))
		pass(time.Minute)
		if !f.store.HasPassed(fence(1)) || f.store.HasPassed(fence(2)) {
			t.Error("the list passed the wrong fences")
		}
		f.wantRequests(counts{Pages: 1, Watches: 1}) // A fence that no read needs costs nothing.
	})
}

func TestReadsOfAQuietKindShareOneRequestToPassAFence(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		f.startServing()
		f.server.WriteOtherKind()
		began := time.Now()
		var readers sync.WaitGroup
		for range 10 {
			readers.Go(func() { f.wantRead(getA(1), "first") })
		}
		readers.Wait()
		if waited := time.Since(began); waited != 0 {
			t.Errorf("the reads waited %v", waited)
		}
		pass(time.Second)
		f.wantRequests(counts{VersionLists: 1})
	})
}

func TestAFencedReadSeesAWriteThatTheWatchDeliversLate(t *testing.T) {
	inBubble(t, func(_ *testing.T, f *fixture) {
		f.startServing()
		f.server.SetFaults(faults{HoldEvents: true})
		f.server.Put("a", "second")
		time.AfterFunc(100*time.Millisecond, func() { f.server.SetFaults(faults{}) })
		f.wantRead(getA(1), "second")
		f.wantRequests(counts{VersionLists: 1})
	})
}

func TestAGetGivesUpOnAFenceSoonerThanAList(t *testing.T) {
	for want, read := range map[time.Duration]protocol.Read{250 * time.Millisecond: getA(1), 2900 * time.Millisecond: firstOfList(1)} {
		inBubble(t, func(t *testing.T, f *fixture) {
			f.startServing()
			f.server.SetFaults(faults{HoldEvents: true})
			f.server.Put("a", "second")
			began := time.Now()
			f.wantRead(read, "refused")
			if waited := time.Since(began); waited != want {
				t.Errorf("waited %v, want %v", waited, want)
			}
		})
	}
}

func TestALargeQuietKindPassesAFenceByItsMetadataAndNeedsNoBookmark(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		f.putMany(largeKind)
		f.server.SetFaults(faults{NoBookmarks: true})
		f.startServing()
		f.server.WriteOtherKind()
		began := time.Now()
		f.wantRead(firstOfList(1), "first")
		if waited := time.Since(began); waited > 25*time.Millisecond {
			t.Errorf("the read waited %v", waited)
		}
		pass(time.Minute)
		f.wantRead(firstOfList(1), "first")
		if got := f.server.Counts(); got.Pages != 0 || got.VersionLists != 2 {
			t.Errorf("the fence cost %+v", got)
		}
	})
}

func TestAHugeQuietKindTriesABookmarkFirst(t *testing.T) {
	for noBookmarks, versionLists := range map[bool]int{false: 1, true: 21} {
		inBubble(t, func(_ *testing.T, f *fixture) {
			f.mirror = mirror.New(mirror.Options{Source: f.server, Store: f.store, Fence: &f.fence, MaxBytes: 10 << 20, Report: func(protocol.Condition) {}})
			f.putMany(hugeKind)
			f.server.SetFaults(faults{NoBookmarks: noBookmarks})
			f.start()
			f.server.Counts()
			f.server.WriteOtherKind()
			f.delayOf(firstOfList(1))
			pass(time.Second)
			f.wantRead(firstOfList(1), "first")
			f.wantRequests(counts{VersionLists: versionLists, Watches: 1})
		})
	}
}

func (f *fixture) delayOf(read protocol.Read) protocol.Delay {
	all, _ := document.Compile(protocol.KindID{}, protocol.Filter{})
	answer, _ := f.mirror.Read(f.t.Context(), &read, all)
	return answer.Delay
}

func TestAWatchThatIsStuckIsReplacedByOneList(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		f.startServing()
		f.server.SetFaults(faults{HoldEvents: true})
		f.server.Put("a", "second")
		if delay := f.delayOf(firstOfList(1)); delay != protocol.DelayCatchingUp {
			t.Errorf("the read's delay is %q", delay)
		}
		pass(time.Minute)
		f.wantRead(firstOfList(1), "second")
		f.wantRequests(counts{Pages: 1, VersionLists: 1, Watches: 1})
	})
}

func TestAFloorCostsARequestOnlyIfNoEventBringsIt(t *testing.T) {
	inBubble(t, func(_ *testing.T, f *fixture) {
		f.startServing()
		read := protocol.Read{Keys: []protocol.Key{{Name: "a"}}}
		f.server.SetFaults(faults{HoldEvents: true})
		read.Floor = protocol.Floor{Epoch: 1, Version: f.server.Put("a", "second")}
		time.AfterFunc(50*time.Millisecond, func() { f.server.SetFaults(faults{}) })
		f.wantRead(read, "second")
		f.wantRequests(counts{})

		read.Floor.Version = 1000 // It dates from before a restore of etcd.
		f.wantRead(read, "second")
		f.wantRead(read, "second")
		f.wantRequests(counts{VersionLists: 1})
	})
}

func TestReadersStopWaitingForChecksThatKeepFailing(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		f.startServing()
		f.server.SetFaults(faults{ListErr: errBusy})
		began := time.Now()
		for f.delayOf(firstOfList(1)) != "" && time.Since(began) < time.Minute {
			pass(time.Millisecond)
		}
		if waited := time.Since(began); waited < 15*time.Second || waited > 25*time.Second {
			t.Errorf("the reader was told to wait for %v", waited)
		}
	})
}

func TestAFenceIsNotPassedWhileTheServerCannotBeAsked(t *testing.T) {
	inBubble(t, func(_ *testing.T, f *fixture) {
		f.startServing()
		f.server.SetFaults(faults{ListErr: errBusy})
		f.wantRead(getA(1), "refused")
		f.server.SetFaults(faults{})
		f.wantRead(getA(1), "first")
	})
}

func TestTheLatestFenceNeverGoesBack(t *testing.T) {
	var latest mirror.LatestFence
	var hearers sync.WaitGroup
	for count := range uint64(100) {
		hearers.Go(func() { latest.Hear(fence(99 - count)) })
	}
	hearers.Wait()
	if got := latest.Get(); got != fence(99) {
		t.Errorf("got %+v", got)
	}
}
