package bus

import (
	"context"
	"crypto/rand"
	"errors"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
)

const (
	// subjectRollCall pings every worker. No worker's name gives this token.
	subjectRollCall = pingPrefix + "~all"
	// subjectFindDispatcher is answered by the leading dispatcher.
	subjectFindDispatcher = "crdbus.dispatcher.find"

	// peerTimeout is how long the other roles have to answer either.
	peerTimeout = time.Second
	// peerInterval is the time between a role's checks that it is not alone.
	peerInterval = time.Second
	// A role moves to another node after so many checks have found it alone. A dispatcher goes first,
	// since the others are looking for it.
	dispatcherChecks, otherChecks = 3, 6
	// Each move that finds nobody doubles the checks before the next, up to mostChecks, because the
	// other roles may simply not be running.
	mostChecks = 120
)

// callRoll returns nil as soon as the workers that have answered are enough.
func (c *Conn) callRoll(ctx context.Context, workers protocol.Tally) error {
	if workers.Enough() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, peerTimeout)
	defer cancel()
	answers, err := c.nats.SubscribeSync(pongPrefix + rand.Text())
	if err != nil {
		return err
	}
	defer func() { _ = answers.Unsubscribe() }() // It fails only when the connection is closed.
	if err := c.nats.PublishRequest(subjectRollCall, answers.Subject, nil); err != nil {
		return err
	}
	for !workers.Enough() {
		answer, err := answers.NextMsgWithContext(ctx)
		if err != nil {
			return err
		}
		workers.Count(string(answer.Data))
	}
	return nil
}

// answerRollCalls lasts until the connection is closed.
func (c *Conn) answerRollCalls(worker string) error {
	_, err := c.nats.Subscribe(subjectRollCall, func(call *nats.Msg) {
		if strings.HasPrefix(call.Reply, pongPrefix) {
			c.publish(call.Reply, "", []byte(worker))
		}
	})
	return err
}

func (c *Conn) findDispatcher(ctx context.Context) error {
	_, err := Request[protocol.None](ctx, c, subjectFindDispatcher, protocol.None{}, peerTimeout)
	return err
}

// SeekPeers moves the connection to another node of a NATS cluster whenever it finds itself alone,
// because its node may be cut off from the rest. It returns when ctx ends.
func (c *Conn) SeekPeers(ctx context.Context) {
	firstChecks := otherChecks
	if c.role == "dispatcher" {
		firstChecks = dispatcherChecks
	}
	checks, patience := 0, firstChecks
	for retry.Sleep(ctx, peerInterval) {
		if !c.alone(ctx) {
			checks, patience = 0, firstChecks
			continue
		}
		if checks++; checks < patience {
			continue
		}
		c.log.Info("this NATS node leads to no other role; trying another", "node", c.nats.ConnectedServerName())
		_ = c.nats.ForceReconnect() // It fails only when the connection is closed.
		checks, patience = 0, min(2*patience, mostChecks)
	}
}

// alone reports whether a node of a cluster has no worker for a dispatcher, or no leading dispatcher for
// another role. Silence does not count, since moving away from a role that has only paused gains nothing.
func (c *Conn) alone(ctx context.Context) bool {
	if c.nats.ConnectedClusterName() == "" {
		return false
	}
	if c.role == "dispatcher" {
		return errors.Is(c.callRoll(ctx, new(anyWorker)), nats.ErrNoResponders)
	}
	return errors.Is(c.findDispatcher(ctx), nats.ErrNoResponders)
}

// anyWorker is a tally for which one worker is enough.
type anyWorker bool

func (a *anyWorker) Count(string) { *a = true }
func (a *anyWorker) Enough() bool { return bool(*a) }
