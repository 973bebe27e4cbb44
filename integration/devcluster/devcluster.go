// Package devcluster runs a real Kubernetes control plane, cmd/devcluster, as a child process.
//
// A cluster listens on loopback unless told otherwise, keeps its files in one directory, never
// reads or writes the user's kubeconfig, and dies with this process. Importing this package does
// not link Kubernetes' server code.
package devcluster

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"

	"github.com/crdbus/crdbus/integration/process"
)

// BinaryVariable names the environment variable that points at a dev cluster built elsewhere.
// Without it, bin/devcluster is built if it is missing or out of date.
const BinaryVariable = "CRDBUS_DEVCLUSTER"

// Options configure a cluster. The zero value is the usual one.
type Options struct {
	// BindAddress replaces 127.0.0.1, so that containers can reach the API server.
	BindAddress string
	// CertNames are further host names and IP addresses for the serving certificate.
	CertNames []string
	// APIServerFlags are passed to kube-apiserver, such as "--emulated-version=1.35".
	APIServerFlags []string
}

// Cluster is a control plane with a fixed directory, port and credentials.
type Cluster struct {
	// Process is the latest run. Kill it to take the cluster down with its data kept.
	*process.Process
	// Dir holds the cluster's files; etcd's data is in its "etcd" folder.
	Dir string
	// Port is the API server's.
	Port int
	// Kubeconfig is the path of an administrator's kubeconfig.
	Kubeconfig string

	options Options
}

// Binary returns the path of the dev cluster's executable.
var Binary = sync.OnceValues(func() (string, error) {
	if path := os.Getenv(BinaryVariable); path != "" {
		return path, nil
	}
	return process.Build("devcluster", "make", "--silent", "bin/devcluster")
})

// Start returns a new cluster once it is ready. The context bounds only the start.
func Start(ctx context.Context, options Options) (*Cluster, error) {
	port, err := process.FreePort()
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", "crdbus-cluster-")
	if err != nil {
		return nil, err
	}
	c := &Cluster{Dir: dir, Port: port, Kubeconfig: filepath.Join(dir, "kubeconfig"), options: options}
	if err := c.Restart(ctx); err != nil {
		_ = c.Close() // the first error says more
		return nil, err
	}
	return c, nil
}

// Restart kills the cluster if it is running, and returns once it is ready again.
func (c *Cluster) Restart(ctx context.Context) error {
	binary, err := Binary()
	if err != nil {
		return err
	}
	if c.Process != nil {
		c.Kill()
	}
	args := []string{"--dir", c.Dir, "--port", strconv.Itoa(c.Port), "--parent", strconv.Itoa(os.Getpid())}
	if c.options.BindAddress != "" {
		args = append(args, "--bind-address", c.options.BindAddress)
	}
	for _, name := range c.options.CertNames {
		args = append(args, "--cert-name", name)
	}
	args = append(append(args, "--"), c.options.APIServerFlags...)

	if c.Process, err = process.Start(exec.Command(binary, args...), filepath.Join(c.Dir, "log")); err != nil {
		return err
	}
	return c.WaitForLog(ctx, "devcluster is ready")
}

// Close kills the cluster and removes its files.
func (c *Cluster) Close() error {
	if c.Process != nil {
		c.Kill()
	}
	return os.RemoveAll(c.Dir)
}
