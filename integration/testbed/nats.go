package testbed

import (
	"fmt"
	"net/url"
	"os"
	"sync"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
)

// NATS is a stock NATS server with file-backed JetStream, on a loopback port that it keeps across
// restarts.
type NATS struct {
	// URL includes the user name and password, if the server has them.
	URL string
	// Address is the server's host and port.
	Address string

	options *server.Options

	mu     sync.Mutex
	server *server.Server // nil while stopped
}

// NewNATS starts a server. Each of configure may change its options first.
func NewNATS(t T, configure ...func(*server.Options)) *NATS {
	t.Helper()
	options := &server.Options{
		Host: "127.0.0.1", Port: FreePort(t), JetStream: true, StoreDir: t.TempDir(), NoLog: true, NoSigs: true,
	}
	for _, change := range configure {
		change(options)
	}
	n := &NATS{Address: fmt.Sprintf("%s:%d", options.Host, options.Port), options: options}
	address := url.URL{Scheme: "nats", Host: n.Address}
	if options.Username != "" {
		address.User = url.UserPassword(options.Username, options.Password)
	}
	n.URL = address.String()
	t.Cleanup(n.Stop)
	n.Start(t)
	return n
}

// Start brings a stopped server back with what it had stored.
func (n *NATS) Start(t T) {
	t.Helper()
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.server != nil {
		return
	}
	awaitFree(t, n.Address)
	s, err := server.NewServer(n.options.Clone())
	Must(t, err)
	n.server = s
	s.Start()
	if !s.ReadyForConnections(Patience) {
		t.Fatalf("NATS did not start on %s", n.Address)
	}
}

// Stop shuts the server down.
func (n *NATS) Stop() {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.server != nil {
		n.server.Shutdown()
		n.server.WaitForShutdown()
		n.server = nil
	}
}

// Restart stops the server and starts it again.
func (n *NATS) Restart(t T) {
	t.Helper()
	n.Stop()
	n.Start(t)
}

// Wipe restarts the server with nothing stored.
func (n *NATS) Wipe(t T) {
	t.Helper()
	n.Stop()
	Must(t, os.RemoveAll(n.StoreDir()))
	n.Start(t)
}

// StoreDir returns the directory of JetStream's files.
func (n *NATS) StoreDir() string { return n.options.StoreDir }

// Server returns the running server, for its monitoring calls, or nil while it is stopped.
func (n *NATS) Server() *server.Server {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.server
}

// Connect returns a plain client.
func (n *NATS) Connect(t T) *nats.Conn {
	t.Helper()
	conn, err := nats.Connect(n.URL, nats.MaxReconnects(-1), nats.Timeout(Patience))
	Must(t, err)
	t.Cleanup(conn.Close)
	return conn
}
