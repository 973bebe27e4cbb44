package testbed

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/crdbus/crdbus/integration/process"
)

// NATSReady is what a NATS child logs once it takes connections.
const NATSReady = "Server is ready"

// NATSNode is the settings of a NATS server that runs as a child process.
type NATSNode struct {
	Name, StoreDir string
	// Address is for clients, Monitor for HTTP, and Route for the other nodes.
	Address, Monitor, Route string
	// Routes says where the cluster's nodes are reached. Without any, the server runs alone.
	Routes []string
	// Advertise is the address that the other nodes learn of. The default is Route.
	Advertise string
}

// NewNATSNode chooses free ports.
func NewNATSNode(t T, name, storeDir string) NATSNode {
	return NATSNode{Name: name, StoreDir: storeDir, Address: FreeAddress(t), Monitor: FreeAddress(t), Route: FreeAddress(t)}
}

// Command prepares cmd/natsnode. Clients are never told of the other nodes, so that they cannot go
// round a proxy.
func (n NATSNode) Command(t T) *exec.Cmd {
	t.Helper()
	config := fmt.Sprintf("server_name: %q\nlisten: %q\nhttp: %q\njetstream { store_dir: %q, max_file_store: 4GB }\n",
		n.Name, n.Address, n.Monitor, n.StoreDir)
	if len(n.Routes) > 0 {
		var urls []string
		for _, route := range n.Routes {
			urls = append(urls, strconv.Quote("nats://"+route))
		}
		config += fmt.Sprintf("cluster { name: testbed, listen: %q, advertise: %q, no_advertise: true, routes: [%s] }\n",
			n.Route, cmp.Or(n.Advertise, n.Route), strings.Join(urls, ","))
	}
	path := filepath.Join(t.TempDir(), "nats.conf")
	Must(t, os.WriteFile(path, []byte(config), 0o600))
	return Command(Build(t, "integration/cmd/natsnode"), []string{"GORACE=atexit_sleep_ms=0"}, path)
}

// NewNATSNodes prepares servers, clustered if there are several, and gives a URL that lists them all.
func NewNATSNodes(t T, count int) (nodes []NATSNode, url string) {
	t.Helper()
	var urls, routes []string
	for i := range count {
		node := NewNATSNode(t, fmt.Sprint("node", i), t.TempDir())
		nodes = append(nodes, node)
		urls, routes = append(urls, "nats://"+node.Address), append(routes, node.Route)
	}
	if count > 1 {
		for i := range nodes {
			nodes[i].Routes = routes
		}
	}
	return nodes, strings.Join(urls, ",")
}

// SpawnNATS runs the servers of NewNATSNodes as children, so that what they use can be measured.
// The result has only a URL.
func SpawnNATS(t T, count int) (*NATS, []*process.Process) {
	t.Helper()
	nodes, url := NewNATSNodes(t, count)
	var children []*process.Process
	for _, node := range nodes {
		child := Spawn(t, node.Command(t))
		Must(t, child.WaitForLog(t.Context(), NATSReady))
		children = append(children, child)
	}
	return &NATS{URL: url}, children
}
