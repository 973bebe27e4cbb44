package election

import (
	"context"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/crdbus/crdbus/internal/retry"
)

// sighting is the Lease as a watch reported it, perhaps long after it was so.
type sighting struct {
	lease   *coordinationv1.Lease
	deleted bool
}

// watchLease keeps the latest sighting in e.sightings until ctx ends. It only makes the election
// quicker: if the watch hangs or lags, requests find out the same.
func (e *Election) watchLease(ctx context.Context) {
	schedule := retry.Schedule(firstRetry, e.lease.durations.RetryPeriod)
	for {
		began := time.Now()
		if changes, err := e.lease.leases.Watch(ctx, metav1.SingleObject(metav1.ObjectMeta{Name: e.lease.name.Name})); err == nil {
			e.follow(changes)
		}
		if time.Since(began) > e.lease.durations.LeaseDuration {
			schedule.Reset()
		}
		if !retry.Sleep(ctx, schedule.NextBackOff()) {
			return
		}
	}
}

func (e *Election) follow(changes watch.Interface) {
	defer changes.Stop()
	for change := range changes.ResultChan() {
		lease, ok := change.Object.(*coordinationv1.Lease)
		if !ok {
			return
		}
		// Run may be waiting for a slow renewal, and a deposed leader must not wait with it.
		if term := e.term.Load(); term != nil {
			term.hearEpoch(epochOf(lease))
		}
		select {
		case <-e.sightings:
		default:
		}
		e.sightings <- sighting{lease: lease, deleted: change.Type == watch.Deleted}
	}
}
