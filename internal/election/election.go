// Package election chooses one leader among processes. A Kubernetes Lease decides, with
// controller-runtime's patience, and the bus makes it quick. It guarantees:
//
//   - Epochs only grow, so receivers can refuse a former leader's messages.
//   - No earlier term is valid after a term's PreviousEnds. Each process measures with its own
//     monotonic clock, so wall clocks need not agree.
//   - A slow or absent API server or bus ends no term. A leader that cannot renew its Lease stands
//     still, and goes on if nobody has taken its place.
//   - A standby takes a released Lease at once. It takes one that has not run out only on evidence that
//     the holder is dead, paused or cut off, and on a split bus only on the side that has the work.
//   - Losing a term is routine: the process stands by again.
//
// client-go's elector is not used because it has no epochs, no deadline to check before acting,
// and no watch.
package election

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/apimachinery/pkg/util/validation"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/crdbus/crdbus/internal/kube"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/telemetry"
)

// The Leases of the two roles.
const (
	WatcherLease    = "crdbus-watcher"
	DispatcherLease = "crdbus-dispatcher"
)

const (
	// checkInterval is the time between a standby's probes, and between a candidate's looks at its timers.
	checkInterval = 200 * time.Millisecond
	// A failed request is repeated after firstRetry, and then less often, up to the RetryPeriod.
	firstRetry = 100 * time.Millisecond
)

// Options says which Lease to compete for, and how.
type Options struct {
	Config *rest.Config
	// Namespace defaults to crdbus-system.
	Namespace string
	Name      string
	Durations Durations

	// Join puts the candidate on the bus. It is nil if the candidates share none.
	Join func(identity string) (protocol.Candidate, error)
	// Warm, if it is set, says whether the candidate is ready to lead. If not, it lets a warm one go first.
	Warm func() bool
	// LockDir, if it is set, is a directory through which candidates that share it see each other die.
	LockDir string

	Logger *slog.Logger
}

// Election is one process's candidacy for one Lease.
type Election struct {
	// Only the goroutine of Run makes requests through lease, or looks at what it saw.
	lease     *sharedLease
	sightings chan sighting
	// term is nil while the candidate stands by.
	term atomic.Pointer[Term]

	join    func(identity string) (protocol.Candidate, error)
	lookout *lookout
	locks   lockDir

	readiness   *readiness
	leaderGauge metric.Int64Gauge
	log         *slog.Logger
}

// New checks the options. It makes no request.
func New(options Options) (*Election, error) {
	name := types.NamespacedName{Namespace: cmp.Or(options.Namespace, kube.DefaultNamespace), Name: options.Name}
	if faults := validation.IsDNS1123Label(name.Namespace); len(faults) > 0 {
		return nil, fmt.Errorf("namespace %q: %s", name.Namespace, strings.Join(faults, "; "))
	}
	if faults := validation.IsDNS1123Subdomain(name.Name); len(faults) > 0 {
		return nil, fmt.Errorf("lease name %q: %s", name.Name, strings.Join(faults, "; "))
	}
	durations := options.Durations.withDefaults()
	if err := durations.Validate(); err != nil {
		return nil, err
	}
	config := rest.CopyConfig(options.Config)
	// A renewal must never queue behind the process's other requests.
	config.QPS = -1
	config.RateLimiter = nil
	coordination, err := coordinationclient.NewForConfig(config)
	if err != nil {
		return nil, fmt.Errorf("make a Lease client: %w", err)
	}
	core, err := coreclient.NewForConfig(config)
	if err != nil {
		return nil, fmt.Errorf("make a namespace client: %w", err)
	}
	host, err := os.Hostname()
	if err != nil {
		return nil, fmt.Errorf("name this candidate: %w", err)
	}
	lease := &sharedLease{
		name: name, identity: host + "_" + string(uuid.NewUUID()), durations: durations,
		leases: coordination.Leases(name.Namespace), namespaces: core.Namespaces(),
	}
	return newElection(lease, options)
}

func newElection(lease *sharedLease, options Options) (*Election, error) {
	gauge, err := telemetry.Meter().Int64Gauge("crdbus_leader", metric.WithDescription("1 while this process holds the Lease, else 0."))
	if err != nil {
		return nil, fmt.Errorf("make the leader metric: %w", err)
	}
	log := cmp.Or(options.Logger, slog.Default()).With("lease", lease.name.String())
	return &Election{
		lease: lease, sightings: make(chan sighting, 1),
		join: options.Join, lookout: newLookout(options.Warm, log), locks: lockDir(options.LockDir),
		readiness: newReadiness(lease.name, lease.durations.RenewDeadline, log), leaderGauge: gauge, log: log,
	}, nil
}

// Run calls lead once for each term won, until ctx ends or lead fails. lead's context ends when
// the term is lost or ctx ends. The Lease is renewed until lead returns, so lead can hand over
// while its term is valid. Run releases the Lease before it returns. It can be called once.
func (e *Election) Run(ctx context.Context, lead func(context.Context, *Term) error) error {
	defer e.locks.hold(e.lease.identity)()

	// A leader that is handing over must still answer probes, and hear of a successor.
	untilReleased, released := context.WithCancel(context.WithoutCancel(ctx))
	var running sync.WaitGroup
	defer running.Wait()
	defer released()
	if e.join != nil {
		bus, err := e.join(e.lease.identity)
		if err != nil {
			return err
		}
		e.lookout.bus = bus
		running.Go(func() { e.lookout.run(untilReleased, e.term.Load) })
	}
	running.Go(func() { e.watchLease(untilReleased) })

	var last *Term
	defer func() { e.release(untilReleased, last) }()
	e.recordLeading(ctx, false)
	for term := e.standBy(ctx); term != nil; term = e.standBy(ctx) {
		last = term
		if err := e.holdTerm(ctx, term, lead); err != nil {
			return err
		}
	}
	return nil
}

// Ready fails until the Lease has been read, if rights to it are missing, and once requests for it have
// failed for the RenewDeadline. A standby is ready.
func (e *Election) Ready(context.Context) error { return e.readiness.get() }

func (e *Election) recordLeading(ctx context.Context, leading bool) {
	var value int64
	if leading {
		value = 1
	}
	e.leaderGauge.Record(ctx, value, metric.WithAttributes(attribute.String("lease", e.lease.name.Name)))
}

// recordFor is what the Lease should say of term now.
func (e *Election) recordFor(term *Term) record {
	link := e.lookout.getLink()
	return record{
		Epoch: term.Epoch, RetryPeriod: e.lease.durations.RetryPeriod, AnswersProbes: link.probesWork, NoBus: link.down,
		EarlierTermsLast: max(time.Until(term.PreviousEnds), 0), Roster: term.roster.getWanted(),
	}
}
