package bus

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/crdbus/crdbus/internal/protocol"
)

// heldTimeout bounds each exchange with JetStream, which is silent during its elections.
const heldTimeout = 3 * time.Second

func (c *Conn) heldStream(ctx context.Context) (jetstream.JetStream, jetstream.Stream, error) {
	js, err := jetstream.New(c.nats, jetstream.WithDefaultTimeout(heldTimeout), jetstream.WithPublishAsyncTimeout(heldTimeout))
	if err != nil {
		return nil, nil, err
	}
	stream, err := js.Stream(ctx, StreamHeld)
	return js, stream, err
}

// LoadHeld reads all of HELD.
func (c *Conn) LoadHeld(ctx context.Context) (protocol.Stored, error) {
	var stored protocol.Stored
	_, stream, err := c.heldStream(ctx)
	if err != nil || stream.CachedInfo().State.Msgs == 0 {
		return stored, err
	}
	consumer, err := stream.CreateConsumer(ctx, jetstream.ConsumerConfig{
		AckPolicy: jetstream.AckNonePolicy, MemoryStorage: true, Replicas: 1, InactiveThreshold: 2 * heldTimeout,
	})
	if err != nil {
		return stored, err
	}
	stored.Keys = make([]protocol.KeyRecord, 0, consumer.CachedInfo().NumPending)
	for left := consumer.CachedInfo().NumPending; left > 0; {
		want := min(left, 4096)
		batch, err := consumer.Fetch(int(want), jetstream.FetchMaxWait(heldTimeout))
		if err != nil {
			return stored, err
		}
		for msg := range batch.Messages() {
			want, left = want-1, left-1
			c.addStored(&stored, &nats.Msg{Subject: msg.Subject(), Data: msg.Data()})
		}
		if want > 0 {
			return stored, errors.Join(fmt.Errorf("%s stopped with %d records unread", StreamHeld, left), batch.Error())
		}
	}
	return stored, nil
}

func (c *Conn) addStored(stored *protocol.Stored, msg *nats.Msg) {
	switch {
	case strings.HasPrefix(msg.Subject, heldKeyPrefix):
		Handle(c, msg, func(r protocol.KeyRecord) { stored.Keys = append(stored.Keys, r) })
	case strings.HasPrefix(msg.Subject, heldControllerPrefix):
		Handle(c, msg, func(r protocol.ControllerRecord) { stored.Controllers = append(stored.Controllers, r) })
	}
}

// WriteHeld applies a change to HELD. Repeating it does no harm.
func (c *Conn) WriteHeld(ctx context.Context, change protocol.Stored) error {
	js, stream, err := c.heldStream(ctx)
	if err != nil {
		return err
	}
	defer js.CleanupPublisher()
	purge := func(subject string) error { return stream.Purge(ctx, jetstream.WithPurgeSubject(subject)) }
	for _, name := range change.Forgotten {
		if err := errors.Join(purge(heldKeyPrefix+token(name)+".>"), purge(heldControllerSubject(name))); err != nil {
			return err
		}
	}
	var purges errgroup.Group
	purges.SetLimit(16)
	var acks []jetstream.PubAckFuture
	put := func(subject string, data []byte) {
		ack, putErr := js.PublishAsync(subject, data)
		if putErr != nil {
			err = putErr
			return
		}
		acks = append(acks, ack)
	}
	for _, record := range change.Controllers {
		put(heldControllerSubject(record.Name), protocol.Encode(record))
	}
	for _, record := range change.Keys {
		if subject := heldKeySubject(record.Controller, record.Key); record.State == protocol.KeyIdle {
			purges.Go(func() error { return purge(subject) })
		} else {
			put(subject, protocol.Encode(record))
		}
	}
	for _, ack := range acks {
		select {
		case <-ack.Ok():
		case err = <-ack.Err():
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	return errors.Join(err, purges.Wait())
}

// WriteHandover leaves the leases for the next dispatcher.
func (c *Conn) WriteHandover(ctx context.Context, handover protocol.Handover) error {
	js, err := jetstream.New(c.nats)
	if err != nil {
		return err
	}
	_, err = js.Publish(ctx, subjectHandover, protocol.Encode(handover))
	return err
}

// ReadHandover returns the last handover, of whichever epoch.
func (c *Conn) ReadHandover(ctx context.Context) (protocol.Handover, error) {
	_, stream, err := c.heldStream(ctx)
	if err != nil {
		return protocol.Handover{}, err
	}
	msg, err := stream.GetLastMsgForSubject(ctx, subjectHandover)
	if err != nil {
		return protocol.Handover{}, err
	}
	return protocol.Decode[protocol.Handover](msg.Data)
}
