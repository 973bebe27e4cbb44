// Package election chooses one leader among processes, through a Kubernetes Lease. It guarantees:
//
//   - Terms do not overlap. A term runs out a second before any standby may take its Lease. Both
//     sides measure with their own monotonic clock, so wall clocks need not agree.
//   - Epochs only grow, so receivers can refuse a former leader's messages.
//   - Standbys watch the Lease, and take a released one at once.
//   - Losing a term is routine: the process stands by again.
//
// client-go's elector is not used because it has no epochs, no deadline to check before acting,
// and no watch.
package election

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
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
	"github.com/crdbus/crdbus/internal/retry"
	"github.com/crdbus/crdbus/internal/telemetry"
)

// The Leases of the two roles.
const (
	WatcherLease    = "crdbus-watcher"
	DispatcherLease = "crdbus-dispatcher"
)

const (
	// leaseDuration is how long a standby must see the Lease unchanged before it takes it.
	leaseDuration = 5 * time.Second
	// termValidity is how long a leader may act after sending a renewal that succeeded. The rest of
	// leaseDuration covers clocks that run at different speeds, and messages on their way.
	termValidity = 4 * time.Second
	// renewInterval leaves room for two renewals to fail within termValidity.
	renewInterval = time.Second
	// releaseTimeout is the most that an API server which does not answer adds to a shutdown.
	releaseTimeout = 2 * renewInterval
	// A standby whose request failed waits from firstRetry up to renewInterval.
	firstRetry = 50 * time.Millisecond
)

// state is what a candidate is doing. It is also the value of the metric crdbus_leader.
type state int64

const (
	standingBy state = 0
	leading    state = 1
)

// Options says which Lease to compete for.
type Options struct {
	Config *rest.Config
	// Namespace defaults to crdbus-system.
	Namespace string
	Name      string
	Logger    *slog.Logger
}

// Election is one process's candidacy for one Lease.
type Election struct {
	// lease is used only by the goroutine of Run.
	lease      *sharedLease
	readiness  *readiness
	stateGauge metric.Int64Gauge
	log        *slog.Logger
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
		name: name, identity: host + "_" + string(uuid.NewUUID()),
		leases: coordination.Leases(name.Namespace), namespaces: core.Namespaces(),
	}
	return newElection(lease, cmp.Or(options.Logger, slog.Default()))
}

func newElection(lease *sharedLease, log *slog.Logger) (*Election, error) {
	gauge, err := telemetry.Meter().Int64Gauge("crdbus_leader", metric.WithDescription("1 while this process holds the Lease, else 0."))
	if err != nil {
		return nil, fmt.Errorf("make the leader metric: %w", err)
	}
	log = log.With("lease", lease.name.String())
	return &Election{lease: lease, readiness: newReadiness(lease.name, log), stateGauge: gauge, log: log}, nil
}

// Run calls lead once for each term won, until ctx ends or lead fails. lead's context ends when
// the term is lost or ctx ends. The Lease is renewed until lead returns, so lead can hand over
// while its term is valid. Run releases the Lease before it returns.
func (e *Election) Run(ctx context.Context, lead func(context.Context, *Term) error) error {
	defer e.release(ctx)
	e.enter(ctx, standingBy)
	for {
		term := e.standBy(ctx)
		if term == nil {
			return nil
		}
		e.enter(ctx, leading)
		err := e.holdTerm(ctx, term, lead)
		e.enter(ctx, standingBy)
		if err != nil {
			return err
		}
	}
}

// Ready fails while the Lease cannot be read or written. A standby is ready.
func (e *Election) Ready(context.Context) error { return e.readiness.get() }

func (e *Election) enter(ctx context.Context, s state) {
	e.stateGauge.Record(ctx, int64(s), metric.WithAttributes(attribute.String("lease", e.lease.name.Name)))
}

// standBy waits until it wins a term. It returns nil when ctx ends.
func (e *Election) standBy(ctx context.Context) *Term {
	schedule := retry.Schedule(firstRetry, renewInterval)
	for ctx.Err() == nil {
		term, err := e.lease.tryAcquire(ctx)
		if ctx.Err() != nil {
			break
		}
		e.readiness.set(err)
		if term != nil {
			return term
		}
		if err == nil && e.lease.awaitVacancy(ctx) {
			schedule.Reset()
			continue
		}
		retry.Sleep(ctx, schedule.NextBackOff())
	}
	return nil
}

// holdTerm runs lead, and renews the Lease until lead returns or the term is lost.
func (e *Election) holdTerm(ctx context.Context, term *Term, lead func(context.Context, *Term) error) error {
	e.log.Info("leading", "epoch", term.Epoch)
	leadCtx, stepDown := context.WithCancel(ctx)
	defer stepDown()

	var err error
	returned := make(chan struct{})
	go func() {
		defer close(returned)
		err = lead(leadCtx, term)
	}()
	e.keepRenewing(context.WithoutCancel(ctx), term, returned)

	lost := !term.Valid()
	term.end()
	stepDown()
	<-returned
	switch {
	case lost:
		e.log.Warn("lost the lease; standing by", "epoch", term.Epoch)
		return nil
	case ctx.Err() != nil && errors.Is(err, ctx.Err()):
		return nil
	default:
		return err
	}
}

// keepRenewing returns when the term is over or done is closed.
func (e *Election) keepRenewing(ctx context.Context, term *Term, done <-chan struct{}) {
	tick := time.NewTicker(renewInterval)
	defer tick.Stop()
	for term.Valid() {
		select {
		case <-done:
			return
		case <-time.After(time.Until(term.deadline())):
		case <-term.edited:
			e.renew(ctx, term)
		case <-tick.C:
			e.renew(ctx, term)
		}
	}
}

func (e *Election) renew(ctx context.Context, term *Term) {
	ctx, cancel := context.WithDeadline(ctx, term.deadline())
	defer cancel()
	sent := time.Now()
	workers := term.roster.getWanted()
	err := e.lease.renew(ctx, sent, term.note.Load(), workers)
	switch {
	case err == nil:
		term.extend(sent)
		term.roster.confirm(workers)
		e.readiness.set(nil)
	case errors.Is(err, errNotHolder):
		term.end()
	default:
		e.readiness.set(err)
	}
}

func (e *Election) release(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), releaseTimeout)
	defer cancel()
	err := e.lease.release(ctx)
	if err != nil && !errors.Is(err, errNotHolder) {
		e.log.Warn("cannot release the lease; it will expire", "error", err)
	}
}
