package bus_test

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/crdbus/crdbus/internal/broker"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/protocol"
)

const epoch = 7

// listServer answers Lists with a function. It has none of the other methods.
type listServer struct {
	protocol.ObjectServer
	list func(context.Context) []string
}

func (s listServer) Read(ctx context.Context, _ *protocol.Read) (protocol.Answer, []string, error) {
	return protocol.Answer{}, s.list(ctx), nil
}

// serveLists connects to a new NATS server and serves the watcher's subjects there. It fails the
// test if a goroutine outlives the connection.
func serveLists(t *testing.T, leading func() bool, list func(context.Context) []string) (_ *bus.Conn, stop func()) {
	t.Helper()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	before := goleak.IgnoreCurrent()
	t.Cleanup(func() { goleak.VerifyNone(t, before) })
	quiet := slog.New(slog.DiscardHandler)
	server, err := broker.Start(broker.Options{StoreDir: t.TempDir(), Logger: quiet})
	must(err)
	t.Cleanup(server.Close)
	conn, err := bus.Connect(bus.Options{URL: server.URL(), Role: "watcher", NATS: server.ClientOptions(), Logger: quiet})
	must(err)
	t.Cleanup(conn.Close)
	must(conn.Verify(t.Context()))
	stop, err = conn.ServeWatcher(t.Context(), epoch, leading, nil, listServer{list: list})
	must(err)
	t.Cleanup(stop)
	return conn, stop
}

func always() bool { return true }

func TestALongAnswerArrivesWhole(t *testing.T) {
	want := []string{strings.Repeat("a", 3<<20), "", "b"}
	conn, _ := serveLists(t, always, func(context.Context) []string { return want })
	if _, got, err := conn.Watcher().Read(t.Context(), protocol.Read{}); err != nil || !slices.Equal(got, want) {
		t.Errorf("got %d bodies, %v", len(got), err)
	}
}

func TestAnAnswerIsDroppedIfTheTermEndedWhileItWasWorkedOut(t *testing.T) {
	var ended atomic.Bool
	ctx, giveUp := context.WithCancel(t.Context())
	defer giveUp()
	conn, _ := serveLists(t, func() bool { return !ended.Load() }, func(context.Context) []string {
		ended.Store(true)
		time.AfterFunc(200*time.Millisecond, giveUp)
		return nil
	})
	if _, _, err := conn.Watcher().Read(ctx, protocol.Read{}); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want no answer", err)
	}
}

func TestStopInterruptsARequestAndWaitsForIt(t *testing.T) {
	began := make(chan struct{})
	var finished atomic.Bool
	conn, stop := serveLists(t, always, func(ctx context.Context) []string {
		close(began)
		<-ctx.Done()
		finished.Store(true)
		return nil
	})
	bus.Publish(conn, bus.SubjectRead, protocol.Read{})
	<-began
	stop()
	if !finished.Load() {
		t.Error("stop returned before the request had ended")
	}
}
