package election

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/utils/ptr"
)

const (
	epochAnnotation = "crdbus.dev/epoch"
	noteAnnotation  = "crdbus.dev/note"
)

var (
	errNoNamespace = errors.New("its namespace does not exist: run `crdbus install`")
	errNotHolder   = errors.New("this process does not hold the lease")
)

// sharedLease reads and writes the Lease for one candidate, and remembers what it saw. It is not
// safe for concurrent use.
type sharedLease struct {
	name       types.NamespacedName
	identity   string
	leases     coordinationclient.LeaseInterface
	namespaces coreclient.NamespaceInterface

	// seen is the Lease as it was last seen, and nil if there was none.
	seen *coordinationv1.Lease
	// vacantAt is when any other holder's term is surely over.
	vacantAt time.Time
	// lastEpoch is the highest epoch ever seen.
	lastEpoch uint64
}

// tryAcquire returns neither a term nor an error while another process holds the Lease.
func (l *sharedLease) tryAcquire(ctx context.Context) (*Term, error) {
	ctx, cancel := context.WithTimeout(ctx, termValidity)
	defer cancel()
	if err := l.read(ctx); err != nil {
		return nil, err
	}
	now := time.Now()
	if now.Before(l.vacantAt) {
		return nil, nil
	}

	epoch := max(l.lastEpoch+1, uint64(max(now.UnixMilli(), 0)))
	term := newTerm(l.name, epoch, l.lastEpoch, now)
	term.PreviousEnds = now
	term.Roster, term.RosterKnown = rosterOf(l.seen)
	term.roster.stored = slices.Clone(term.Roster)
	written, err := l.write(ctx, l.claimedFor(term))
	if apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) {
		// Another candidate was quicker.
		return nil, l.read(ctx)
	}
	if err != nil {
		return nil, err
	}
	l.observe(written)
	return term, nil
}

// claimedFor returns the Lease as it must read during term.
func (l *sharedLease) claimedFor(term *Term) *coordinationv1.Lease {
	lease := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Namespace: l.name.Namespace, Name: l.name.Name}}
	if l.seen != nil {
		lease = l.seen.DeepCopy()
		lease.Spec.LeaseTransitions = new(ptr.Deref(lease.Spec.LeaseTransitions, 0) + 1)
	}
	delete(lease.Annotations, noteAnnotation)
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, epochAnnotation, strconv.FormatUint(term.Epoch, 10))
	lease.Spec.HolderIdentity = &l.identity
	lease.Spec.LeaseDurationSeconds = new(int32(leaseDuration / time.Second))
	lease.Spec.AcquireTime = new(metav1.NewMicroTime(term.start))
	lease.Spec.RenewTime = lease.Spec.AcquireTime
	return lease
}

// write updates the Lease or creates it, and creates its namespace too if that is missing.
func (l *sharedLease) write(ctx context.Context, lease *coordinationv1.Lease) (*coordinationv1.Lease, error) {
	if lease.ResourceVersion != "" {
		return l.leases.Update(ctx, lease, metav1.UpdateOptions{})
	}
	created, err := l.leases.Create(ctx, lease, metav1.CreateOptions{})
	if !apierrors.IsNotFound(err) {
		return created, err
	}
	_, err = l.namespaces.Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: l.name.Namespace}}, metav1.CreateOptions{})
	if err != nil && !apierrors.IsAlreadyExists(err) {
		return nil, fmt.Errorf("%w (%w)", errNoNamespace, err)
	}
	return l.leases.Create(ctx, lease, metav1.CreateOptions{})
}

// renew writes the time of a renewal, and the leader's note and roster unless they are nil.
func (l *sharedLease) renew(ctx context.Context, now time.Time, note *string, workers []string) error {
	return l.updateOwn(ctx, func(lease *coordinationv1.Lease) {
		lease.Spec.RenewTime = new(metav1.NewMicroTime(now))
		if workers != nil {
			setRoster(lease, workers)
		}
		if note != nil {
			metav1.SetMetaDataAnnotation(&lease.ObjectMeta, noteAnnotation, *note)
		}
	})
}

