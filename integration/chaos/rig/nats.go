package rig

import (
	"context"
	"fmt"
	"os"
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

// Nodes must not learn each other's own addresses, nor clients the nodes', or they would go round
// the proxies. So each advertises a port where nothing listens.
const nodeConfig = `
server_name: %q
listen: %q
http: %q
jetstream { store_dir: %q, max_file_store: 4GB }
cluster { name: faults, listen: %q, advertise: %q, no_advertise: true, routes: [%s] }
`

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
	name, config            string
	address, monitor, route string
	// routes has the proxies to and from the other nodes.
	routes link
	starts int
}

func newNATS(t testbed.T, logDir string) *NATS {
	n := &NATS{t: t, logDir: logDir, StoreDir: t.TempDir()}
	var urls []string
	for i := range n.nodes {
		n.nodes[i] = &node{
			name: fmt.Sprint("nats-", i+1), config: filepath.Join(t.TempDir(), "nats.conf"),
			address: testbed.FreeAddress(t), monitor: testbed.FreeAddress(t), route: testbed.FreeAddress(t),
		}
		urls = append(urls, "nats://"+n.nodes[i].address)
	}
	n.URL = strings.Join(urls, ",")
	for _, from := range n.nodes {
		routes := []string{fmt.Sprintf(`"nats://%s"`, from.route)}
		for _, to := range n.nodes {
			if to != from {
				proxy := testbed.NewTCPProxy(t, to.route)
				from.routes.proxies, to.routes.proxies = append(from.routes.proxies, proxy), append(to.routes.proxies, proxy)
				routes = append(routes, fmt.Sprintf(`"nats://%s"`, proxy.Address))
			}
		}
		config := fmt.Appendf(nil, nodeConfig, from.name, from.address, from.monitor, filepath.Join(n.StoreDir, from.name),
			from.route, testbed.FreeAddress(t), strings.Join(routes, ","))
		testbed.Must(t, os.WriteFile(from.config, config, 0o600))
	}
	n.start(n.nodes[:]...)
	return n
}

func (n *NATS) start(nodes ...*node) {
	for _, node := range nodes {
		node.starts++
		cmd := testbed.Command(testbed.Build(n.t, "integration/chaos/natsnode"), []string{"GORACE=atexit_sleep_ms=0"}, node.config)
		child, err := process.Start(cmd, filepath.Join(n.logDir, fmt.Sprintf("%s.%03d.log", node.name, node.starts)))
		testbed.Must(n.t, err)
		n.t.Cleanup(child.Kill)
		node.Process = child
	}
	for _, node := range nodes {
		testbed.Must(n.t, node.WaitForLog(n.t.Context(), "Server is ready"))
	}
}

// AwaitStorage returns once JetStream is current on every node.
func (n *NATS) AwaitStorage() {
	for _, node := range n.nodes {
		testbed.Eventually(n.t, node.ready)
	}
}

func (n *node) ready() error {
	_, err := fetch(n.monitor, "/healthz", time.Second)
	return err
}

// leader gives the node that leads the stream of held keys, or else the one at pick.
func (n *NATS) leader(pick int) *node {
	name, _ := n.leaderName()
	if i := slices.IndexFunc(n.nodes[:], func(node *node) bool { return node.name == name }); i >= 0 {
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
