package mirror_test

import (
	"sync"
	"testing"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/watcher/internal/mirror"
)

// largeKind is more objects than one version list shows.
const largeKind = 600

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
	for want, read := range map[time.Duration]protocol.Read{500 * time.Millisecond: getA(1), protocol.MaxWatcherWait: firstOfList(1)} {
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

func TestALargeQuietKindPassesAFenceThroughABookmark(t *testing.T) {
	inBubble(t, func(_ *testing.T, f *fixture) {
		f.putMany(largeKind)
		f.startServing()
		f.server.WriteOtherKind()
		f.wantRead(firstOfList(1), "first")
		f.wantRequests(counts{VersionLists: 2, Watches: 1})
	})
}

func TestWithoutBookmarksAFenceIsPassedByListingAgain(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		f.putMany(largeKind)
		f.server.SetFaults(faults{NoBookmarks: true})
		f.startServing()
		f.server.WriteOtherKind()
		f.wantRead(firstOfList(1), "refused")
		pass(4 * time.Second)
		if got := f.server.Counts(); got.Pages == 0 || !f.store.HasPassed(fence(1)) {
			t.Errorf("after %+v, the fence is passed: %v", got, f.store.HasPassed(fence(1)))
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
