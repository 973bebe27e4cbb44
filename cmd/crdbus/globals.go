package main

import (
	"cmp"
	"fmt"
	"io"
	"log/slog"
	"os"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/crdbus/crdbus/internal/kube"
)

// globals holds the flags that every command takes.
type globals struct {
	kubeconfig  string
	kubeContext string
	// natsURL is empty when the flag is not given. NATS_URL is no flag default, because it may
	// hold a password and --help prints defaults.
	natsURL string
	// namespace is crdbus's own, not the one that kubectl's -n selects.
	namespace string
	logLevel  string
	logFormat string

	// logger is set before any command runs.
	logger *slog.Logger
}

func (g *globals) addFlags(root *cobra.Command) {
	flags := root.PersistentFlags()
	flags.StringVar(&g.kubeconfig, "kubeconfig", "", "kubeconfig file (default $KUBECONFIG, ~/.kube/config, then the pod's service account)")
	flags.StringVar(&g.kubeContext, "context", "", "kubeconfig context (default the current one)")
	flags.StringVar(&g.natsURL, "nats-url", "", "NATS servers, separated by commas (default $NATS_URL)")
	flags.StringVar(&g.namespace, "system-namespace", cmp.Or(os.Getenv("CRDBUS_NAMESPACE"), kube.DefaultNamespace),
		"namespace of crdbus itself and its Leases ($CRDBUS_NAMESPACE)")
	flags.StringVar(&g.logLevel, "log-level", "info", "debug, info, warn or error")
	flags.StringVar(&g.logFormat, "log-format", "text", "text or json")
}

// restConfig finds the cluster as kubectl does.
func (g *globals) restConfig() (*rest.Config, error) {
	return kube.LoadContext(g.kubeconfig, g.kubeContext)
}

// contextNamespace returns the namespace that kubectl would use without -n.
func (g *globals) contextNamespace() (string, error) {
	return kube.ContextNamespace(g.kubeconfig, g.kubeContext)
}

// startLogging sends crdbus's, client-go's and controller-runtime's logs to w.
func (g *globals) startLogging(w io.Writer) error {
	var level slog.Level
	if err := level.UnmarshalText([]byte(g.logLevel)); err != nil {
		return fmt.Errorf("--log-level %q: use debug, info, warn or error", g.logLevel)
	}
	// Below debug, client-go logs request and response bodies, Secrets among them.
	options := &slog.HandlerOptions{Level: max(level, slog.LevelDebug)}

	switch g.logFormat {
	case "text":
		g.logger = slog.New(slog.NewTextHandler(w, options))
	case "json":
		g.logger = slog.New(slog.NewJSONHandler(w, options))
	default:
		return fmt.Errorf("--log-format %q: use text or json", g.logFormat)
	}
	slog.SetDefault(g.logger)
	klog.SetSlogLogger(g.logger)
	ctrllog.SetLogger(logr.FromSlogHandler(g.logger.Handler()))
	return nil
}
