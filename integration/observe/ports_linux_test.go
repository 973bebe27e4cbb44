package observe_test

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/workers"
)

// listeners returns the TCP addresses on which a process listens, as the kernel prints them.
func listeners(t *testing.T, pid int) (addresses []string) {
	t.Helper()
	descriptors, err := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	testbed.Must(t, err)
	for i, path := range descriptors {
		descriptors[i], _ = os.Readlink(path) // it may have been closed since
	}
	tables, err := filepath.Glob(fmt.Sprintf("/proc/%d/net/tcp*", pid))
	testbed.Must(t, err)
	for _, path := range tables {
		table, err := os.ReadFile(path)
		testbed.Must(t, err)
		for line := range strings.Lines(string(table)) {
			const address, state, inode, listening = 1, 3, 9, "0A"
			if row := strings.Fields(line); row[state] == listening && slices.Contains(descriptors, "socket:["+row[inode]+"]") {
				addresses = append(addresses, row[address])
			}
		}
	}
	return addresses
}

func TestOnAFreshCluster(t *testing.T) {
	t.Parallel()
	cluster := testbed.NewCluster(t, devcluster.Options{})
	env := []string{"KUBECONFIG=" + cluster.Kubeconfig}

	// Without the CRD, work is dispatched all the same.
	p := testbed.NewPipeline(t, cluster)
	p.Start(t)
	runWorker(t, p, func(w *workers.Worker) {
		testbed.Must(t, w.Controller("early").For(workers.Resource("v1", "namespaces")).Complete(idle))
	})
	p.WaitController(t, "early", running)
	mustFail(t, env, []string{"status"}, "crdbus install")

	// run installs the CRD, and both buses then report.
	child := testbed.Spawn(t, testbed.Command(testbed.Crdbus(t), env, "run", "--store-dir", t.TempDir()))
	testbed.AwaitStatus(t, cluster.Access, "crdbus-system", func(report testbed.StatusReport) bool { return report.Buses[0].State == "Up" })
	mustPrint(t, env, []string{"status"}, "bus crdbus-system/crdbus-dispatcher  Up", "early  Running")

	if ports := listeners(t, child.PID()); len(ports) > 0 {
		t.Errorf("run listens on %v", ports)
	}
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	testbed.Must(t, err)
	defer listener.Close()
	if len(listeners(t, os.Getpid())) == 0 {
		t.Error("the check misses this test's own listener")
	}
	testbed.Must(t, child.Terminate(t.Context()))
}
