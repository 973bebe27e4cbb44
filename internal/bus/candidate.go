package bus

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	// echoTimeout is how long a message to oneself may take before the connection is not trusted.
	echoTimeout = time.Second
	// candidateCapacity is room for the probes of a few standbys during a long pause.
	candidateCapacity = 1 << 10
)

// The messages that one candidate can be sent. Each is a token of the subject.
const (
	probeMessage  = "probe"
	answerMessage = "answer"
	echoMessage   = "echo"
)

// electionPrefix is the root of the subjects on which one role's candidates talk.
func electionPrefix(role string) string { return "crdbus.election." + role + "." }

type candidate struct {
	*Conn
	identity    string
	inbox       chan *nats.Msg
	unsubscribe func()

	echoesSent, lastEcho atomic.Uint64
	echoed               notify.Broadcast

	mu sync.Mutex
	// probed is the token of the candidate that was probed last, and presence is the news of it.
	probed   string
	presence protocol.Presence
}

// JoinElection subscribes a candidate of the connection's role. A call of its Serve must follow.
func (c *Conn) JoinElection(identity string) (_ protocol.Candidate, err error) {
	joined := &candidate{Conn: c, identity: identity, inbox: make(chan *nats.Msg, candidateCapacity)}
	joined.unsubscribe, err = c.subscribeAll(joined.inbox, joined.address(identity)+">", joined.announcements())
	if err != nil {
		return nil, err
	}
	return joined, nil
}

func (c *candidate) address(identity string) string {
	return electionPrefix(c.role) + token(identity) + "."
}

func (c *candidate) announcements() string { return electionPrefix(c.role) + "all" }

func (c *candidate) Serve(ctx context.Context, hear func(protocol.Announcement)) {
	defer c.unsubscribe()
	for {
		select {
		case msg := <-c.inbox:
			if msg.Subject == c.announcements() {
				Handle(c.Conn, msg, hear)
			} else {
				c.handle(msg)
			}
		case <-ctx.Done():
			return
		}
	}
}

func (c *candidate) handle(msg *nats.Msg) {
	message, detail, _ := strings.Cut(strings.TrimPrefix(msg.Subject, c.address(c.identity)), ".")
	switch message {
	case probeMessage:
		if strings.HasPrefix(msg.Reply, electionPrefix(c.role)) {
			c.publish(msg.Reply, "", nil)
		}
	case answerMessage:
		c.mu.Lock()
		defer c.mu.Unlock()
		if detail != c.probed {
			return
		}
		c.presence = protocol.Answered
		if hadNoResponders(msg) {
			c.presence = protocol.Disconnected
		}
	case echoMessage:
		if number, err := strconv.ParseUint(detail, 10, 64); err == nil {
			c.lastEcho.Store(number)
			c.echoed.Notify()
		}
	}
}

func (c *candidate) Announce(announcement protocol.Announcement) {
	Publish(c.Conn, c.announcements(), announcement)
}

func (c *candidate) Echo(ctx context.Context) error {
	if !c.Connected() {
		return protocol.ErrBusDown
	}
	number := c.echoesSent.Add(1)
	c.publish(fmt.Sprintf("%s%s.%d", c.address(c.identity), echoMessage, number), "", nil)
	if c.echoed.AwaitFor(ctx, echoTimeout, func() bool { return c.lastEcho.Load() == number }) {
		return nil
	}
	// NATS reports a refusal only as an error of the whole connection, which goes on working.
	if refusal := c.nats.LastError(); ctx.Err() == nil && errors.Is(refusal, nats.ErrPermissionViolation) && c.Flush(echoTimeout) == nil {
		return fmt.Errorf("%w: allow this role to publish and subscribe to %s>", protocol.ErrProbesRefused, electionPrefix(c.role))
	}
	return protocol.ErrBusDown
}

// Probe does not wait for the answer. One that comes after the echo is reported by the next call,
// however late it is. NATS's word that there is no subscriber always comes before the echo.
func (c *candidate) Probe(ctx context.Context, other string) (protocol.Presence, error) {
	c.mu.Lock()
	if c.probed != token(other) {
		c.probed, c.presence = token(other), protocol.Silent
	}
	c.mu.Unlock()

	c.publish(c.address(other)+probeMessage, c.address(c.identity)+answerMessage+"."+token(other), nil)
	err := c.Echo(ctx)

	c.mu.Lock()
	defer c.mu.Unlock()
	presence := c.presence
	c.presence = protocol.Silent
	return presence, err
}

func (c *candidate) ReachesWork(ctx context.Context, workers protocol.Tally) bool {
	if c.role == "dispatcher" {
		return c.callRoll(ctx, workers) == nil
	}
	return c.findDispatcher(ctx) == nil
}

// hadNoResponders reports whether a reply is the server's own, which says that nobody got the request.
func hadNoResponders(reply *nats.Msg) bool { return reply.Header.Get("Status") == "503" }
