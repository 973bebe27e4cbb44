package bus

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/telemetry"
)

// writeTimeout bounds one write to the socket. It outlasts a pause of this process in the middle of one.
const writeTimeout = 10 * time.Second

// Options says how to reach the bus.
type Options struct {
	// URL defaults to NATS_URL.
	URL string
	// Role names the connection and its reply subjects, so that permissions can differ by role.
	Role   string
	NATS   []nats.Option
	Logger *slog.Logger
}

// Conn is a connection that reconnects for ever, unless NATS ends it with an error that the client
// takes for final: see UntilClosed. What is published while it is down is lost, never delivered late.
type Conn struct {
	nats     *nats.Conn
	role     string
	log      *slog.Logger
	throttle telemetry.Throttle
	dropped  metric.Int64Counter

	toWatcher, toDispatcher interrupter
	shortcut                *shortcut
	// feedPacer is that of the latest WatcherFeed, or nil.
	feedPacer atomic.Pointer[pacer]

	changed notify.Broadcast
	// closed is closed when the client will not reconnect again.
	closed chan struct{}
	// longReplies has a goroutine for each reply whose chunks are still being fetched.
	longReplies tasks

	mu      sync.Mutex
	lastErr error
	// These are from the last pulse. When either rises, requests to the watcher may have been lost.
	// The epoch can be read without the lock.
	watcherEpoch      atomic.Uint64
	watcherReconnects uint64
}

// ClusterName is what crdbus's own NATS nodes call their cluster, even a node that stands alone.
const ClusterName = "crdbus"

// InboxPrefix is the root of a role's reply subjects.
func InboxPrefix(role string) string { return "_INBOX." + role }

// Connect starts connecting, and fails only on settings that can never work.
func Connect(opts Options) (*Conn, error) {
	url := opts.URL
	if url == "" {
		url = os.Getenv("NATS_URL")
	}
	if url == "" && len(opts.NATS) == 0 {
		return nil, errors.New("no NATS server named: set NATS_URL or pass --nats-url")
	}
	dropped, err := telemetry.Meter().Int64Counter("crdbus.messages.dropped",
		metric.WithDescription("Messages that were malformed, too new, or came faster than they were read."))
	if err != nil {
		return nil, err
	}
	c := &Conn{role: opts.Role, log: opts.Logger, dropped: dropped, closed: make(chan struct{})}
	if c.log == nil {
		c.log = slog.Default()
	}
	settings := slices.Concat(c.settings(opts.Role), credentialsFromEnv(), opts.NATS, []nats.Option{c.noticeClosing})
	if c.nats, err = nats.Connect(url, settings...); err != nil {
		return nil, fmt.Errorf("connect to NATS: %w; check NATS_URL and the NATS_* credentials", err)
	}
	c.shortcut = shortcutOf(c.nats)
	return c, nil
}

func (c *Conn) settings(role string) []nats.Option {
	up := func(*nats.Conn) { c.note(nil) }
	down := func(_ *nats.Conn, err error) { c.note(err) }
	broken := func(_ *nats.Conn, err error) {
		c.toWatcher.interrupt()
		c.toDispatcher.interrupt()
		c.note(err)
	}
	return []nats.Option{
		nats.Name("crdbus-" + role),
		nats.CustomInboxPrefix(InboxPrefix(role)),
		nats.RetryOnFailedConnect(true),
		nats.IgnoreAuthErrorAbort(),
		nats.MaxReconnects(-1),
		nats.ReconnectWait(200 * time.Millisecond),
		nats.ReconnectJitter(100*time.Millisecond, 100*time.Millisecond),
		nats.ReconnectBufSize(-1),
		// The client counts unanswered pings, not time, so a pause of this process costs only one.
		nats.PingInterval(2 * time.Second),
		nats.FlusherTimeout(writeTimeout),
		// A write that fails loses messages, and only a reconnect makes the roles look for those.
		nats.ReconnectOnFlusherError(),
		nats.ConnectHandler(up),
		nats.ReconnectHandler(up),
		nats.DisconnectErrHandler(broken),
		nats.ReconnectErrHandler(down),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { c.Drop(err) }),
	}
}

// credentialsFromEnv reads the variables that the nats command line uses.
func credentialsFromEnv() []nats.Option {
	var opts []nats.Option
	if user := os.Getenv("NATS_USER"); user != "" {
		opts = append(opts, nats.UserInfo(user, os.Getenv("NATS_PASSWORD")))
	}
	if file := os.Getenv("NATS_CREDS"); file != "" {
		opts = append(opts, nats.UserCredentials(file))
	}
	if file := os.Getenv("NATS_CA"); file != "" {
		opts = append(opts, nats.RootCAs(file))
	}
	if file := os.Getenv("NATS_CERT"); file != "" {
		opts = append(opts, nats.ClientCert(file, os.Getenv("NATS_KEY")))
	}
	return opts
}

func (c *Conn) note(err error) {
	if err != nil && c.throttle.Allow("connect") {
		c.log.Warn("NATS is out of reach; retrying", "error", err)
	}
	c.mu.Lock()
	c.lastErr = err
	c.mu.Unlock()
	c.changed.Notify()
}

// Changed is closed when the connection next goes up or down, or an attempt fails.
func (c *Conn) Changed() <-chan struct{} { return c.changed.Next() }

