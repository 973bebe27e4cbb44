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

// LoadCheckpoints reads the controllers and their checkpoints, in time that does not grow with the keys'
// records. It leaves out a checkpoint that is damaged.
func (c *Conn) LoadCheckpoints(ctx context.Context) (stored protocol.Stored, _ error) {
	_, stream, err := c.heldStream(ctx)
	if err != nil {
		return stored, err
	}
	var checkpoints []storedCheckpoint
	err = readHeld(ctx, stream, []string{heldControllerPrefix + ">", heldCheckpointPrefix + ">"}, func(msg *nats.Msg) {
		if strings.HasPrefix(msg.Subject, heldCheckpointPrefix) {
			Handle(c, msg, func(checkpoint storedCheckpoint) { checkpoints = append(checkpoints, checkpoint) })
		} else {
			c.addStored(&stored, msg)
		}
	})
	if err != nil {
		return stored, err
	}
	for i := range checkpoints {
		switch err := readOwed(ctx, stream, &checkpoints[i]); {
		case errors.Is(err, protocol.ErrMalformed):
			c.log.Warn("a checkpoint is damaged, so its controller is resynced", "controller", checkpoints[i].Controller, "error", err)
		case err != nil:
			return stored, err
		default:
			stored.Checkpoints = append(stored.Checkpoints, checkpoints[i].Checkpoint)
		}
	}
	return stored, nil
}

// LoadHeld reads the records of all controllers and keys.
func (c *Conn) LoadHeld(ctx context.Context) (stored protocol.Stored, _ error) {
	_, stream, err := c.heldStream(ctx)
	if err != nil {
		return stored, err
	}
	stored.Keys = make([]protocol.KeyRecord, 0, stream.CachedInfo().State.Msgs)
	err = readHeld(ctx, stream, []string{heldControllerPrefix + ">", heldKeyPrefix + ">"}, func(msg *nats.Msg) { c.addStored(&stored, msg) })
	return stored, err
}

// readHeld passes each message that matches one of the filters to handle.
func readHeld(ctx context.Context, stream jetstream.Stream, filters []string, handle func(*nats.Msg)) error {
	if stream.CachedInfo().State.Msgs == 0 {
		return nil
	}
	consumer, err := stream.CreateConsumer(ctx, jetstream.ConsumerConfig{
		FilterSubjects: filters, AckPolicy: jetstream.AckNonePolicy, MemoryStorage: true, Replicas: 1, InactiveThreshold: 2 * heldTimeout,
	})
	if err != nil {
		return err
	}
	for left := consumer.CachedInfo().NumPending; left > 0; {
		want := min(left, 4096)
		batch, err := consumer.Fetch(int(want), jetstream.FetchMaxWait(heldTimeout))
		if err != nil {
			return err
		}
		for msg := range batch.Messages() {
			want, left = want-1, left-1
			handle(&nats.Msg{Subject: msg.Subject(), Data: msg.Data()})
		}
		if want > 0 {
			return errors.Join(fmt.Errorf("%s stopped with %d records unread", StreamHeld, left), batch.Error())
		}
	}
	return nil
}

func (c *Conn) addStored(stored *protocol.Stored, msg *nats.Msg) {
	if strings.HasPrefix(msg.Subject, heldKeyPrefix) {
		Handle(c, msg, func(r protocol.KeyRecord) { stored.Keys = append(stored.Keys, r) })
	} else {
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
		for _, subject := range []string{heldCheckpointSubject(name), heldOwedSubjects(name), heldKeyPrefix + token(name) + ".>", heldControllerSubject(name)} {
			if err := purge(subject); err != nil {
				return err
			}
		}
	}
	var purges errgroup.Group
	purges.SetLimit(16)
	var acks []jetstream.PubAckFuture
	put := func(controller, subject string, data []byte) {
		switch ack, putErr := js.PublishAsync(subject, data); {
		case errors.Is(putErr, nats.ErrMaxPayload):
			// Trying again would not make it fit. Without its own record, the controller gets a resync from the next leader.
			c.log.Warn("a record is too large for the bus, and is not stored", "subject", subject)
			purges.Go(func() error { return purge(heldControllerSubject(controller)) })
		case putErr != nil:
			err = putErr
		default:
			acks = append(acks, ack)
		}
	}
	for _, record := range change.Controllers {
		put(record.Name, heldControllerSubject(record.Name), protocol.Encode(record))
	}
	for _, record := range change.Keys {
		if subject := heldKeySubject(record.Controller, record.Key); record.Blank() {
			purges.Go(func() error { return purge(subject) })
		} else {
			put(record.Controller, subject, protocol.Encode(record))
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
	if err := errors.Join(err, purges.Wait()); err != nil {
		return err
	}
	// The checkpoints rely on the records, so they go only once those are stored.
	var writes errgroup.Group
	writes.SetLimit(16)
	for i := range change.Checkpoints {
		writes.Go(func() error { return writeCheckpoint(ctx, js, stream, &change.Checkpoints[i]) })
	}
	return writes.Wait()
}
