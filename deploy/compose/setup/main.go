//go:build unix

// Setup is the one-shot service of docker-compose.yaml. It waits for the cluster, installs crdbus
// and the hook example, and writes credentials for the other containers and for the host.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v4"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"sigs.k8s.io/yaml"

	"github.com/crdbus/crdbus/internal/install"
	"github.com/crdbus/crdbus/internal/kube"
	"github.com/crdbus/crdbus/internal/retry"
)

// The compose file's mounts, and the image's user.
const (
	certsDir  = "/bus/certs"
	sharedDir = "/kube"
	hostDir   = "/host"
	imageUser = 65532
)

const (
	hookURL  = "http://hook:8080/sync"
	patience = 3 * time.Minute
)

type settings struct {
	kubeconfig, server, example              string
	hostPath, hostServer, hostNATS, hostOTLP string
}

func main() {
	var s settings
	flag.StringVar(&s.kubeconfig, "kubeconfig", "", "the cluster's kubeconfig")
	flag.StringVar(&s.server, "server", "", "the API server as containers reach it (default the kubeconfig's)")
	flag.StringVar(&s.example, "example", "", "CompositeController to register for the hook service")
	flag.StringVar(&s.hostPath, "host-path", "", "the host's name for "+hostDir)
	flag.StringVar(&s.hostServer, "host-server", "", "the API server as the host reaches it (default the kubeconfig's)")
	flag.StringVar(&s.hostNATS, "host-nats-url", "", "NATS as the host reaches it")
	flag.StringVar(&s.hostOTLP, "host-otlp-url", "", "the trace collector as the host reaches it")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	ctx, cancel := context.WithTimeout(ctx, patience)
	err := s.run(ctx)
	cancel()
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "setup:", err)
		os.Exit(1)
	}
	fmt.Printf("To use this system from the host: . %s/env\n", s.hostPath)
}

func (s settings) run(ctx context.Context) error {
	var kubeconfig *clientcmdapi.Config
	var config *rest.Config
	var last error
	schedule := retry.Until(ctx, 500*time.Millisecond, 2*time.Second, backoff.WithMaxElapsedTime(backoff.DefaultMaxElapsedTime))
	err := backoff.RetryNotify(func() (err error) {
		if kubeconfig, err = s.loadKubeconfig(); err != nil {
			return err
		}
		if config, err = clientcmd.NewDefaultClientConfig(*withServer(kubeconfig, s.server), nil).ClientConfig(); err != nil {
			return backoff.Permanent(err)
		}
		probe, err := kube.Probe(config)
		if err != nil {
			return backoff.Permanent(err)
		}
		return probe(ctx)
	}, schedule, func(err error, _ time.Duration) {
		last = err
		slog.Info("waiting for the cluster", "reason", err)
	})
	if err != nil {
		return errors.Join(err, last)
	}

	report, err := install.Run(ctx, install.Options{Config: config, Namespace: kube.DefaultNamespace})
	if err != nil {
		return err
	}
	if report.DeferredOff != nil {
		slog.Warn("deferred objects are off", "reason", report.DeferredOff)
	}
	if s.example != "" {
		if err := s.registerExample(ctx, config); err != nil {
			return fmt.Errorf("register the hook example: %w", err)
		}
	}
	shared, err := clientcmd.Write(*withServer(kubeconfig, s.server))
	if err != nil {
		return err
	}
	return errors.Join(writeFile(filepath.Join(sharedDir, "config"), shared, imageUser, imageUser), s.writeForHost(kubeconfig))
}

// loadKubeconfig keeps only the current context. It is not there until the dev cluster has started.
func (s settings) loadKubeconfig() (*clientcmdapi.Config, error) {
	config, err := clientcmd.LoadFromFile(s.kubeconfig)
	if errors.Is(err, syscall.EISDIR) {
		return nil, backoff.Permanent(errors.New("CRDBUS_KUBECONFIG names no file"))
	} else if err != nil {
		return nil, err
	}
	if err := clientcmdapi.MinifyConfig(config); err != nil {
		return nil, err
	}
	for _, user := range config.AuthInfos {
		if user.Exec != nil {
			return nil, backoff.Permanent(fmt.Errorf("containers cannot run the credential plugin %s: use a kubeconfig with a token or a certificate", user.Exec.Command))
		}
	}
	if err := clientcmdapi.FlattenConfig(config); err != nil {
		return nil, backoff.Permanent(fmt.Errorf("%w; make the kubeconfig with kubectl config view --minify --flatten", err))
	}
	return config, nil
}

func withServer(config *clientcmdapi.Config, server string) *clientcmdapi.Config {
	config = config.DeepCopy()
	for _, cluster := range config.Clusters {
		if server != "" {
			cluster.Server = server
		}
	}
	return config
}

func (s settings) registerExample(ctx context.Context, config *rest.Config) error {
	text, err := os.ReadFile(s.example)
	if err != nil {
		return err
	}
	controller := &unstructured.Unstructured{}
	if err := yaml.Unmarshal(text, controller); err != nil {
		return err
	}
	if err := unstructured.SetNestedField(controller.Object, hookURL, "spec", "hooks", "sync", "webhook", "url"); err != nil {
		return err
	}
	client, err := dynamic.NewForConfig(config)
	if err != nil {
		return err
	}
	resource, _ := meta.UnsafeGuessKindToResource(controller.GroupVersionKind())
	_, err = client.Resource(resource).Apply(ctx, controller.GetName(), controller, metav1.ApplyOptions{FieldManager: "compose", Force: true})
	return err
}

// writeForHost gives its files to whoever owns their directory.
func (s settings) writeForHost(kubeconfig *clientcmdapi.Config) error {
	var dir syscall.Stat_t
	if err := syscall.Stat(hostDir, &dir); err != nil {
		return fmt.Errorf("%s: %w", hostDir, err)
	}
	files := map[string][]byte{"env": []byte(s.hostEnvironment())}
	var err error
	if files["kubeconfig"], err = clientcmd.Write(*withServer(kubeconfig, s.hostServer)); err != nil {
		return err
	}
	for _, name := range []string{"ca.crt", "worker.crt", "worker.key", "reader.crt", "reader.key"} {
		if files[name], err = os.ReadFile(filepath.Join(certsDir, name)); err != nil {
			return err
		}
	}
	for name, content := range files {
		if err := writeFile(filepath.Join(hostDir, name), content, int(dir.Uid), int(dir.Gid)); err != nil {
			return err
		}
	}
	return nil
}

// hostEnvironment is a shell script, to be read in the directory of the compose file.
func (s settings) hostEnvironment() string {
	dir := "'" + strings.ReplaceAll(filepath.Clean(s.hostPath), "'", `'\''`) + "'"
	if !filepath.IsAbs(s.hostPath) {
		dir = `"$PWD"/` + dir
	}
	return fmt.Sprintf(`export KUBECONFIG=%[1]s/kubeconfig
export NATS_URL=%[2]s
export NATS_CA=%[1]s/ca.crt NATS_CERT=%[1]s/worker.crt NATS_KEY=%[1]s/worker.key
export OTEL_EXPORTER_OTLP_ENDPOINT=%[3]s
`, dir, s.hostNATS, s.hostOTLP)
}

func writeFile(path string, content []byte, uid, gid int) error {
	if err := os.WriteFile(path, content, 0o600); err != nil {
		return err
	}
	return os.Chown(path, uid, gid)
}
