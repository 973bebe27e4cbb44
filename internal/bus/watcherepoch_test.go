package bus_test

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/crdbus/crdbus/internal/protocol"
)

// historyServer answers every request for history. It has none of the other methods.
type historyServer struct{ protocol.ObjectServer }

func (historyServer) History(context.Context, protocol.HistoryRequest) protocol.History {
	return protocol.History{Sequence: 42}
}

func TestADeposedWatcherIsNotAskedOnceItsSuccessorIsKnown(t *testing.T) {
	var asked atomic.Bool
	conn, stopDeposed := serveLists(t, always, func(context.Context) []string {
		asked.Store(true)
		return []string{"stale"}
	})
	successor := listServer{historyServer{}, func(context.Context) []string { return []string{"fresh"} }}
	stop, err := conn.ServeWatcher(t.Context(), epoch+1, always, nil, successor)
	if err != nil {
		t.Fatal(err)
	}
	defer stop()

	conn.HearPulse(protocol.Pulse{Catalog: protocol.CatalogRevision{Epoch: epoch + 1}})
	conn.HearPulse(protocol.Pulse{Catalog: protocol.CatalogRevision{Epoch: epoch}})
	for range 100 {
		if _, got, err := conn.Watcher().Read(t.Context(), protocol.Read{}); err != nil || !slices.Equal(got, []string{"fresh"}) {
			t.Fatalf("read %q, %v", got, err)
		}
		history, err := conn.Watcher().History(t.Context(), protocol.HistoryRequest{Watch: protocol.WatchID{Epoch: epoch + 1, Count: 1}})
		if err != nil || history.Sequence != 42 {
			t.Fatalf("got %+v, %v", history, err)
		}
	}
	stopDeposed()
	if asked.Load() {
		t.Error("the deposed watcher worked on a read")
	}
}

func TestARequestForAnEarlierTermsWatchIsInterruptedAndNotRefused(t *testing.T) {
	conn, _ := serveLists(t, always, nil)
	watcher, watch := conn.Watcher(), protocol.WatchID{Epoch: epoch - 1, Count: 1}
	_, keysErr := watcher.Keys(t.Context(), protocol.KeysRequest{Watch: watch})
	_, historyErr := watcher.History(t.Context(), protocol.HistoryRequest{Watch: watch})
	_, _, changesErr := watcher.Changes(t.Context(), protocol.ChangesRequest{Watch: watch})
	indexErr := watcher.PostIndex(t.Context(), protocol.IndexValues{Watch: watch})
	for i, err := range []error{keysErr, historyErr, changesErr, indexErr} {
		if !errors.Is(err, protocol.ErrInterrupted) {
			t.Errorf("request %d: got %v", i, err)
		}
	}
}
