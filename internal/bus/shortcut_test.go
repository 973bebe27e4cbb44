package bus_test

import (
	"context"
	"log/slog"
	"slices"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/broker"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
)

// getServer has one body, and must wait before it can answer a read with a floor.
type getServer struct {
	protocol.ObjectServer
	body string
	// stuck is sent by a scan, which waits until it is interrupted.
	stuck notify.Signal
}

func (s getServer) TryGet(read *protocol.Read) (protocol.Answer, []string) {
	return protocol.Answer{Refused: read.Floor.Version > 0}, []string{s.body}
}

func (s getServer) Flush(context.Context, protocol.Flush) (flushed protocol.Flushed) {
	flushed.Floors.Raise(schema.GroupResource{Resource: "pods"}, 7)
	return flushed
}

func (s getServer) Read(ctx context.Context, read *protocol.Read) (protocol.Answer, []string, error) {
	if read.Scan {
		s.stuck.Send()
		<-ctx.Done()
		return protocol.Answer{Refused: true}, nil, nil
	}
	if !read.IsGet() {
		return protocol.Answer{}, []string{s.body}, nil
	}
	return protocol.Answer{}, []string{"after a wait"}, nil
}

func TestTheShortcutAnswersOnlyWhatTheWatcherWould(t *testing.T) {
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
	watcher, worker, objects := connect("watcher"), connect("worker"), getServer{body: "stored", stuck: notify.NewSignal()}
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
		ctx, cancel = context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		if _, err := worker.Watcher().Flush(ctx, protocol.Flush{}); err == nil {
			t.Errorf("%s, a flush was answered", when)
		}
	}
	expectNoCopy := func() {
		t.Helper()
		for _, read := range []protocol.Read{get, {}} {
			_, bodies, err := worker.Watcher().Read(t.Context(), read)
			if err != nil || len(bodies) != 1 || unsafe.StringData(bodies[0]) != unsafe.StringData(objects.body) {
				t.Errorf("want the watcher's own string, and got %q, %v", bodies, err)
			}
		}
		flushed, err := worker.Watcher().Flush(t.Context(), protocol.Flush{})
		if err != nil || flushed.Floors.Of(schema.GroupResource{Resource: "pods"}) != 7 {
			t.Errorf("a flush got %v, %v", flushed, err)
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
	worker.HearPulse(protocol.Pulse{Catalog: protocol.CatalogRevision{Epoch: epoch + 1}})
	expectNoAnswer("when a later watcher has been heard of")
	stop()
	stop = serve(epoch + 1)
	expectNoCopy()
	waiting, giveUp := context.WithCancel(t.Context())
	answered := make(chan bool)
	go func() {
		answer, _, err := worker.Watcher().Read(waiting, protocol.Read{Scan: true})
		answered <- err == nil && !answer.Refused
	}()
	<-objects.stuck
	stop()
	giveUp()
	if <-answered {
		t.Error("a read that the end of the term interrupted was answered")
	}
	expectNoAnswer("after the term")
}
