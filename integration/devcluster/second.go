package devcluster

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/crdbus/crdbus/integration/process"
)

// Second is a further API server on a cluster's etcd. It accepts the cluster's credentials, and has
// caches of its own, which Lag can make fall behind. A cluster has at most one.
type Second struct {
	// Process is the latest run.
	*process.Process
	// URL is the server's address, which stays the same across restarts.
	URL string

	cluster *Cluster
	port    int
}

// StartSecond returns a second API server once it is ready. Kill it before the cluster is closed.
func (c *Cluster) StartSecond(ctx context.Context) (*Second, error) {
	port, err := process.FreePort()
	if err != nil {
		return nil, err
	}
	s := &Second{URL: fmt.Sprintf("https://127.0.0.1:%d", port), cluster: c, port: port}
	if err := s.Restart(ctx); err != nil {
		return nil, err
	}
	return s, nil
}

// Restart kills the server if it is running, and returns once it is ready again. The cluster must be up.
func (s *Second) Restart(ctx context.Context) error {
	binary, err := Binary()
	if err != nil {
		return err
	}
	if s.Process != nil {
		s.Kill()
	}
	args := []string{"--second", "--dir", s.cluster.Dir, "--port", strconv.Itoa(s.port), "--parent", strconv.Itoa(os.Getpid()), "--"}
	cmd := exec.Command(binary, append(args, s.cluster.options.APIServerFlags...)...)
	if s.Process, err = process.Start(cmd, filepath.Join(s.cluster.Dir, "second-log")); err != nil {
		return err
	}
	if err := s.awaitReady(ctx); err != nil {
		s.Kill()
		return fmt.Errorf("start a second API server: %w. Its last lines:\n%s", err, process.Tail(s.Log()))
	}
	return nil
}

func (s *Second) awaitReady(ctx context.Context) error {
	config, err := clientcmd.BuildConfigFromFlags(s.URL, s.cluster.Kubeconfig)
	if err != nil {
		return err
	}
	config.QPS = -1
	client, err := discovery.NewDiscoveryClientForConfig(config)
	if err != nil {
		return err
	}
	return wait.PollUntilContextCancel(ctx, 100*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		if s.Exited() {
			return false, os.ErrProcessDone
		}
		return client.RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error() == nil, nil
	})
}

// Lag keeps etcd's events from the server until catchUp is called. Meanwhile its writes succeed, but
// its watches are silent, and it serves kinds and cached reads as they were.
func (s *Second) Lag() (catchUp func()) {
	etcd := s.cluster.Process
	etcd.Signal(syscall.SIGUSR1)
	return func() { etcd.Signal(syscall.SIGUSR2) }
}
