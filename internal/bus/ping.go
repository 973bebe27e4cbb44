package bus

import (
	"context"
	"crypto/rand"
	"errors"
	"strings"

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

// ErrNotConnected says that NATS knows of no connection from a worker. The worker has died, is
// reconnecting, or is on the other side of a split bus.
var ErrNotConnected = errors.New("the worker is not connected to NATS")

// PingWorker is for dispatchers, and returns nil if the worker answers. It fails at once with
// ErrNotConnected, or with ctx's error if the worker is connected but silent. Any other error means
// that the question could not be sent.
func (c *Conn) PingWorker(ctx context.Context, worker string) error {
	pong, err := c.nats.SubscribeSync(pongPrefix + rand.Text())
	if err != nil {
		return err
	}
	defer func() { _ = pong.Unsubscribe() }() // It fails only when the connection is closed.
	if err := c.nats.PublishRequest(pingPrefix+token(worker), pong.Subject, nil); err != nil {
		return err
	}
	_, err = pong.NextMsgWithContext(ctx)
	if errors.Is(err, nats.ErrNoResponders) {
		return ErrNotConnected
	}
	return err
}

// answerPings lasts until the connection is closed.
func (c *Conn) answerPings(worker string) error {
	_, err := c.nats.Subscribe(pingPrefix+token(worker), func(ping *nats.Msg) {
		if strings.HasPrefix(ping.Reply, pongPrefix) {
			_ = ping.Respond(nil) // The asker takes a lost answer for silence.
		}
	})
	return err
}
