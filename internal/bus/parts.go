package bus

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	subjectHeartbeatPart = "crdbus.dispatcher.part"
	// maxHeartbeatBytes keeps the parts of one heartbeat within what NATS holds for a busy dispatcher.
	maxHeartbeatBytes = 32 << 20
	// timePerPart is added to a long heartbeat's time-out, for sending and decoding each part.
	timePerPart = 250 * time.Millisecond
)

// heartbeatPart is a piece of a heartbeat that is too long for one message. The parts are sent in order,
// and the last is the request that the dispatcher answers.
type heartbeatPart struct {
	ID     string `json:"id"`
	Offset int    `json:"offset"`
	Data   []byte `json:"data"`
}

// sendHeartbeat is Request for a heartbeat of any size up to maxHeartbeatBytes.
func (c *Conn) sendHeartbeat(ctx context.Context, heartbeat protocol.Heartbeat, timeout time.Duration) (protocol.HeartbeatReply, error) {
	data, limit := protocol.Encode(heartbeat), int(c.nats.MaxPayload())
	if limit == 0 || len(data) <= limit {
		return Request[protocol.HeartbeatReply](ctx, c, SubjectHeartbeat, heartbeat, timeout)
	}
	if len(data) > maxHeartbeatBytes {
		return protocol.HeartbeatReply{}, fmt.Errorf("%w: they take %d MiB, and the limit is %d MiB; divide them between several workers",
			protocol.ErrTooLarge, len(data)>>20, maxHeartbeatBytes>>20)
	}
	// Encoding makes a part's data a third longer.
	part, size := heartbeatPart{ID: rand.Text()}, min(maxChunk, limit/2)
	for ; len(data)-part.Offset > size; part.Offset += size {
		part.Data = data[part.Offset : part.Offset+size]
		Publish(c, subjectHeartbeatPart, part)
		timeout += timePerPart
	}
	part.Data = data[part.Offset:]
	return Request[protocol.HeartbeatReply](ctx, c, subjectHeartbeatPart, part, timeout)
}

// partialHeartbeats has, by ID, the long heartbeats whose last part has yet to come.
type partialHeartbeats map[string]partialHeartbeat

type partialHeartbeat struct {
	data    []byte
	heardAt time.Time
}

// add gives the whole heartbeat as one message if msg is its last part. A heartbeat that has lost a part
// is dropped, and its worker sends another.
func (p partialHeartbeats) add(part heartbeatPart, msg *nats.Msg) (whole *nats.Msg, complete bool) {
	maps.DeleteFunc(p, func(_ string, partial partialHeartbeat) bool { return time.Since(partial.heardAt) > chunkPatience })
	data := p[part.ID].data
	delete(p, part.ID)
	if part.Offset != len(data) || len(data)+len(part.Data) > maxHeartbeatBytes {
		return nil, false
	}
	data = append(data, part.Data...)
	if msg.Reply == "" {
		p[part.ID] = partialHeartbeat{data: data, heardAt: time.Now()}
		return nil, false
	}
	return &nats.Msg{Subject: SubjectHeartbeat, Reply: msg.Reply, Sub: msg.Sub, Data: data}, true
}
