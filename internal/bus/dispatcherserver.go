package bus

import (
	"context"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	// Events beyond feedCapacity are dropped, which the dispatcher notices as a gap. Requests have an
	// inbox of their own, so that a flood of events costs no worker its lease.
	feedCapacity    = 1 << 15
	requestCapacity = 1 << 13
	eventsPerTurn   = 256
)

// DispatcherHandler is what a leading dispatcher does with each message that it receives.
type DispatcherHandler interface {
	// These come from the watcher, in the order that it sent them.
	Event(protocol.Event)
	KindChanged(protocol.KindEvent)
	Pulse(protocol.Pulse)

	// Leading is asked after a request has arrived, and the request is dropped unless it holds. A lease
	// that a reply renews therefore runs out before the next leader has stopped waiting for it.
	Leading() bool
	Heartbeat(protocol.Heartbeat) protocol.HeartbeatReply
	Report(protocol.Reports) protocol.Verdict
	Wake(protocol.Wakes) protocol.Verdict
	Forget(protocol.Forget) protocol.Forgotten
	Status(protocol.None) protocol.Status
	Explain(protocol.Explain) protocol.Explanation

	// Undelivered says that a probe, or a message of grants named by its first token, had no subscriber.
	Undelivered(message protocol.Token)
}

// DispatcherServer receives a dispatcher's messages. It has no goroutine: its handler is called only
// from Turn, one message at a time.
type DispatcherServer struct {
	conn           *Conn
	epoch          uint64
	partial        partialHeartbeats
	handler        DispatcherHandler
	feed, requests chan *nats.Msg
	stopFeed       func()
	stopRequests   func()
}

// ServeDispatcher subscribes to the feed and to the dispatcher's subjects, until Close.
func (c *Conn) ServeDispatcher(epoch uint64, handler DispatcherHandler) (_ *DispatcherServer, err error) {
	s := &DispatcherServer{
		conn: c, epoch: epoch, partial: partialHeartbeats{}, handler: handler,
		feed: make(chan *nats.Msg, feedCapacity), requests: make(chan *nats.Msg, requestCapacity),
	}
	s.stopFeed, err = c.subscribeAll(s.feed, AllEvents, AllKinds, SubjectPulse)
	if err != nil {
		return nil, err
	}
	s.stopRequests, err = c.subscribeAll(s.requests, AllToDispatcher, AllInspection, allUndelivered)
	if err != nil {
		s.stopFeed()
		return nil, err
	}
	return s, nil
}

// Close ends the subscriptions, so that a worker's next request finds at once that nobody leads.
func (s *DispatcherServer) Close() {
	s.stopRequests()
	s.stopFeed()
}

// Turn waits for a message, a function to call or the alarm, and deals with it. It then handles a
// bounded number of the events that are waiting, and all of the requests. It reports false if ctx ended.
func (s *DispatcherServer) Turn(ctx context.Context, calls <-chan func(), alarm <-chan time.Time) bool {
	select {
	case msg := <-s.requests:
		s.handleRequest(msg)
	case msg := <-s.feed:
		s.handleFeed(msg)
	case call := <-calls:
		call()
	case <-alarm:
	case <-ctx.Done():
		return false
	}
	// The requests are counted first, so that the turn includes the events that came before them. The event
	// of a key's own write would otherwise run it once more than it needs.
	requests := len(s.requests)
	for range min(len(s.feed), eventsPerTurn) {
		s.handleFeed(<-s.feed)
	}
	for range requests {
		s.handleRequest(<-s.requests)
	}
	return true
}

func (s *DispatcherServer) handleFeed(msg *nats.Msg) {
	switch {
	case IsObjectEvent(msg.Subject):
		Handle(s.conn, msg, s.handler.Event)
	case IsKindRecord(msg.Subject):
		Handle(s.conn, msg, s.handler.KindChanged)
	case msg.Subject == SubjectPulse:
		Handle(s.conn, msg, func(pulse protocol.Pulse) {
			s.conn.HearPulse(pulse)
			s.handler.Pulse(pulse)
		})
	}
}

func (s *DispatcherServer) handleRequest(msg *nats.Msg) {
	switch msg.Subject {
	case SubjectReports:
		answerIfLeading(s, msg, s.handler.Report)
	case SubjectHeartbeat:
		s.answerHeartbeat(msg)
	case subjectHeartbeatPart:
		Handle(s.conn, msg, func(part heartbeatPart) {
			if whole, complete := s.partial.add(part, msg); complete {
				s.answerHeartbeat(whole)
			}
		})
	case SubjectWake:
		answerIfLeading(s, msg, s.handler.Wake)
	case SubjectForget:
		answerIfLeading(s, msg, s.handler.Forget)
	case subjectFindDispatcher:
		answerIfLeading(s, msg, func(protocol.None) protocol.None { return protocol.None{} })
	case SubjectStatus:
		answerIfLeading(s, msg, s.handler.Status)
	case SubjectExplain:
		answerIfLeading(s, msg, s.handler.Explain)
	default:
		if message, ok := undelivered(msg); ok {
			s.handler.Undelivered(message)
		}
	}
}

// answerHeartbeat leaves alone a worker that follows a later leader. It takes only the first reply, which
// must be that leader's.
func (s *DispatcherServer) answerHeartbeat(msg *nats.Msg) {
	Handle(s.conn, msg, func(heartbeat protocol.Heartbeat) {
		if heartbeat.Epoch <= s.epoch && s.handler.Leading() {
			Respond(s.conn, msg, s.handler.Heartbeat(heartbeat))
		}
	})
}

func answerIfLeading[Req, Reply any](s *DispatcherServer, msg *nats.Msg, handle func(Req) Reply) {
	if s.handler.Leading() {
		Handle(s.conn, msg, func(request Req) { Respond(s.conn, msg, handle(request)) })
	}
}

// Hello asks every worker for a heartbeat with all its controllers in it.
func (s *DispatcherServer) Hello() { Publish(s.conn, SubjectHello, protocol.Hello{Epoch: s.epoch}) }

// Demand tells the watcher which kinds to watch. Its pulse shows whether the message arrived.
func (s *DispatcherServer) Demand(demand protocol.Demand) { Publish(s.conn, SubjectDemand, demand) }
