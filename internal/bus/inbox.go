package bus

import (
	"errors"
	"slices"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/internal/protocol"
)

// subscribeTimeout bounds the wait for the server to confirm a worker's subscriptions. Heartbeats
// pause for that long, so it must be well below the shortest lease, which is one second.
const subscribeTimeout = 500 * time.Millisecond

// WorkerHandlers take what a worker is sent without having asked. None may block for long. Grants
// may be called from several goroutines at once.
type WorkerHandlers struct {
	Grants func(protocol.Grants)
	// Hello says that a dispatcher has started to lead, or has reconnected.
	Hello func(protocol.Hello)
	Kind  func(protocol.KindEvent)
	Pulse func(protocol.Pulse)
}

// WorkerInbox is one worker's subscriptions, which last until the connection is closed. It is not
// safe for concurrent use.
type WorkerInbox struct {
	conn   *Conn
	worker string
	grants func(protocol.Grants, *nats.Msg)
	byKind map[protocol.KindID]*nats.Subscription
}

// OpenWorkerInbox subscribes a worker to its routing tasks, to pings, and to the other roles' broadcasts.
func (c *Conn) OpenWorkerInbox(worker string, handlers WorkerHandlers) (*WorkerInbox, error) {
	inbox := &WorkerInbox{
		conn: c, worker: worker, byKind: map[protocol.KindID]*nats.Subscription{},
		grants: func(grants protocol.Grants, _ *nats.Msg) { handlers.Grants(grants) },
	}
	_, routeErr := Subscribe(c, RouteSubject(worker), inbox.grants)
	_, helloErr := Subscribe(c, SubjectHello, func(hello protocol.Hello, _ *nats.Msg) {
		c.HearHello()
		handlers.Hello(hello)
	})
	_, kindsErr := Subscribe(c, AllKinds, func(event protocol.KindEvent, _ *nats.Msg) { handlers.Kind(event) })
	_, pulseErr := Subscribe(c, SubjectPulse, func(pulse protocol.Pulse, _ *nats.Msg) {
		c.HearPulse(pulse)
		handlers.Pulse(pulse)
	})
	return inbox, errors.Join(routeErr, helloErr, kindsErr, pulseErr, c.receiveProbes(worker), c.answerRollCalls(worker))
}

// Subscribe makes these the kinds whose keys can reach the worker. Grants of other kinds that have
// arrived already are still handled.
func (i *WorkerInbox) Subscribe(kinds []protocol.KindID) error {
	for _, kind := range kinds {
		if i.byKind[kind] != nil {
			continue
		}
		sub, err := Subscribe(i.conn, WorkSubject(kind, i.worker), i.grants)
		if err != nil {
			return err
		}
		i.byKind[kind] = sub
	}
	for kind, sub := range i.byKind {
		if !slices.Contains(kinds, kind) {
			_ = sub.Drain() // It fails only when the connection is closed.
			delete(i.byKind, kind)
		}
	}
	// If the connection is down, the client restores the subscriptions before it sends anything else.
	_ = i.conn.Flush(subscribeTimeout)
	return nil
}

// Changed is closed when the connection next goes down or comes up.
func (i *WorkerInbox) Changed() <-chan struct{} { return i.conn.Changed() }
