package bus

import (
	"github.com/nats-io/nats.go"
)

// Workers answer pings under a prefix of their own, so that they need no right to the rest of the
// dispatcher's inbox.
const (
	pingPrefix = "crdbus.ping."
	pongPrefix = "_INBOX.dispatcher.pong."
	allPings   = pingPrefix + "*"
	allPongs   = pongPrefix + "*"
)

// receiveProbes lasts until the connection is closed. A probe needs no answer, only a subscriber.
func (c *Conn) receiveProbes(worker string) error {
	_, err := c.nats.Subscribe(pingPrefix+token(worker), func(*nats.Msg) {})
	return err
}
