package bus_test

import (
	"context"
	"log/slog"
	"slices"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/crdbus/crdbus/internal/broker"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/protocol"
)

// getServer has one body, and must wait before it can answer a read with a floor.
type getServer struct {
	protocol.ObjectServer
	body string
}

func (s getServer) TryGet(read *protocol.Read) (protocol.Answer, []string) {
	return protocol.Answer{Refused: read.Floor.Version > 0}, []string{s.body}
}

func (s getServer) Read(context.Context, *protocol.Read) (protocol.Answer, []string, error) {
	return protocol.Answer{}, []string{"after a wait"}, nil
}

func TestTheShortcutAnswersOnlyWhatTheWatcherWouldAtOnce(t *testing.T) {
	quiet := slog.New(slog.DiscardHandler)
	server, err := broker.Start(broker.Options{StoreDir: t.TempDir(), Logger: quiet})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(server.Close)
	options := append(server.ClientOptions(), bus.WithShortcut())
	connect := func(role string) *bus.Conn {
		conn, err := bus.Connect(bus.Options{URL: server.URL(), Role: role, NATS: options, Logger: quiet})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(conn.Close)
		return conn
	}
	watcher, worker, objects := connect("watcher"), connect("worker"), getServer{body: "stored"}
	var deposed atomic.Bool
	serve := func(epoch uint64) (stop func()) {
		leading := func() bool { return !deposed.Load() }
		stopServing, err := watcher.ServeWatcher(t.Context(), epoch, leading, nil, objects)
		if err != nil || watcher.Flush(time.Minute) != nil {
			t.Fatal("cannot serve: ", err)
		}
		stopShortcut := watcher.ServeShortcut(epoch, leading, objects)
		stop = func() {
			stopShortcut()
			stopServing()
		}
		t.Cleanup(stop)
		return stop
	}
	get := protocol.Read{Keys: []protocol.Key{{Name: "a"}}}
	expectNoAnswer := func(when string) {
		t.Helper()
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		if _, bodies, err := worker.Watcher().Read(ctx, get); err == nil {
			t.Errorf("%s, got %q", when, bodies)
		}
	}
	expectNoCopy := func() {
		t.Helper()
		_, bodies, err := worker.Watcher().Read(t.Context(), get)
		if err != nil || len(bodies) != 1 || unsafe.StringData(bodies[0]) != unsafe.StringData(objects.body) {
			t.Errorf("want the watcher's own string, and got %q, %v", bodies, err)
		}
	}

	expectNoAnswer("before any term")
	stop := serve(epoch)
	expectNoCopy()
	_, bodies, err := worker.Watcher().Read(t.Context(), protocol.Read{Keys: get.Keys, Floor: protocol.Floor{Version: 1}})
	if err != nil || !slices.Equal(bodies, []string{"after a wait"}) {
		t.Errorf("a read that must wait got %q, %v", bodies, err)
	}
	deposed.Store(true)
	expectNoAnswer("while the term is in doubt")
	deposed.Store(false)
	worker.HearPulse(protocol.Pulse{Catalog: protocol.Position{Epoch: epoch + 1}})
	expectNoAnswer("when a later watcher has been heard of")
	stop()
	stop = serve(epoch + 1)
	expectNoCopy()
	stop()
	expectNoAnswer("after the term")
}
