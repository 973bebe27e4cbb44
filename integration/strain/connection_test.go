package strain_test

import (
	"bufio"
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/dispatcher"
	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/watcher"
	"github.com/crdbus/crdbus/workers"
)

// erringDialer connects to a NATS server, and once fail is closed adds an error that no client knows to
// what the server says.
type erringDialer struct{ fail chan struct{} }

func (d erringDialer) Dial(network, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).Dial(network, address)
	if err != nil {
		return nil, err
	}
	return &erringConn{Conn: conn, fail: d.fail, lines: bufio.NewReader(conn)}, nil
}

type erringConn struct {
	net.Conn
	fail    chan struct{}
	lines   *bufio.Reader
	pending string
}

// Read puts the error in place of a PONG, which never comes in the middle of another message.
func (c *erringConn) Read(buffer []byte) (n int, err error) {
	if c.pending == "" {
		c.pending, err = c.lines.ReadString('\n')
		select {
		case <-c.fail:
			if c.pending == "PONG\r\n" {
				c.pending = "-ERR 'Something New'\r\n"
			}
		default:
		}
	}
	n = copy(buffer, c.pending)
	c.pending = c.pending[n:]
	return n, err
}

func TestEveryRoleEndsWithAnErrorWhenNATSClosesItsConnectionForGood(t *testing.T) {
	f := newFixture(t, 1)
	dialer := erringDialer{fail: make(chan struct{})}
	options := []nats.Option{nats.SetCustomDialer(dialer), nats.ClosedHandler(func(*nats.Conn) {})}
	roles := map[string]testbed.Runner{}
	for _, name := range []string{"one", "another"} {
		watcherOptions, dispatcherOptions := f.WatcherOptions(), f.DispatcherOptions()
		watcherOptions.NATSOptions, dispatcherOptions.NATSOptions = options, options
		w, err := watcher.New(watcherOptions)
		testbed.Must(t, err)
		d, err := dispatcher.New(dispatcherOptions)
		testbed.Must(t, err)
		roles[name+" watcher"], roles[name+" dispatcher"] = w, d
	}
	worker := f.NewWorker(t, func(o *workers.Options) { o.NATSOptions = options })
	testbed.Must(t, f.complete(operator{}).declare(worker))
	roles["the worker"] = worker

	ctx, cancel := context.WithTimeout(t.Context(), 2*testbed.Patience)
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	for name, role := range roles {
		running.Go(func() {
			if err := role.Run(ctx); !errors.Is(err, bus.ErrClosed) || !strings.Contains(err.Error(), "Something New") {
				t.Errorf("%s ended with %v", name, err)
			}
		})
	}
	f.awaitIdle(1)
	close(dialer.fail)
	running.Wait()
}

// ownNATS is a node of "crdbus nats", with its certificates.
type ownNATS struct{ url, certs string }

func (f *fixture) spawnOwnNATS(storeDir string) ownNATS {
	address, probes := testbed.FreeAddress(f.t), testbed.FreeAddress(f.t)
	node := ownNATS{url: "tls://" + address, certs: filepath.Join(f.t.TempDir(), "certs")}
	f.Spawn(f.t, testbed.Crdbus(f.t), "nats", "--store-dir", storeDir, "--cert-dir", node.certs, "--listen", address, "--http-listen", probes)
	testbed.Eventually(f.t, func() error {
		return testbed.Command(testbed.Crdbus(f.t), nil, "probe", "http://"+probes+"/readyz").Run()
	})
	return node
}

func (n ownNATS) file(name string) string { return filepath.Join(n.certs, name) }

// startOnOwnNATS runs an operator in this process, and a watcher and a dispatcher as children.
func (f *fixture) startOnOwnNATS(node ownNATS) (children []*process.Process) {
	for _, role := range []string{"watcher", "dispatcher"} {
		env := append(f.Env(), "NATS_URL="+node.url, "NATS_CA="+node.file("ca.crt"), "NATS_CERT="+node.file(role+".crt"), "NATS_KEY="+node.file(role+".key"))
		children = append(children, testbed.Spawn(f.t, testbed.Command(testbed.Crdbus(f.t), env, role)))
	}
	worker := f.NewWorker(f.t, func(o *workers.Options) {
		o.NATSURL = node.url
		o.NATSOptions = []nats.Option{nats.RootCAs(node.file("ca.crt")), nats.ClientCert(node.file("worker.crt"), node.file("worker.key"))}
	})
	testbed.Must(f.t, f.complete(operator{}).declare(worker))
	f.RunWorker(f.t, worker)
	return children
}

func TestWorkGoesOnThroughANATSNodeThatStartsWithNoDisk(t *testing.T) {
	f := newFixture(t, 0)
	store := t.TempDir()
	testbed.Must(t, os.WriteFile(filepath.Join(store, "jetstream"), nil, 0o600))
	f.startOnOwnNATS(f.spawnOwnNATS(store))
	f.awaitDone(f.edit("first", ""))
	f.awaitDone(f.edit("second", doWrite))
}

func TestAPauseOfEightSecondsCostsNoConnectionToOurNATSNode(t *testing.T) {
	f := newFixture(t, 0)
	children := f.startOnOwnNATS(f.spawnOwnNATS(t.TempDir()))
	f.awaitDone(f.edit("before", ""))
	for _, child := range children {
		child.Pause()
	}
	time.Sleep(8 * time.Second)
	for _, child := range children {
		child.Resume()
	}
	f.awaitDone(f.edit("after", ""))
	testbed.Consistently(t, quietPeriod, func() error {
		for _, child := range children {
			if log := child.Log(); strings.Contains(log, "NATS is out of reach") || strings.Contains(log, "Permissions Violation") {
				return errors.New(log)
			}
		}
		return nil
	})
}
