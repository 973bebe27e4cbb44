package election

import (
	"context"
	"errors"
	"fmt"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/utils/ptr"
)

var (
	errNoNamespace = errors.New("its namespace does not exist: run `crdbus install`")
	errNotHolder   = errors.New("this process does not hold the lease")
)

// sharedLease reads and writes the Lease for one candidate, and remembers what it saw. Every write names the
// version that was seen, so one that rests on outdated knowledge fails. It is not safe for concurrent use.
type sharedLease struct {
	name       types.NamespacedName
	identity   string
	durations  Durations
	leases     coordinationclient.LeaseInterface
	namespaces coreclient.NamespaceInterface

	// seen is the Lease as it was last seen, and nil if there was none. record is the one in it.
	seen   *coordinationv1.Lease
	record record
	// version is the last resourceVersion seen, and changedAt is when it was first seen.
	version   string
	changedAt time.Time
	// vacantAt is when the term of any other holder is surely over. earlierTermsEnd is the same for the terms
	// that the holder, or one before it, took over by force.
	vacantAt, earlierTermsEnd time.Time
	// lastEpoch is the highest epoch ever seen.
	lastEpoch uint64

	// latency is how long the last successful request took, and timeout is the limit for the next.
	latency, timeout time.Duration
}

func (l *sharedLease) held() bool { return holder(l.seen) == l.identity }

// request gives up on a request that takes much longer than the one before, since another connection
// or API server may answer. A server that is always slow thus gets the time that it needs.
func (l *sharedLease) request(ctx context.Context, send func(context.Context) (*coordinationv1.Lease, error)) error {
	ctx, cancel := context.WithTimeout(ctx, max(l.timeout, l.durations.RenewDeadline/2))
	defer cancel()
	sent := time.Now()
	lease, err := send(ctx)
	took := time.Since(sent)
	l.timeout = min(2*took, l.durations.validity())
	if err == nil {
		l.latency = took
		l.observe(lease)
	}
	return err
}

func (l *sharedLease) read(ctx context.Context) error {
	err := l.request(ctx, func(ctx context.Context) (*coordinationv1.Lease, error) {
		return l.leases.Get(ctx, l.name.Name, metav1.GetOptions{})
	})
	if apierrors.IsNotFound(err) {
		l.observeAbsence()
		return nil
	}
	return err
}

func (l *sharedLease) update(ctx context.Context, lease *coordinationv1.Lease) error {
	return l.request(ctx, func(ctx context.Context) (*coordinationv1.Lease, error) {
		return l.leases.Update(ctx, lease, metav1.UpdateOptions{})
	})
}

// create makes the Lease's namespace too if that is missing.
func (l *sharedLease) create(ctx context.Context, lease *coordinationv1.Lease) error {
	send := func(ctx context.Context) (*coordinationv1.Lease, error) {
		return l.leases.Create(ctx, lease, metav1.CreateOptions{})
	}
	if err := l.request(ctx, send); !apierrors.IsNotFound(err) {
		return err
	}
	limited, cancel := context.WithTimeout(ctx, l.durations.RenewDeadline)
	defer cancel()
	_, err := l.namespaces.Create(limited, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: l.name.Namespace}}, metav1.CreateOptions{})
	if err != nil && !apierrors.IsAlreadyExists(err) {
		return fmt.Errorf("%w (%w)", errNoNamespace, err)
	}
	return l.request(ctx, send)
}

// nextTerm is the term that a claim would begin, if the holder's own is over at holderEnds.
func (l *sharedLease) nextTerm(holderEnds time.Time) *Term {
	now := time.Now()
	term := newTerm(l.name, max(l.lastEpoch+1, uint64(max(now.UnixMilli(), 0))), l.durations.validity(), l.record.Roster)
	term.Previous, term.PreviousEnds = l.lastEpoch, later(holderEnds, l.earlierTermsEnd)
	return term
}

// claim takes the Lease for a term. It reports false, and no error, if the Lease had changed.
func (l *sharedLease) claim(ctx context.Context, r record) (won bool, err error) {
	lease, write := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Namespace: l.name.Namespace, Name: l.name.Name}}, l.create
	if l.seen != nil {
		lease, write = l.seen.DeepCopy(), l.update
		lease.Spec.LeaseTransitions = new(ptr.Deref(lease.Spec.LeaseTransitions, 0) + 1)
	}
	delete(lease.Annotations, noteAnnotation)
	r.writeTo(lease)
	lease.Spec.HolderIdentity = &l.identity
	lease.Spec.LeaseDurationSeconds = new(int32((l.durations.LeaseDuration + time.Second - 1) / time.Second))
	lease.Spec.AcquireTime = new(metav1.NowMicro())
	lease.Spec.RenewTime = lease.Spec.AcquireTime
	err = write(ctx, lease)
	if outdated(err) {
		return false, l.read(ctx)
	}
	return err == nil, err
}

// updateOwn changes the Lease if this process holds it, and otherwise returns errNotHolder. A
// conflict does not show that the Lease is lost, because an earlier write that timed out may have
// landed, or someone may have added a label. So it reads the Lease again and retries.
func (l *sharedLease) updateOwn(ctx context.Context, change func(*coordinationv1.Lease)) error {
	for l.held() {
		lease := l.seen.DeepCopy()
		change(lease)
		if err := l.update(ctx, lease); !outdated(err) {
			return err
		}
		if err := l.read(ctx); err != nil {
			return err
		}
	}
	return errNotHolder
}

// outdated reports whether a write failed because the Lease is not as it was last seen.
func outdated(err error) bool {
	return !errors.Is(err, errNoNamespace) && (apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsNotFound(err))
}

// observeSighting ignores what a watch reports late, as that of an API server that lags does.
func (l *sharedLease) observeSighting(s sighting) {
	if order, err := resourceversion.CompareResourceVersion(s.lease.ResourceVersion, l.version); err != nil || order <= 0 {
		return
	}
	l.observe(s.lease)
	if s.deleted {
		l.observeAbsence()
	}
}

// observe takes the Lease as it has just been seen. Any change to another holder's Lease counts as
// a renewal made now, because the times written in it are by that holder's clock.
func (l *sharedLease) observe(lease *coordinationv1.Lease) {
	if l.seen != nil && l.version == lease.ResourceVersion {
		return
	}
	now := time.Now()
	l.seen, l.record, l.version, l.changedAt = lease, recordOf(lease), lease.ResourceVersion, now
	l.lastEpoch = max(l.lastEpoch, l.record.Epoch)
	l.vacantAt, l.earlierTermsEnd = now, now.Add(l.record.EarlierTermsLast)
	if holder(lease) != "" && !l.held() {
		l.vacantAt = now.Add(duration(lease))
	}
}

// observeAbsence takes note that there is no Lease. If one has been deleted, its holder may not
// have noticed yet, so its term must be waited out.
func (l *sharedLease) observeAbsence() {
	if l.seen != nil {
		l.vacantAt = time.Now().Add(duration(l.seen))
	}
	l.seen, l.record = nil, recordOf(nil)
}

// overdueAfter is how long the Lease can seem unchanged although its holder is well.
func (l *sharedLease) overdueAfter() time.Duration {
	return overdueAfter(l.record.RetryPeriod, l.latency)
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
