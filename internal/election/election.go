// Package election chooses one leader among processes, through a Kubernetes Lease.
//
//   - Terms do not overlap: a term runs out a second before any standby may take its Lease. Both
//     sides measure with their own monotonic clock, so wall clocks need not agree.
//   - Epochs only grow, so receivers can refuse a former leader's messages.
//   - Standbys watch the Lease, and take a released one at once.
//   - Losing a term is routine: the process stands by again.
//
// client-go's elector offers neither epochs, a deadline to check before acting, nor a watch.
package election

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/apimachinery/pkg/util/validation"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/crdbus/crdbus/internal/kube"
	"github.com/crdbus/crdbus/internal/telemetry"
)

// The Leases of the two roles.
const (
	WatcherLease    = "crdbus-watcher"
	DispatcherLease = "crdbus-dispatcher"
)

const (
	leaseDuration = 5 * time.Second
	termValidity  = 4 * time.Second
	renewInterval = time.Second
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
	namespace, name string
	identity        string
	leases          coordinationclient.LeaseInterface
	namespaces      coreclient.NamespaceInterface
	logger          *slog.Logger
	throttle        telemetry.Throttle
	leading         metric.Int64Gauge
	// fault is what Ready returns.
	fault atomic.Pointer[error]

	// Only Run's goroutine touches the rest.
	lease     *coordinationv1.Lease // as last seen; nil if there was none
	freeAt    time.Time             // when another holder's term is surely over
	lastEpoch uint64                // the highest ever seen
}

// New checks the options. It makes no request.
func New(options Options) (*Election, error) {
	namespace := cmp.Or(options.Namespace, kube.DefaultNamespace)
	if faults := validation.IsDNS1123Label(namespace); len(faults) > 0 {
		return nil, fmt.Errorf("namespace %q: %s", namespace, strings.Join(faults, "; "))
	}
	if faults := validation.IsDNS1123Subdomain(options.Name); len(faults) > 0 {
		return nil, fmt.Errorf("lease name %q: %s", options.Name, strings.Join(faults, "; "))
	}
	config := rest.CopyConfig(options.Config)
	// A renewal must never queue behind the process's other requests.
	config.QPS, config.RateLimiter = -1, nil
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
	leading, err := telemetry.Meter().Int64Gauge("crdbus_leader", metric.WithDescription("1 while this process holds the Lease, else 0."))
	if err != nil {
		return nil, fmt.Errorf("make the leader metric: %w", err)
	}

	e := &Election{
		namespace:  namespace,
		name:       options.Name,
		identity:   host + "_" + string(uuid.NewUUID()),
		leases:     coordination.Leases(namespace),
		namespaces: core.Namespaces(),
		logger:     cmp.Or(options.Logger, slog.Default()).With("lease", namespace+"/"+options.Name),
		leading:    leading,
	}
	e.fault.Store(new(fmt.Errorf("lease %s/%s has not been read yet", namespace, options.Name)))
	return e, nil
}

// Run calls lead once for each term won, until ctx ends or lead fails. lead's context ends when
// the term is lost or ctx ends. The Lease is renewed until lead returns, so lead can hand over
// while its term is valid; then the Lease is released.
func (e *Election) Run(ctx context.Context, lead func(context.Context, *Term) error) error {
	defer e.release(ctx)
	for {
		e.recordLeading(ctx, 0)
		term := e.campaign(ctx)
		if term == nil {
			return nil
		}
		e.recordLeading(ctx, 1)
		if err := e.serve(ctx, term, lead); err != nil {
			e.recordLeading(ctx, 0)
			return err
		}
	}
}

// Ready fails while the Lease cannot be read or written. A standby is ready.
func (e *Election) Ready(context.Context) error {
	if fault := e.fault.Load(); fault != nil {
		return *fault
	}
	return nil
}

// serve runs lead for one term.
func (e *Election) serve(ctx context.Context, term *Term, lead func(context.Context, *Term) error) error {
	e.logger.Info("leading", "epoch", term.Epoch)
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
	if lost {
		e.logger.Warn("lost the lease; standing by", "epoch", term.Epoch)
		return nil
	}
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		return nil
	}
	return err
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
		case <-term.noted:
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
	err := e.updateOwn(ctx, func(lease *coordinationv1.Lease) {
		lease.Spec.RenewTime = new(metav1.NewMicroTime(sent))
		if note := term.note.Load(); note != nil {
			metav1.SetMetaDataAnnotation(&lease.ObjectMeta, noteAnnotation, *note)
		}
	})
	switch {
	case err == nil:
		term.extend(sent)
		e.report(nil)
	case errors.Is(err, errNotHolder):
		term.end()
	default:
		e.report(err)
	}
}

func (e *Election) release(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*renewInterval)
	defer cancel()
	err := e.updateOwn(ctx, func(lease *coordinationv1.Lease) { lease.Spec.HolderIdentity = nil })
	if err != nil && !errors.Is(err, errNotHolder) {
		e.logger.Warn("cannot release the lease; it will expire", "error", err)
	}
}

var errNotHolder = errors.New("this process does not hold the lease")

// updateOwn changes the Lease if this process holds it. A conflict alone is no loss: a write that
// timed out may have landed, or someone may have labelled the Lease.
func (e *Election) updateOwn(ctx context.Context, change func(*coordinationv1.Lease)) error {
	for holder(e.lease) == e.identity {
		lease := e.lease.DeepCopy()
		change(lease)
		lease, err := e.leases.Update(ctx, lease, metav1.UpdateOptions{})
		if err == nil {
			e.observe(lease)
			return nil
		}
		if !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) {
			return err
		}
		if err := e.read(ctx); err != nil {
			return err
		}
	}
	return errNotHolder
}

// report sets what Ready returns, and logs a fault at a bounded rate.
func (e *Election) report(err error) {
	if err == nil {
		e.fault.Store(nil)
		return
	}
	if apierrors.IsForbidden(err) && !errors.Is(err, errNoNamespace) {
		err = fmt.Errorf("%w; allow get, watch, create and update on leases.coordination.k8s.io in that namespace", err)
	}
	err = fmt.Errorf("lease %s/%s: %w", e.namespace, e.name, err)
	e.fault.Store(&err)
	if e.throttle.Allow(string(apierrors.ReasonForError(err))) {
		e.logger.Warn("cannot use the lease; retrying", "error", err)
	}
}

func (e *Election) recordLeading(ctx context.Context, value int64) {
	e.leading.Record(ctx, value, metric.WithAttributes(attribute.String("lease", e.name)))
}
