package buscerts_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/internal/broker"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/protocol"
)

// lastWorker is a tally for which any worker is enough.
type lastWorker struct{ name string }

func (l *lastWorker) Count(worker string) { l.name = worker }
func (l *lastWorker) Enough() bool        { return l.name != "" }

// serveCandidate returns the candidate, and a function that takes it off the bus.
func serveCandidate(t *testing.T, conn *bus.Conn, identity string) (protocol.Candidate, func()) {
	t.Helper()
	candidate, err := conn.JoinElection(identity)
	noError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	var serving sync.WaitGroup
	serving.Go(func() { candidate.Serve(ctx, func(protocol.Announcement) {}) })
	t.Cleanup(serving.Wait)
	return candidate, cancel
}

func TestPermissionsAllowElectionsAndKeepWorkersOutOfThem(t *testing.T) {
	t.Parallel()
	set := newCertificates(t)
	node, _ := startNode(t, set, broker.NodeOptions{Name: "alone"})
	connect := func(role string) *bus.Conn { return connectRole(t, node.URL(), set, role) }

	worker := connect("worker")
	_, err := worker.OpenWorkerInbox("w", bus.WorkerHandlers{})
	noError(t, err)
	dispatcher := connect("dispatcher")
	_, err = bus.Subscribe(dispatcher, bus.AllToDispatcher, func(_ protocol.None, msg *nats.Msg) { bus.Respond(dispatcher, msg, protocol.None{}) })
	noError(t, err)

	for _, role := range []string{"watcher", "dispatcher"} {
		_, leave := serveCandidate(t, connect(role), "leader")
		standby, _ := serveCandidate(t, connect(role), "standby")
		awaitPresence := func(want protocol.Presence) {
			waitFor(t, func() error {
				if got, err := standby.Probe(t.Context(), "leader"); err != nil || got != want {
					return errors.Join(err, fmt.Errorf("the leading %s's presence is %d, want %d", role, got, want))
				}
				return nil
			})
		}
		awaitPresence(protocol.Answered)
		leave()
		awaitPresence(protocol.Disconnected)
		waitFor(t, func() error {
			if !standby.ReachesWork(t.Context(), &lastWorker{}) {
				return fmt.Errorf("a standby %s reaches nobody", role)
			}
			return nil
		})

		outsider := connectPlain(t, node.URL(), set, "worker")
		noError(t, outsider.Publish("crdbus.election."+role+".all", nil))
		noError(t, outsider.FlushTimeout(nodePatience))
		if !errors.Is(outsider.LastError(), nats.ErrPermissionViolation) {
			t.Errorf("a worker may announce the epoch of a %s", role)
		}
	}
}
