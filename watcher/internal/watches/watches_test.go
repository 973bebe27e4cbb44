package watches

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/watcher/internal/mirror"
	"github.com/crdbus/crdbus/watcher/internal/mirror/mirrortest"
)

const epoch = 7

var (
	thingsV1 = protocol.KindID{Group: "g", Version: "v1", Resource: "things"}
	thingsV2 = protocol.KindID{Group: "g", Version: "v2", Resource: "things"}
)

// fixture watches both versions of things, as watches 1 and 2. Each starts with the object "a".
type fixture struct {
	*Set
	servers map[protocol.KindID]*mirrortest.Server
	// events gets each published event as "epoch watch sequence type name".
	events chan string
	// onPublish runs under the lock of the store that publishes.
	onPublish func()
}

func inBubble(t *testing.T, test func(*testing.T, *fixture)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{servers: map[protocol.KindID]*mirrortest.Server{thingsV1: {}, thingsV2: {}}, events: make(chan string, 10), onPublish: func() {}}
		publish := func(e protocol.Event) string {
			f.events <- fmt.Sprint(e.Epoch, e.Watch, e.Sequence, " ", e.Type, " ", e.Object.Name)
			f.onPublish()
			return ""
		}
		f.Set = New(Options{
			MaxKindBytes: 1 << 20,
			Source:       func(kind protocol.KindID) mirror.Source { return f.servers[kind] },
			Publisher:    func(protocol.KindID) func(protocol.Event) string { return publish },
		})
		t.Cleanup(f.Wait)
		f.SetEpoch(epoch)
		for i, kind := range []protocol.KindID{thingsV1, thingsV2} {
			f.servers[kind].Put("a", kind.Version)
			f.Start(t.Context(), Spec{Number: uint64(i + 1), Kind: protocol.Kind{KindID: kind, UID: "crd"}, Report: func(protocol.Condition) {}})
		}
		synctest.Wait()
		test(t, f)
	})
}

func (f *fixture) sequences() map[uint64]uint64 {
	sequences := f.Progress().Sequences
	return sequences
}

func getA(kind protocol.KindID) *protocol.Read {
	return &protocol.Read{Kind: kind, UID: "crd", Keys: []protocol.Key{{Name: "a"}}}
}

func watchID(number uint64) protocol.WatchID { return protocol.WatchID{Epoch: epoch, Count: number} }

func TestAReadIsAnsweredOnlyByTheWatchOfItsVersionAndCRD(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		if answer, bodies, _ := f.Read(t.Context(), getA(thingsV2)); answer.Watch != watchID(2) || len(bodies) != 1 {
			t.Errorf("got %+v with %q", answer, bodies)
		}
		otherCRD, malformed := getA(thingsV1), getA(thingsV1)
		otherCRD.UID = "another"
		malformed.Labels = "a in"
		for _, read := range []*protocol.Read{getA(protocol.KindID{Group: "g", Version: "v3", Resource: "things"}), otherCRD, malformed} {
			quick, _ := f.TryGet(read)
			slow, _, err := f.Read(t.Context(), read)
			if !quick.Refused || !slow.Refused || errors.Is(err, protocol.ErrMalformed) != (read == malformed) {
				t.Errorf("%+v gave %+v, %+v and %v", read, quick, slow, err)
			}
		}
	})
}

func TestRequestsForAnotherEpochsWatchGetNothing(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		for id, known := range map[protocol.WatchID]bool{watchID(1): true, watchID(3): false, {Epoch: epoch - 1, Count: 1}: false} {
			changes, _ := f.Changes(t.Context(), protocol.ChangesRequest{Watch: id})
			if page := f.Keys(protocol.KeysRequest{Watch: id}); page.Refused == known || changes.Expired == known {
				t.Errorf("%+v gave %+v and %+v", id, page, changes)
			}
		}
	})
}

func TestAFlushWaitsForEveryVersionOfItsResourceAndNoOther(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		f.servers[thingsV2].SetFaults(mirrortest.Faults{HoldEvents: true})
		f.servers[thingsV1].Put("a", "")
		version := f.servers[thingsV2].Put("a", "")
		flush := func(resource string, wantSeen bool, wantWait time.Duration) {
			t.Helper()
			began := time.Now()
			flushed := f.Flush(t.Context(), protocol.Flush{Marks: []protocol.Mark{{Group: "g", Resource: resource, Version: version}}})
			if seen := len(flushed.Floors) == 1 && flushed.Floors[0].Version == version; seen != wantSeen || time.Since(began) != wantWait {
				t.Errorf("%s: got %+v after %v", resource, flushed, time.Since(began))
			}
		}
		flush("unwatched", true, 0)
		flush("things", false, protocol.MaxWatcherWait)
		time.AfterFunc(time.Second, func() { f.servers[thingsV2].SetFaults(mirrortest.Faults{}) })
		flush("things", true, time.Second)
	})
}

func TestAStoppedWatchKeepsItsLastChangesForAWhile(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		f.Stop(1, true)
		if event := <-f.events; event != "7 1 1 deleted a" {
			t.Errorf("got %q", event)
		}
		f.Tidy()
		answer, _ := f.TryGet(getA(thingsV1))
		_, bodies := f.Changes(t.Context(), protocol.ChangesRequest{Watch: watchID(1)})
		if !answer.Refused || len(bodies) != 2 || !maps.Equal(f.sequences(), map[uint64]uint64{1: 1, 2: 0}) {
			t.Errorf("got %+v, the bodies %q and the sequences %v", answer, bodies, f.sequences())
		}
		if sizes := f.Sizes(); len(sizes) != 1 || sizes[0].Kind != thingsV2 || sizes[0].Objects != 1 {
			t.Errorf("got %+v", sizes)
		}

		f.servers[thingsV1].Counts()
		time.Sleep(time.Hour)
		f.Tidy()
		if numbers := slices.Collect(maps.Keys(f.sequences())); !slices.Equal(numbers, []uint64{2}) {
			t.Errorf("an hour later the watches are %v", numbers)
		}
		if requests := f.servers[thingsV1].Counts(); requests != (mirrortest.Counts{}) {
			t.Errorf("a stopped watch made %+v", requests)
		}
	})
}

func TestABusyStoreHoldsUpNoOtherKindAndNoPulse(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		release := make(chan struct{})
		defer close(release)
		f.onPublish = func() { <-release }
		f.servers[thingsV1].Put("b", "")
		<-f.events

		f.Tidy()
		busy, _ := f.TryGet(getA(thingsV1))
		other, _ := f.TryGet(getA(thingsV2))
		if !busy.Refused || other.Refused || len(f.sequences()) != 2 {
			t.Errorf("the busy kind gave %+v, and the other %+v", busy, other)
		}
	})
}
