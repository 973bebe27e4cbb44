// Package hooks runs Metacontroller's CompositeControllers and DecoratorControllers on a worker, so
// that a controller can be a webhook written in any language.
//
// Controllers start, change and stop with their objects. Each waits for the kinds that it names and
// starts when they arrive. Children, finalizers and revisions are marked as Metacontroller marks
// them, so either program can take over from the other. A failing hook changes no child and delays
// no other controller. Deleting a controller leaves its children and its finalizers. crdbus status
// shows those finalizers, and whatever else keeps a controller from working.
package hooks

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes/scheme"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/flowcontrol"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/hooks/internal/api"
	"github.com/crdbus/crdbus/workers/hooks/internal/syncer"
)

// ApplyStrategy is how children are written.
type ApplyStrategy string

// The apply strategies.
const (
	// DynamicApply merges with a last-applied annotation, then updates.
	DynamicApply ApplyStrategy = "dynamic-apply"
	// ServerSideApply sends forced applies.
	ServerSideApply ApplyStrategy = "server-side-apply"
)

// Options apply to every controller. A zero field takes its value from [Defaults].
type Options struct {
	// Selector picks the controller objects that this worker runs. Nil picks all.
	Selector labels.Selector
	// Namespace holds one ConfigMap for each controller, which outlives its object until its
	// finalizers have gone. It also tells this installation's writes from another's.
	Namespace string
	// Config is for reading hooks' credentials. With the default, the worker's own, each check of a
	// Secret makes the worker withhold the errors of the reconciles that run at that moment.
	Config *rest.Config
	// Concurrency is how many parents of one controller and kind a replica syncs at once.
	Concurrency int
	// ResyncPeriod is the longest time between two syncs of a parent.
	ResyncPeriod  time.Duration
	ApplyStrategy ApplyStrategy
	// FieldManager is that of server-side applies.
	FieldManager string
	// MaxReplyBytes is the size past which a hook's reply is refused.
	MaxReplyBytes int64
	// QPS and Burst limit a replica's requests for parents and children. A QPS of zero or less is no limit.
	QPS   float32
	Burst int
	// EventQPS and EventBurst limit the Events about each object.
	EventQPS   float32
	EventBurst int
	Logger     *slog.Logger
}

// Defaults returns the options that apply where none are given.
func Defaults() Options {
	return Options{
		Selector: labels.Everything(), Namespace: "crdbus-system", Concurrency: 5, ResyncPeriod: 30 * time.Minute,
		ApplyStrategy: DynamicApply, FieldManager: "metacontroller", MaxReplyBytes: 32 << 20,
		Burst: 10, EventQPS: 1.0 / 300, EventBurst: 25, Logger: slog.Default(),
	}
}

// Host runs the controller objects of a cluster on one worker.
type Host struct {
	services
	events record.EventBroadcaster

	running sync.WaitGroup
	mu      sync.Mutex
	runners map[api.ID]*runner
}

// services is what a host and each of its runners work with. It never changes.
type services struct {
	cluster   *syncer.Cluster
	selector  labels.Selector
	logger    *slog.Logger
	core      corev1client.CoreV1Interface
	dynamic   dynamic.Interface
	metadata  metadata.Interface
	discovery *discovery.DiscoveryClient
	records   records
}

// New prepares a host. It makes no request.
func New(worker *workers.Worker, options Options) (*Host, error) {
	defaults := Defaults()
	if options.Selector == nil {
		options.Selector = defaults.Selector
	}
	strategy := cmp.Or(options.ApplyStrategy, defaults.ApplyStrategy)
	if strategy != DynamicApply && strategy != ServerSideApply {
		return nil, fmt.Errorf("hooks: the apply strategy %q is neither %s nor %s", strategy, DynamicApply, ServerSideApply)
	}
	if options.Concurrency < 0 || options.ResyncPeriod < 0 || options.MaxReplyBytes < 0 || options.Burst < 0 || options.EventQPS < 0 || options.EventBurst < 0 {
		return nil, errors.New("hooks: the concurrency, resync period, reply size, bursts and event rate must not be negative")
	}
	config := worker.Config()
	core, coreErr := corev1client.NewForConfig(config)
	dynamicClient, dynamicErr := dynamic.NewForConfig(config)
	metadataClient, metadataErr := metadata.NewForConfig(config)
	discoveryClient, discoveryErr := discovery.NewDiscoveryClientForConfig(config)
	credentials, credentialsErr := credentialReader(cmp.Or(options.Config, config))
	if err := cmp.Or(coreErr, dynamicErr, metadataErr, discoveryErr, credentialsErr); err != nil {
		return nil, fmt.Errorf("hooks: %w", err)
	}
	limiter := flowcontrol.NewFakeAlwaysRateLimiter()
	if options.QPS > 0 {
		limiter = flowcontrol.NewTokenBucketRateLimiter(options.QPS, cmp.Or(options.Burst, defaults.Burst))
	}
	events := record.NewBroadcaster(record.WithCorrelatorOptions(record.CorrelatorOptions{
		QPS: cmp.Or(options.EventQPS, defaults.EventQPS), BurstSize: cmp.Or(options.EventBurst, defaults.EventBurst),
	}))
	namespace := cmp.Or(options.Namespace, defaults.Namespace)
	shared := services{
		cluster: syncer.NewCluster(syncer.Settings{
			Worker:          worker,
			Recorder:        events.NewRecorder(scheme.Scheme, corev1.EventSource{Component: "metacontroller"}),
			Limiter:         limiter,
			Concurrency:     cmp.Or(options.Concurrency, defaults.Concurrency),
			ResyncPeriod:    cmp.Or(options.ResyncPeriod, defaults.ResyncPeriod),
			ServerSideApply: strategy == ServerSideApply,
			FieldManager:    cmp.Or(options.FieldManager, defaults.FieldManager),
			UpdateManager:   syncer.ManagerPrefix + namespace,
			Credentials:     credentials,
			Dynamic:         dynamicClient,
			MaxReplyBytes:   cmp.Or(options.MaxReplyBytes, defaults.MaxReplyBytes),
		}),
		selector:  options.Selector,
		logger:    cmp.Or(options.Logger, defaults.Logger),
		core:      core,
		dynamic:   dynamicClient,
		metadata:  metadataClient,
		discovery: discoveryClient,
		records:   records{core.ConfigMaps(namespace)},
	}
	return &Host{services: shared, events: events, runners: map[api.ID]*runner{}}, nil
}

// credentialReader reads Secrets and ConfigMaps, and needs no discovery to do so.
func credentialReader(config *rest.Config) (client.Reader, error) {
	mapper := meta.NewDefaultRESTMapper(nil)
	mapper.Add(corev1.SchemeGroupVersion.WithKind("Secret"), meta.RESTScopeNamespace)
	mapper.Add(corev1.SchemeGroupVersion.WithKind("ConfigMap"), meta.RESTScopeNamespace)
	return client.New(config, client.Options{Mapper: mapper})
}

// Run follows the controller objects until ctx ends. Call it once, alongside the worker's Run,
// which does the syncing and drains it. Faults are reported and retried, so it returns nil.
func (h *Host) Run(ctx context.Context) error {
	h.events.StartRecordingToSink(&corev1client.EventSinkImpl{Interface: h.core.Events("")})
	defer h.events.Shutdown()
	h.running.Go(func() { h.follow(ctx, api.Composite) })
	h.running.Go(func() { h.follow(ctx, api.Decorator) })
	h.running.Go(func() { h.revisit(ctx) })
	h.running.Wait()
	return nil
}
