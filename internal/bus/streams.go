package bus

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/crdbus/crdbus/internal/protocol"
)

// The streams. All are file-backed.
const (
	StreamEvents = "CRDBUS_EVENTS"
	StreamKinds  = "CRDBUS_KINDS"
	StreamHeld   = "CRDBUS_HELD"
)

const (
	// streamCheckInterval is how long a deleted stream can go unnoticed while the connection stays up.
	streamCheckInterval = 5 * time.Second
	streamRetryInterval = 500 * time.Millisecond
	streamTimeout       = 2 * time.Second
)

var streamConfigs = map[string]jetstream.StreamConfig{
	StreamEvents: {
		Description: "Kind lifecycle and object events", Subjects: []string{AllEvents},
		MaxBytes: 256 << 20, MaxAge: 24 * time.Hour,
	},
	StreamKinds: {
		Description: "The last record of each kind", Subjects: []string{AllKinds},
		MaxBytes: 32 << 20, MaxMsgsPerSubject: 1,
	},
	StreamHeld: {
		Description: "Controllers and their waiting keys", Subjects: []string{AllHeld},
		MaxBytes: 512 << 20, MaxMsgsPerSubject: 1,
	},
}

// EnsureStream creates a stream if it is missing, and returns when it was created. An existing
// stream keeps the limits that an operator gave it, and only gains replicas.
func (c *Conn) EnsureStream(ctx context.Context, name string, replicas int) (time.Time, error) {
	js, err := jetstream.New(c.nats)
	if err != nil {
		return time.Time{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, streamTimeout)
	defer cancel()
	stream, err := js.Stream(ctx, name)
	switch {
	case errors.Is(err, jetstream.ErrStreamNotFound):
		config := streamConfigs[name]
		config.Name = name
		config.Replicas = replicas
		config.Storage = jetstream.FileStorage
		stream, err = js.CreateStream(ctx, config)
	case err == nil && stream.CachedInfo().Config.Replicas < replicas:
		config := stream.CachedInfo().Config
		config.Replicas = replicas
		stream, err = js.UpdateStream(ctx, config)
	}
	if err != nil {
		return time.Time{}, fmt.Errorf("stream %s: %w", name, err)
	}
	return stream.CachedInfo().Created, nil
}

// KeepStream keeps a stream in existence until ctx ends. It calls found when it first has the
// stream, and again whenever the stream has been replaced.
func (c *Conn) KeepStream(ctx context.Context, name string, replicas int, found func()) {
	var known time.Time
	for {
		changed := c.Changed()
		wait := streamCheckInterval
		created, err := c.EnsureStream(ctx, name, replicas)
		if err != nil {
			wait = streamRetryInterval
			if ctx.Err() == nil && c.Connected() && c.throttle.Allow(name) {
				c.log.Warn("JetStream is not storing; work goes on without it", "error", err)
			}
		} else if !created.Equal(known) {
			known = created
			found()
		}
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-time.After(wait):
		}
	}
}

// RewriteKinds calls publish, which must send every kind's record, and then removes the records
// that were stored before, if publish reports that it sent them. It calls publish even if JetStream
// does not answer.
func (c *Conn) RewriteKinds(ctx context.Context, publish func() (sent bool)) error {
	js, err := jetstream.New(c.nats)
	if err != nil {
		return err
	}
	stream, err := js.Stream(ctx, StreamKinds)
	sent := publish()
	if err != nil || !sent || stream.CachedInfo().State.Msgs == 0 {
		return err
	}
	return stream.Purge(ctx, jetstream.WithPurgeSequence(stream.CachedInfo().State.LastSeq+1))
}

// FollowKindRecords calls handle with each kind record that any watcher stores, until stop is called.
func (c *Conn) FollowKindRecords(handle func(protocol.KindEvent)) (stop func(), _ error) {
	return listen(c, AllKinds, handle)
}

// FollowFeed calls handle with each stored event that matches a filter, from since until ctx ends.
func (c *Conn) FollowFeed(ctx context.Context, filters []string, since time.Time, handle func(jetstream.Msg)) error {
	js, err := jetstream.New(c.nats)
	if err != nil {
		return err
	}
	consumer, err := js.OrderedConsumer(ctx, StreamEvents, jetstream.OrderedConsumerConfig{
		FilterSubjects: filters, DeliverPolicy: jetstream.DeliverByStartTimePolicy, OptStartTime: &since,
	})
	if err != nil {
		return fmt.Errorf("read %s: %w", StreamEvents, err)
	}
	consuming, err := consumer.Consume(handle)
	if err != nil {
		return fmt.Errorf("read %s: %w", StreamEvents, err)
	}
	return c.UntilClosed(ctx, func(ctx context.Context) error {
		<-ctx.Done()
		consuming.Stop()
		<-consuming.Closed()
		return nil
	})
}
