package testbed

import (
	"fmt"
	"strings"
	"sync"

	"github.com/crdbus/crdbus/integration/process"
)

var natsServer = sync.OnceValues(func() (string, error) {
	return process.Build("nats-server", "scripts/go-build", "integration", "build", "-o", "../bin/nats-server", "github.com/nats-io/nats-server/v2")
})

// SpawnNATS runs stock NATS servers as children, clustered if there are several, so that what they
// use can be measured. The result has only a URL, which lists them all.
func SpawnNATS(t T, nodes int) (*NATS, []*process.Process) {
	t.Helper()
	executable, err := natsServer()
	Must(t, err)
	var urls, routes []string
	for range nodes {
		routes = append(routes, "nats://"+FreeAddress(t))
	}
	var children []*process.Process
	for i, route := range routes {
		port := fmt.Sprint(FreePort(t))
		args := []string{"--jetstream", "--store_dir", t.TempDir(), "--addr", "127.0.0.1", "--port", port, "--name", fmt.Sprint("node", i)}
		if nodes > 1 {
			args = append(args, "--cluster_name", "testbed", "--cluster", route, "--routes", strings.Join(routes, ","))
		}
		child := Spawn(t, Command(executable, nil, args...))
		Must(t, child.WaitForLog(t.Context(), "Server is ready"))
		urls, children = append(urls, "nats://127.0.0.1:"+port), append(children, child)
	}
	return &NATS{URL: strings.Join(urls, ",")}, children
}