// release lets a standby take the Lease at once.
func (l *sharedLease) release(ctx context.Context) error {
	return l.updateOwn(ctx, func(lease *coordinationv1.Lease) { lease.Spec.HolderIdentity = nil })
}

// updateOwn changes the Lease if this process holds it, and otherwise returns errNotHolder. A
// conflict does not show that the Lease is lost, because an earlier write that timed out may have
// landed, or someone may have added a label. So it reads the Lease again and retries.
func (l *sharedLease) updateOwn(ctx context.Context, change func(*coordinationv1.Lease)) error {
	for holder(l.seen) == l.identity {
		lease := l.seen.DeepCopy()
		change(lease)
		written, err := l.leases.Update(ctx, lease, metav1.UpdateOptions{})
		if err == nil {
			l.observe(written)
			return nil
		}
		if !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) {
			return err
		}
		if err := l.read(ctx); err != nil {
			return err
		}
	}
	return errNotHolder
}

func (l *sharedLease) read(ctx context.Context) error {
	lease, err := l.leases.Get(ctx, l.name.Name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		l.observeAbsence()
	case err != nil:
		return err
	default:
		l.observe(lease)
	}
	return nil
}

// awaitVacancy watches the Lease until it can be taken. It reports false if the watch ended first.
func (l *sharedLease) awaitVacancy(ctx context.Context) bool {
	// The timer cancels the request itself, so that even a watch which hangs while it opens cannot
	// keep a standby from a vacant Lease.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	vacant := time.AfterFunc(time.Until(l.vacantAt), cancel)
	defer vacant.Stop()

	if changes, err := l.leases.Watch(ctx, metav1.SingleObject(metav1.ObjectMeta{Name: l.name.Name})); err == nil {
		defer changes.Stop()
		for change := range changes.ResultChan() {
			lease, ok := change.Object.(*coordinationv1.Lease)
			if !ok {
				break
			}
			if change.Type == watch.Deleted {
				l.observeAbsence()
			} else {
				l.observe(lease)
			}
			vacant.Reset(time.Until(l.vacantAt))
		}
	}
	return !time.Now().Before(l.vacantAt)
}

// observe takes the Lease as it has just been seen. Any change to another holder's Lease counts as
// a renewal made now, because the times written in it are by that holder's clock.
func (l *sharedLease) observe(lease *coordinationv1.Lease) {
	changed := l.seen == nil || l.seen.ResourceVersion != lease.ResourceVersion
	l.seen = lease

	// A Lease that some other program made has no epoch. It counts as epoch 1, so that the next
	// term still knows that it has a predecessor.
	epoch, _ := strconv.ParseUint(lease.Annotations[epochAnnotation], 10, 63)
	l.lastEpoch = max(l.lastEpoch, epoch, 1)
	switch {
	case holder(lease) == "" || holder(lease) == l.identity:
		l.vacantAt = time.Time{}
	case changed:
		l.vacantAt = time.Now().Add(duration(lease))
	}
}

// observeAbsence takes note that there is no Lease. If one has been deleted, its holder may not
// have noticed yet, so its term must be waited out.
func (l *sharedLease) observeAbsence() {
	if l.seen != nil {
		l.vacantAt = time.Now().Add(duration(l.seen))
	}
	l.seen = nil
}

// holder is empty if the Lease is nil or has been released.
func holder(lease *coordinationv1.Lease) string {
	if lease == nil {
		return ""
	}
	return ptr.Deref(lease.Spec.HolderIdentity, "")
}

// duration respects a holder that asks for longer than leaseDuration.
func duration(lease *coordinationv1.Lease) time.Duration {
	return max(leaseDuration, time.Duration(ptr.Deref(lease.Spec.LeaseDurationSeconds, 0))*time.Second)
}