// Connected reports whether the connection is up.
func (c *Conn) Connected() bool { return c.nats.IsConnected() }

// Reconnects rises whenever messages may have been lost to a broken connection.
func (c *Conn) Reconnects() uint64 { return c.nats.Stats().Reconnects }

// Ready fails while the connection is down.
func (c *Conn) Ready() error {
	if !c.Connected() {
		return protocol.ErrBusDown
	}
	return nil
}

// Verify waits for the first connection, and fails on what waiting cannot mend.
func (c *Conn) Verify(ctx context.Context) error {
	for {
		changed := c.Changed()
		if c.Connected() {
			return c.verifyJetStream(ctx)
		}
		c.mu.Lock()
		err := c.lastErr
		c.mu.Unlock()
		if errors.Is(err, nats.ErrAuthorization) {
			return fmt.Errorf("NATS refused the credentials: set NATS_USER and NATS_PASSWORD, or NATS_CREDS: %w", err)
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// streamOfRole names a stream that a role keeps. The other roles need no JetStream.
var streamOfRole = map[string]string{"watcher": StreamEvents, "dispatcher": StreamHeld}

// verifyJetStream fails only if JetStream is surely out of the role's reach. A server without JetStream of
// its own, such as a leaf node, may still lead to one that has it. One of crdbus's own nodes lacks it only
// while its disk fails, and work must go on then.
func (c *Conn) verifyJetStream(ctx context.Context) error {
	stream, needed := streamOfRole[c.role]
	if local, _ := c.nats.ConnectedServerJetStream(); local || !needed || c.nats.ConnectedClusterName() == ClusterName {
		return nil
	}
	js, err := jetstream.New(c.nats, jetstream.WithDefaultTimeout(time.Second))
	if err != nil {
		return err
	}
	_, err = js.Stream(ctx, stream)
	if errors.Is(err, nats.ErrNoResponders) || errors.Is(err, jetstream.ErrJetStreamNotEnabled) {
		return errors.New("the NATS server has no JetStream: start it with --jetstream, or connect to one that has it")
	}
	return nil
}

// Flush returns once the server has handled everything sent so far.
func (c *Conn) Flush(timeout time.Duration) error { return c.nats.FlushTimeout(timeout) }

// Close ends the connection, and waits for the goroutines that were sending replies on it.
func (c *Conn) Close() {
	c.nats.Close()
	c.longReplies.closeAndWait()
}

// Drop counts a message that could not be used.
func (c *Conn) Drop(err error) {
	reason := "transport"
	switch {
	case errors.Is(err, protocol.ErrMalformed):
		reason = "malformed"
	case errors.Is(err, protocol.ErrNewerFormat):
		reason = "newer_format"
	}
	c.dropped.Add(context.Background(), 1, metric.WithAttributes(attribute.String("reason", reason)))
	if c.throttle.Allow(reason) {
		c.log.Warn("dropped a message", "error", err)
	}
}

// Publish sends a message that may be lost. Every such message has a way of being noticed as
// missing, so a failure is counted and not returned.
func Publish[M any](c *Conn, subject string, message M) {
	c.publish(subject, "", protocol.Encode(message))
}

func (c *Conn) publish(subject, reply string, data []byte) {
	if err := c.nats.PublishMsg(&nats.Msg{Subject: subject, Reply: reply, Data: data}); err != nil && c.Connected() {
		c.Drop(fmt.Errorf("publish to %s: %w", subject, err))
	}
}

// Subscribe calls handle for each well-formed message, one at a time.
func Subscribe[M any](c *Conn, subject string, handle func(M, *nats.Msg)) (*nats.Subscription, error) {
	return c.nats.Subscribe(subject, func(msg *nats.Msg) { Handle(c, msg, func(m M) { handle(m, msg) }) })
}

// listen is Subscribe for a handler that must have returned by the time that stop does.
func listen[M any](c *Conn, subject string, handle func(M)) (stop func(), _ error) {
	var calls tasks
	subscription, err := Subscribe(c, subject, func(message M, _ *nats.Msg) { calls.run(func() { handle(message) }) })
	if err != nil {
		return nil, err
	}
	return func() {
		_ = subscription.Unsubscribe() // This fails only if the connection is closed.
		calls.closeAndWait()
	}, nil
}

// Handle decodes msg for handle, or drops it.
func Handle[M any](c *Conn, msg *nats.Msg, handle func(M)) {
	message, err := protocol.Decode[M](msg.Data)
	if err != nil {
		c.Drop(fmt.Errorf("on %q: %w", msg.Subject, err))
		return
	}
	handle(message)
}

// subscribeAll delivers several subjects to inbox in the order that they were received. What does
// not fit is dropped.
func (c *Conn) subscribeAll(inbox chan *nats.Msg, subjects ...string) (stop func(), err error) {
	var subs []*nats.Subscription
	stop = func() {
		for _, sub := range subs {
			_ = sub.Unsubscribe() // fails only when the connection is closed
		}
	}
	for _, subject := range subjects {
		sub, err := c.nats.ChanSubscribe(subject, inbox)
		if err != nil {
			stop()
			return nil, err
		}
		subs = append(subs, sub)
	}
	return stop, nil
}
