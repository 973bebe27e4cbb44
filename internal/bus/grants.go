package bus

import (
	"fmt"

	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/internal/protocol"
)

// AllUndelivered is where the server tells a dispatcher that nobody was subscribed to its grants.
const AllUndelivered = undeliveredPrefix + "*.*"

const (
	undeliveredPrefix = "_INBOX.dispatcher.undelivered."
	undeliveredFormat = undeliveredPrefix + "%d.%d"
)

// Grant sends grants. Workers never reply, but the server does if the worker is gone.
func (c *Conn) Grant(subject string, grants protocol.Grants) {
	first := grants.Tasks[0].Token
	c.publish(subject, fmt.Sprintf(undeliveredFormat, first.Epoch, first.Count), protocol.Encode(grants))
}

// Undelivered gives the first token of the grants that a message on AllUndelivered is about.
func Undelivered(msg *nats.Msg) (first protocol.Token, ok bool) {
	const noResponders = "503"
	_, err := fmt.Sscanf(msg.Subject, undeliveredFormat, &first.Epoch, &first.Count)
	return first, err == nil && msg.Header.Get("Status") == noResponders
}
