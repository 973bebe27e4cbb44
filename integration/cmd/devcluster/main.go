//go:build !race

// Devcluster is a Kubernetes control plane in one process: etcd, kube-apiserver with RBAC, and the
// garbage-collector, namespace, service-account and role-aggregation controllers. It has no nodes.
//
// Everything it writes is under --dir, including the kubeconfig. Arguments after "--" go to
// kube-apiserver. With --second, it is only a second API server for the cluster that runs in --dir.
//
// It is left out of race builds, so that "go test -race ./..." does not compile Kubernetes again.
package main

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/kubernetes/cmd/kube-apiserver/app"
)

type settings struct {
	dir         string
	bindAddress net.IP
	port        int
	certNames   []string
	parent      int
	second      bool
}

func main() {
	var s settings
	flags := pflag.NewFlagSet("devcluster", pflag.ExitOnError)
	flags.StringVar(&s.dir, "dir", "", "directory for the cluster's data, credentials and kubeconfig (required)")
	flags.IPVar(&s.bindAddress, "bind-address", net.IPv4(127, 0, 0, 1), "address of the API server; change it only to reach the cluster from containers")
	flags.IntVar(&s.port, "port", 6443, "port of the API server")
	flags.StringSliceVar(&s.certNames, "cert-name", nil, "further host name or IP address for the serving certificate")
	flags.IntVar(&s.parent, "parent", 0, "exit once the process with this id is no longer the parent")
	flags.BoolVar(&s.second, "second", false, "be only a second API server, on the etcd and with the credentials of the cluster that runs in --dir")
	_ = flags.Parse(os.Args[1:]) // exits on an error

	if err := run(s, flags.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "devcluster:", err)
		os.Exit(1)
	}
}

func run(s settings, apiServerFlags []string) (err error) {
	if s.dir == "" {
		return errors.New("--dir is required")
	}
	if s.parent != 0 {
		go exitWithParent(s.parent)
	}
	if s.dir, err = filepath.Abs(s.dir); err != nil {
		return err
	}
	if s.second {
		return s.apiServer("unix://"+s.path(secondSocket), apiServerFlags).Execute()
	}
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return err
	}
	if err := writeCredentials(s); err != nil {
		return fmt.Errorf("write credentials: %w", err)
	}
	etcd, endpoint, err := startEtcd(s)
	if err != nil {
		return fmt.Errorf("start etcd: %w", err)
	}
	defer etcd.Close()
	stopSecond, err := serveSecond(s, etcd.Server)
	if err != nil {
		return fmt.Errorf("serve etcd to a second API server: %w", err)
	}
	defer stopSecond()

	apiServer := s.apiServer(endpoint, apiServerFlags)
	ctx := apiServer.Context() // ends on SIGTERM
	stopped := make(chan error, 2)
	go func() { stopped <- apiServer.Execute() }()
	go func() {
		switch err := startControllers(ctx, s.path(kubeconfigFile)); {
		case err == nil:
			fmt.Printf("devcluster is ready\nexport KUBECONFIG=%s\n", s.path(kubeconfigFile))
		case ctx.Err() == nil:
			stopped <- fmt.Errorf("start controllers: %w", err)
		}
	}()
	return <-stopped
}

func (s settings) apiServer(etcdEndpoint string, furtherFlags []string) *cobra.Command {
	command := app.NewAPIServerCommand()
	command.SetArgs(append(s.apiServerFlags(etcdEndpoint), furtherFlags...))
	return command
}

func (s settings) apiServerFlags(etcdEndpoint string) []string {
	return []string{
		"--etcd-servers=" + etcdEndpoint,
		"--bind-address=" + s.bindAddress.String(),
		"--secure-port=" + strconv.Itoa(s.port),
		"--tls-cert-file=" + s.path(servingCertFile),
		"--tls-private-key-file=" + s.path(servingKeyFile),
		"--token-auth-file=" + s.path(tokensFile),
		"--authorization-mode=RBAC",
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file=" + s.path(signingKeyFile),
		"--service-account-signing-key-file=" + s.path(signingKeyFile),
		"--service-cluster-ip-range=10.96.0.0/16",
		// There are no pods to reach the "kubernetes" Service, and its endpoint may not be loopback.
		"--advertise-address=127.0.0.1",
		"--endpoint-reconciler-type=none",
		// Open watches would otherwise hold up a shutdown for a minute.
		"--shutdown-watch-termination-grace-period=1s",
	}
}

func (s settings) path(name string) string { return filepath.Join(s.dir, name) }

func exitWithParent(parent int) {
	for os.Getppid() == parent {
		time.Sleep(500 * time.Millisecond)
	}
	os.Exit(1)
}
