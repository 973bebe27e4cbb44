package election

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/cenkalti/backoff/v4"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/utils/ptr"
)

const (
	epochAnnotation = "crdbus.dev/epoch"
	noteAnnotation  = "crdbus.dev/note"
)

var errNoNamespace = errors.New("its namespace does not exist: run `crdbus install`")

// campaign stands by until it wins a term. It returns nil when ctx ends.
func (e *Election) campaign(ctx context.Context) *Term {
	retry := backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(50*time.Millisecond), backoff.WithMaxInterval(renewInterval), backoff.WithMaxElapsedTime(0))
	for ctx.Err() == nil {
		term, err := e.tryAcquire(ctx)
		if ctx.Err() != nil {
			break
		}
		e.report(err)
		if term != nil {
			return term
		}
		if err == nil && e.awaitVacancy(ctx) {
			retry.Reset()
			continue
		}
		select {
		case <-ctx.Done():
		case <-time.After(retry.NextBackOff()):
		}
	}
	return nil
}

// tryAcquire returns neither a term nor an error while another process holds the Lease.
func (e *Election) tryAcquire(ctx context.Context) (*Term, error) {
	ctx, cancel := context.WithTimeout(ctx, termValidity)
	defer cancel()
	if err := e.read(ctx); err != nil {
		return nil, err
	}
	sent := time.Now()
	if sent.Before(e.freeAt) {
		return nil, nil
	}

	name := types.NamespacedName{Namespace: e.namespace, Name: e.name}
	term := newTerm(name, max(e.lastEpoch+1, uint64(max(sent.UnixMilli(), 0))), e.lastEpoch, sent)
	lease, err := e.write(ctx, e.claim(term))
	if apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) {
		return nil, e.read(ctx)
	}
	if err != nil {
		return nil, err
	}
	e.observe(lease)
	return term, nil
}

// claim returns the Lease as it reads during term.
func (e *Election) claim(term *Term) *coordinationv1.Lease {
	lease := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Namespace: e.namespace, Name: e.name}}
	if e.lease != nil {
		lease = e.lease.DeepCopy()
		lease.Spec.LeaseTransitions = new(ptr.Deref(lease.Spec.LeaseTransitions, 0) + 1)
	}
	delete(lease.Annotations, noteAnnotation)
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, epochAnnotation, strconv.FormatUint(term.Epoch, 10))
	lease.Spec.HolderIdentity = &e.identity
	lease.Spec.LeaseDurationSeconds = new(int32(leaseDuration / time.Second))
	lease.Spec.AcquireTime = new(metav1.NewMicroTime(term.start))
	lease.Spec.RenewTime = lease.Spec.AcquireTime
	return lease
}

func (e *Election) write(ctx context.Context, lease *coordinationv1.Lease) (*coordinationv1.Lease, error) {
	if lease.ResourceVersion != "" {
		return e.leases.Update(ctx, lease, metav1.UpdateOptions{})
	}
	created, err := e.leases.Create(ctx, lease, metav1.CreateOptions{})
	if !apierrors.IsNotFound(err) {
		return created, err
	}
	_, err = e.namespaces.Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: e.namespace}}, metav1.CreateOptions{})
	if err != nil && !apierrors.IsAlreadyExists(err) {
		return nil, fmt.Errorf("%w (%w)", errNoNamespace, err)
	}
	return e.leases.Create(ctx, lease, metav1.CreateOptions{})
}

func (e *Election) read(ctx context.Context) error {
	lease, err := e.leases.Get(ctx, e.name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		e.observe(nil)
	case err != nil:
		return err
	default:
		e.observe(lease)
	}
	return nil
}

// awaitVacancy follows the Lease until it can be taken. It reports false if the watch ended first.
func (e *Election) awaitVacancy(ctx context.Context) bool {
	// A watch that hangs while it opens must not keep a standby from the Lease.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	vacant := time.AfterFunc(time.Until(e.freeAt), cancel)
	defer vacant.Stop()

	if changes, err := e.leases.Watch(ctx, metav1.SingleObject(metav1.ObjectMeta{Name: e.name})); err == nil {
		defer changes.Stop()
		for change := range changes.ResultChan() {
			lease, ok := change.Object.(*coordinationv1.Lease)
			if !ok {
				break
			}
			if change.Type == watch.Deleted {
				lease = nil
			}
			e.observe(lease)
			vacant.Reset(time.Until(e.freeAt))
		}
	}
	return !time.Now().Before(e.freeAt)
}

// observe records the Lease as just seen; nil means that there is none.
func (e *Election) observe(lease *coordinationv1.Lease) {
	before := e.lease
	e.lease = lease
	if lease == nil {
		if before != nil {
			// Whoever held it last may not have noticed yet.
			e.freeAt = time.Now().Add(duration(before))
		}
		return
	}

	// A Lease that someone else made has no epoch, but its holder is a predecessor all the same.
	epoch, _ := strconv.ParseUint(lease.Annotations[epochAnnotation], 10, 63)
	e.lastEpoch = max(e.lastEpoch, epoch, 1)
	switch {
	case holder(lease) == "" || holder(lease) == e.identity:
		e.freeAt = time.Time{}
	case before == nil || before.ResourceVersion != lease.ResourceVersion:
		e.freeAt = time.Now().Add(duration(lease))
	}
}

func holder(lease *coordinationv1.Lease) string {
	if lease == nil {
		return ""
	}
	return ptr.Deref(lease.Spec.HolderIdentity, "")
}

func duration(lease *coordinationv1.Lease) time.Duration {
	return max(leaseDuration, time.Duration(ptr.Deref(lease.Spec.LeaseDurationSeconds, 0))*time.Second)
}
