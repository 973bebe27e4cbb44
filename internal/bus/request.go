package bus

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"
	"unsafe"

	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	// moreHeader names the subject that gives a reply's next chunk.
	moreHeader = "Crdbus-More"
	// chunkPatience is how long the rest of a long reply is kept for its reader.
	chunkPatience = 10 * time.Second
	maxChunk      = 512 << 10
)

// replyBuffers spares each reply a buffer of its own, which would be most of a watcher's garbage.
var replyBuffers = sync.Pool{New: func() any { return new([]byte) }}

// Request asks once, and gives up when ctx ends, a message takes longer than timeout, or it is
// interrupted.
func Request[Reply, Req any](ctx context.Context, c *Conn, subject string, req Req, timeout time.Duration) (Reply, error) {
	reply, _, err := requestBodies[Reply](ctx, c, subject, req, timeout)
	return reply, err
}

// requestBodies is Request for replies that objects follow.
func requestBodies[Reply, Req any](ctx context.Context, c *Conn, subject string, req Req, timeout time.Duration) (reply Reply, bodies []string, err error) {
	data, err := c.collect(ctx, subject, protocol.Encode(req), timeout)
	if err != nil {
		return reply, nil, fmt.Errorf("request to %s: %w", subject, err)
	}
	head, bodies, err := splitBodies(data)
	if err == nil {
		reply, err = protocol.Decode[Reply](head)
	}
	if err != nil {
		c.Drop(err)
	}
	return reply, bodies, err
}

// collect sends a request, and fetches every chunk of its reply.
func (c *Conn) collect(ctx context.Context, subject string, request []byte, timeout time.Duration) ([]byte, error) {
	ctx, interrupt := context.WithCancelCause(ctx)
	defer interrupt(nil)
	stopListening := c.interrupterOf(subject).onInterrupt(func() { interrupt(protocol.ErrInterrupted) })
	defer stopListening()
	var data []byte
	for {
		askCtx, cancel := context.WithTimeout(ctx, timeout)
		msg, err := c.nats.RequestWithContext(askCtx, subject, request)
		cancel()
		if err != nil && errors.Is(context.Cause(ctx), protocol.ErrInterrupted) {
			return nil, protocol.ErrInterrupted
		}
		if err != nil {
			return nil, err
		}
		if msg.Header.Get(supersededHeader) != "" {
			return nil, protocol.ErrInterrupted
		}
		if data == nil {
			data = msg.Data
		} else {
			data = append(data, msg.Data...)
		}
		subject = msg.Header.Get(moreHeader)
		if !strings.HasPrefix(subject, morePrefix) {
			return data, nil
		}
		request = nil
	}
}

// Respond answers a request, and never waits for the asker. A reply that is lost shows as a time-out
// on the asker's side, so there is no error to return.
//
// A long reply goes in chunks that the asker fetches one by one. It is thus one snapshot however
// long it is, and cannot overrun a slow reader.
func Respond[Reply any](c *Conn, request *nats.Msg, reply Reply, bodies ...string) {
	if !c.mayAnswer(request) {
		return
	}
	buffer := replyBuffers.Get().(*[]byte)
	chunks := &chunker{pending: append(append((*buffer)[:0], protocol.Encode(reply)...), '\n'), bodies: bodies, size: maxChunk}
	if limit := int(c.nats.MaxPayload()); limit > 0 {
		chunks.size = min(maxChunk, limit/2)
	}
	first, last := chunks.next()
	if last {
		_ = request.Respond(first) // It has copied or sent the bytes when it returns.
		*buffer = first
		replyBuffers.Put(buffer)
		return
	}
	c.longReplies.start(func() { c.sendChunks(request, first, chunks) })
}

// sendChunks answers request with chunk, and then each request for more with the next of rest.
func (c *Conn) sendChunks(request *nats.Msg, chunk []byte, rest *chunker) {
	more, err := c.nats.SubscribeSync(morePrefix + rand.Text())
	if err != nil {
		return
	}
	defer func() { _ = more.Unsubscribe() }()
	header := nats.Header{moreHeader: {more.Subject}}
	for last := false; !last; {
		if err := request.RespondMsg(&nats.Msg{Data: chunk, Header: header}); err != nil {
			return
		}
		chunk, last = rest.next()
		request, err = more.NextMsg(chunkPatience)
		if err != nil || !c.mayAnswer(request) {
			return
		}
	}
	_ = request.Respond(chunk)
}

// mayAnswer refuses to reply on one of crdbus's or NATS's own subjects. NATS does not check a reply
// subject against the asker's permissions, so the asker could otherwise publish with this role's.
func (c *Conn) mayAnswer(request *nats.Msg) bool {
	if strings.HasPrefix(request.Reply, "crdbus.") || strings.HasPrefix(request.Reply, "$") {
		c.Drop(fmt.Errorf("%w: %q is not a subject for replies", protocol.ErrMalformed, request.Reply))
		return false
	}
	return request.Reply != ""
}

// chunker cuts a reply into chunks. It puts each body's length before it only when that body's turn
// comes, so that a long reply is never copied whole.
type chunker struct {
	pending []byte
	bodies  []string
	size    int
}

func (c *chunker) next() (chunk []byte, last bool) {
	for len(c.pending) < c.size && len(c.bodies) > 0 {
		c.pending = binary.AppendUvarint(c.pending, uint64(len(c.bodies[0])))
		c.pending = append(c.pending, c.bodies[0]...)
		c.bodies = c.bodies[1:]
	}
	n := min(c.size, len(c.pending))
	chunk, c.pending = c.pending[:n], c.pending[n:]
	return chunk, len(c.pending) == 0 && len(c.bodies) == 0
}

// splitBodies separates a reply's JSON line from the length-prefixed bodies after it. The
// bodies share data's memory, so data must not change afterwards.
func splitBodies(data []byte) (head []byte, bodies []string, err error) {
	head, rest, _ := bytes.Cut(data, []byte{'\n'})
	for len(rest) > 0 {
		size, n := binary.Uvarint(rest)
		if n <= 0 || size > uint64(len(rest)-n) {
			return nil, nil, fmt.Errorf("%w: a body is cut short", protocol.ErrMalformed)
		}
		rest = rest[n:]
		bodies = append(bodies, unsafe.String(unsafe.SliceData(rest), size))
		rest = rest[size:]
	}
	return head, bodies, nil
}
