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
	first := grants.Tasks[0].Token
	s.conn.publish(grantSubject(worker, kind), fmt.Sprintf(undeliveredFormat, first.Epoch, first.Count), protocol.Encode(grants))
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

// undelivered gives the first token of the grants that the NATS server could not deliver.
func undelivered(msg *nats.Msg) (first protocol.Token, ok bool) {
	const noResponders = "503"
	_, err := fmt.Sscanf(msg.Subject, undeliveredFormat, &first.Epoch, &first.Count)
	return first, err == nil && msg.Header.Get("Status") == noResponders
}
