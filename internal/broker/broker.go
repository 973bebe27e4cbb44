// Package broker runs a NATS server with JetStream inside the process.
//
// Clients in the process connect through memory. A port opens only when asked for, and then only
// with credentials. On Unix, no two brokers use one store directory at once.
package broker

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/internal/filelock"
)

const (
	startTimeout = time.Minute
	// writeDeadline is how long a client may read nothing before it is cut off. A client that has only
	// paused must keep its connection, since the other roles take a closed one for a sign of death.
	writeDeadline = 20 * time.Second
)

// errStoreInUse is a mistake in the settings, unlike the other failures to open a store.
var errStoreInUse = errors.New("in use by another process")

// Options configures a Broker. The zero value gives a private, throw-away bus.
type Options struct {
	// StoreDir keeps the streams across restarts. When empty, they go to a temporary directory
	// that Close removes.
	StoreDir string
	// Listen is the HOST:PORT on which other processes may connect. It needs User and Password.
	Listen         string
	User, Password string
	Logger         *slog.Logger
}

// Broker is a running NATS server.
type Broker struct {
	server  *server.Server
	options Options
	// store is nil if the server has no JetStream.
	store *store
}

// Start returns once the server accepts connections.
func Start(options Options) (*Broker, error) {
	config := &server.Options{ServerName: "crdbus", JetStream: true, DontListen: true, NoSigs: true}
	if options.Listen != "" {
		if err := listen(config, options); err != nil {
			return nil, err
		}
	}
	return start(config, options)
}

func start(config *server.Options, options Options) (*Broker, error) {
	b := &Broker{options: options}
	var err error
	if config.JetStream {
		if b.store, err = openStore(options.StoreDir); err != nil {
			return nil, fmt.Errorf("open the bus's store: %w", err)
		}
		config.StoreDir = b.store.dir
	}
	config.WriteDeadline = writeDeadline
	if b.server, err = server.NewServer(config); err != nil {
		b.store.close()
		return nil, fmt.Errorf("configure the embedded NATS server: %w", err)
	}

	log := &serverLog{logger: cmp.Or(options.Logger, slog.Default()).With("component", "nats")}
	b.server.SetLogger(log, false, false)
	// Start recovers the streams and binds the port before it returns, and reports failure only to the log.
	b.server.Start()
	if err = log.fatal(); err == nil && !b.server.ReadyForConnections(startTimeout) {
		err = errors.New("it did not become ready")
	}
	if err != nil {
		b.Close()
		return nil, fmt.Errorf("start the embedded NATS server: %w", err)
	}
	return b, nil
}

func listen(config *server.Options, options Options) error {
	if options.User == "" || options.Password == "" {
		return errors.New("the embedded bus opens a port only with credentials: set NATS_USER and NATS_PASSWORD")
	}
	host, port, err := splitAddress(options.Listen)
	if err != nil {
		return err
	}
	config.DontListen = false
	config.Host, config.Port = host, port
	config.Username, config.Password = options.User, options.Password
	return nil
}

// URL is the address to pass along with ClientOptions. Other processes can use it if Listen was set.
func (b *Broker) URL() string {
	if address := b.server.Addr(); address != nil {
		return "nats://" + address.String()
	}
	return "nats://embedded"
}

// ClientOptions connect a client in this process to the broker.
func (b *Broker) ClientOptions() []nats.Option {
	// The NATS_* variables may describe some other server that the program talks to.
	withoutOtherCredentials := func(o *nats.Options) error {
		o.Secure, o.TLSConfig, o.TLSCertCB, o.RootCAsCB, o.UserJWT, o.SignatureCB = false, nil, nil, nil, nil, nil
		return nil
	}
	return []nats.Option{withoutOtherCredentials, nats.InProcessServer(b.server), nats.UserInfo(b.options.User, b.options.Password)}
}

// Close stops the server, after writing its streams to disk.
func (b *Broker) Close() {
	b.server.Shutdown()
	b.server.WaitForShutdown()
	b.store.close()
}

// store is a directory that this process alone uses.
type store struct {
	dir       string
	lock      *os.File
	temporary bool
}

func openStore(dir string) (s *store, err error) {
	s = &store{dir: dir, temporary: dir == ""}
	if s.temporary {
		s.dir, err = os.MkdirTemp("", "crdbus-bus-")
	} else {
		err = os.MkdirAll(dir, 0o700)
	}
	if err != nil {
		return nil, err
	}
	if s.lock, err = os.Open(s.dir); err != nil {
		return nil, err
	}
	if err := filelock.Lock(s.lock); err != nil && !errors.Is(err, errors.ErrUnsupported) {
		s.close()
		return nil, fmt.Errorf("%s is %w (%w): give each its own store directory", s.dir, errStoreInUse, err)
	}
	return s, nil
}

func (s *store) close() {
	if s == nil {
		return
	}
	_ = s.lock.Close()
	if s.temporary {
		_ = os.RemoveAll(s.dir)
	}
}
