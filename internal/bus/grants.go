package bus

import (
	"fmt"

	"github.com/nats-io/nats.go"
	"go.opentelemetry.io/otel/attribute"

	"github.com/crdbus/crdbus/internal/protocol"
)

// A message of grants has a reply subject that names its first token. Workers never reply, but the NATS
// server does if nobody is subscribed, which is the quickest sign that a worker has died.
const (
	undeliveredPrefix = "_INBOX.dispatcher.undelivered."
	undeliveredFormat = undeliveredPrefix + "%d.%d"
	allUndelivered    = undeliveredPrefix + "*.*"
)

// Grant sends a worker the keys of one kind or, if kind is zero, routing tasks.
func (s *DispatcherServer) Grant(worker string, kind protocol.KindID, grants protocol.Grants) {
	s.conn.publish(grantSubject(worker, kind), undeliveredSubject(grants.Tasks[0].Token), protocol.Encode(grants))
}

// Probe sends a worker a ping that it does not answer. If its connection has closed, the handler's
// Undelivered is given the message's name, in order with the worker's heartbeats.
func (s *DispatcherServer) Probe(worker string, message protocol.Token) {
	s.conn.publish(pingPrefix+token(worker), undeliveredSubject(message), nil)
}

func undeliveredSubject(message protocol.Token) string {
	return fmt.Sprintf(undeliveredFormat, message.Epoch, message.Count)
}

// GrantSpanAttributes describes a call of Grant for a trace.
func GrantSpanAttributes(worker string, kind protocol.KindID) []attribute.KeyValue {
	return SpanAttributes("send", grantSubject(worker, kind))
}

func grantSubject(worker string, kind protocol.KindID) string {
	if kind == (protocol.KindID{}) {
		return RouteSubject(worker)
	}
	return WorkSubject(kind, worker)
}

// undelivered gives the name of the message that the NATS server could not deliver.
func undelivered(msg *nats.Msg) (first protocol.Token, ok bool) {
	_, err := fmt.Sscanf(msg.Subject, undeliveredFormat, &first.Epoch, &first.Count)
	return first, err == nil && hadNoResponders(msg)
}
