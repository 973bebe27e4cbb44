package bus_test

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/crdbus/crdbus/internal/broker"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/protocol"
)

// measuringDispatcher answers a heartbeat with the length of its worker's name. It has none of the other methods.
type measuringDispatcher struct{ bus.DispatcherHandler }

func (measuringDispatcher) Leading() bool { return true }

func (measuringDispatcher) Heartbeat(heartbeat protocol.Heartbeat) protocol.HeartbeatReply {
	return protocol.HeartbeatReply{Declaration: uint64(len(heartbeat.Worker))}
}

// serveHeartbeats connects to a new NATS server, and answers heartbeats there under an epoch.
func serveHeartbeats(t *testing.T, epoch uint64) protocol.Dispatcher {
	t.Helper()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	quiet := slog.New(slog.DiscardHandler)
	nats, err := broker.Start(broker.Options{StoreDir: t.TempDir(), Logger: quiet})
	must(err)
	t.Cleanup(nats.Close)
	conn, err := bus.Connect(bus.Options{URL: nats.URL(), Role: "dispatcher", NATS: nats.ClientOptions(), Logger: quiet})
	must(err)
	t.Cleanup(conn.Close)
	must(conn.Verify(t.Context()))
	server, err := conn.ServeDispatcher(epoch, measuringDispatcher{})
	must(err)
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() {
		defer server.Close()
		for open := true; open; {
			open = server.Turn(t.Context(), nil, nil)
		}
	})
	return conn.Dispatcher()
}

func TestALongHeartbeatArrivesWholeUpToTheLimit(t *testing.T) {
	dispatcher := serveHeartbeats(t, 1)
	for size, want := range map[int]error{10: nil, 1 << 20: nil, 3<<20 + 1: nil, 32 << 20: protocol.ErrTooLarge} {
		reply, err := dispatcher.Heartbeat(t.Context(), protocol.Heartbeat{Worker: strings.Repeat("w", size)}, time.Minute)
		if !errors.Is(err, want) || (err == nil && reply.Declaration != uint64(size)) {
			t.Errorf("of %d bytes, %d arrived, and the error is %v", size, reply.Declaration, err)
		}
	}
}

func TestADeposedDispatcherDoesNotAnswerItsSuccessorsWorker(t *testing.T) {
	_, err := serveHeartbeats(t, 1).Heartbeat(t.Context(), protocol.Heartbeat{Epoch: 2}, 200*time.Millisecond)
	if !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("the heartbeat ended with %v", err)
	}
}
