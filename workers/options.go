package workers

import (
	"cmp"
	"fmt"
	"log/slog"
	"os"
	"runtime/debug"
	"sync"
	"time"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/nats-io/nats.go"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/runtime"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	clientgoscheme "k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"

	"github.com/crdbus/crdbus/internal/kube"
	"github.com/crdbus/crdbus/workers/internal/digest"
)

const defaultDrainTimeout = 15 * time.Second

// Options configures a Worker. Its zero value uses KUBECONFIG and NATS_URL, and opens no port.
type Options struct {
	// Scheme defaults to the built-in kinds. CustomResourceDefinition is added to any scheme.
	Scheme *runtime.Scheme
	Config *rest.Config

	NATSURL     string
	NATSOptions []nats.Option

	// HTTPListen is where to serve /healthz, /readyz and /metrics.
	HTTPListen string
	Logger     *slog.Logger

	// Instance tells apart two installs of one operator: its controllers are named INSTANCE/NAME.
	// With Namespaces or Selectors and no Instance, one is derived from them.
	Instance string
	// Namespaces confines keys and reads. Cluster-scoped objects stay in reach.
	Namespaces []string
	// Selectors confines the keys and reads of some kinds.
	Selectors []Selector

	// Singleton names a group. All work of the group's controllers goes to one replica, and starts
	// over on the next if that one leaves.
	Singleton string
	// Build names the code. A change resyncs every controller. The default follows the executable.
	Build string
	// CacheBytes bounds the decoded objects that the worker keeps of what it reads again and again. The
	// default is an eighth of the container's memory limit, or 256 MiB if it has none.
	CacheBytes int64
	// DrainTimeout is how long reconciles may go on after Run's context ends. The default is 15 s.
	DrainTimeout time.Duration
}

// withDefaults fills in every default but Instance, which depends on the scope.
func withDefaults(opts Options) (_ Options, err error) {
	opts.Logger = cmp.Or(opts.Logger, slog.Default())
	opts.Build = cmp.Or(opts.Build, executableBuild())
	opts.DrainTimeout = cmp.Or(opts.DrainTimeout, defaultDrainTimeout)
	if opts.CacheBytes < 0 {
		return opts, fmt.Errorf("CacheBytes: %d is negative", opts.CacheBytes)
	}
	opts.CacheBytes = cmp.Or(opts.CacheBytes, defaultCacheBytes())
	if opts.Scheme == nil {
		opts.Scheme = runtime.NewScheme()
		utilruntime.Must(clientgoscheme.AddToScheme(opts.Scheme))
	}
	if !opts.Scheme.IsVersionRegistered(apiextensionsv1.SchemeGroupVersion) {
		utilruntime.Must(apiextensionsv1.AddToScheme(opts.Scheme))
	}
	if opts.Config == nil {
		opts.Config, err = kube.Load("")
	}
	return opts, err
}

// defaultCacheBytes leaves room for the garbage collector, with which a full cache takes up to three times its size.
func defaultCacheBytes() int64 {
	limit, err := memlimit.FromCgroup()
	if err != nil {
		return 256 << 20
	}
	return int64(limit / 8)
}

// executableBuild names this executable by its build information, size and time of modification,
// which are the same for replicas of one image. Hashing the file would delay every start.
var executableBuild = sync.OnceValue(func() string {
	description := ""
	if info, ok := debug.ReadBuildInfo(); ok {
		description = info.String()
	}
	if path, err := os.Executable(); err == nil {
		if file, err := os.Stat(path); err == nil {
			description += fmt.Sprint(file.Size(), file.ModTime().UnixNano())
		}
	}
	return digest.Of(description)
})
