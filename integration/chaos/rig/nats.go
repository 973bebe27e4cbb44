package rig

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/bus"
)

// NATS is a cluster of three server processes.
type NATS struct {
	// URL leads straight to the nodes.
	URL string
	// StoreDir has a directory for each node.
	StoreDir string

	t      testbed.T
	logDir string
	// mu is held by the fault that acts on any node.
	mu    sync.Mutex
	nodes [3]*node
}

type node struct {
	*process.Process
	testbed.NATSNode
	// routes has the proxies to and from the other nodes.
	routes link
	starts int
}

func newNATS(t testbed.T, logDir string) *NATS {
	n := &NATS{t: t, logDir: logDir, StoreDir: t.TempDir()}
	var urls []string
	for i := range n.nodes {
		name := fmt.Sprint("nats-", i+1)
		n.nodes[i] = &node{NATSNode: testbed.NewNATSNode(t, name, filepath.Join(n.StoreDir, name))}
		urls = append(urls, "nats://"+n.nodes[i].Address)
	}
	n.URL = strings.Join(urls, ",")
	for _, from := range n.nodes {
		// A node that learned another's own address would go round the proxies, so each advertises a
		// port where nothing listens.
		from.Routes, from.Advertise = []string{from.Route}, testbed.FreeAddress(t)
		for _, to := range n.nodes {
			if to != from {
				proxy := testbed.NewTCPProxy(t, to.Route)
				from.routes.proxies, to.routes.proxies = append(from.routes.proxies, proxy), append(to.routes.proxies, proxy)
				from.Routes = append(from.Routes, proxy.Address)
			}
		}
	}
	n.start(n.nodes[:]...)
	return n
}

func (n *NATS) start(nodes ...*node) {
	for _, node := range nodes {
		node.starts++
		child, err := process.Start(node.Command(n.t), filepath.Join(n.logDir, fmt.Sprintf("%s.%03d.log", node.Name, node.starts)))
		testbed.Must(n.t, err)
		n.t.Cleanup(child.Kill)
		node.Process = child
	}
	for _, node := range nodes {
		testbed.Must(n.t, node.WaitForLog(n.t.Context(), testbed.NATSReady))
	}
}

// AwaitStorage returns once JetStream is current on every node.
func (n *NATS) AwaitStorage() {
	for _, node := range n.nodes {
		testbed.Eventually(n.t, node.ready)
	}
}

func (n *node) ready() error {
	_, err := fetch(n.Monitor, "/healthz", time.Second)
	return err
}

// leader gives the node that leads the stream of held keys, or else the one at pick.
func (n *NATS) leader(pick int) *node {
	name, _ := n.leaderName()
	if i := slices.IndexFunc(n.nodes[:], func(node *node) bool { return node.Name == name }); i >= 0 {
		pick = i
	}
	return n.nodes[pick%len(n.nodes)]
}

func (n *NATS) leaderName() (string, error) {
	conn, err := nats.Connect(n.URL)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	js, err := jetstream.New(conn)
	if err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeout(n.t.Context(), 300*time.Millisecond)
	defer cancel()
	stream, err := js.Stream(ctx, bus.StreamHeld)
	if err != nil || stream.CachedInfo().Cluster == nil {
		return "", err
	}
	return stream.CachedInfo().Cluster.Leader, nil
}

// restart kills nodes, calls meanwhile, and starts them again.
func (n *NATS) restart(nodes []*node, meanwhile func()) {
	for _, node := range nodes {
		node.Kill()
	}
	meanwhile()
	n.start(nodes...)
}

func (n *NATS) fillDisks() {
	for _, node := range n.nodes {
		if !node.Exited() {
			testbed.Must(n.t, syscall.Kill(node.PID(), syscall.SIGUSR1))
		}
	}
}

func (n *NATS) roll() {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, node := range n.nodes {
		ctx, cancel := context.WithTimeout(n.t.Context(), startPatience)
		_ = node.Terminate(ctx) // what has not ended by then is killed, as in a pod
		cancel()
		node.Kill()
		n.start(node)
		awaitBriefly(node.ready)
	}
}
