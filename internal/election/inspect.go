package election

import (
	"context"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
)

// Leadership is what a Lease tells an onlooker. Its times are by the holder's clock.
type Leadership struct {
	// Alive says that a holder is renewing the Lease.
	Alive bool
	// NoBus says that the holder could not reach NATS when it last did.
	NoBus bool
	// RenewedAt is zero if there is no Lease.
	RenewedAt time.Time
	// RunsOutAt is when any standby may take the Lease. It is zero if the Lease has been released.
	RunsOutAt time.Time
	// Note is the holder's last Term.Note.
	Note string
}

// Inspect says whether a Lease has a leader. It goes by the holder's RetryPeriod, so it tells that a leader
// is gone long before the Lease runs out. A renewal may look old only because the leader's clock
// differs, so in that case Inspect waits for the next one: 2.5 s on default settings.
func Inspect(ctx context.Context, client coordinationclient.LeasesGetter, name types.NamespacedName) (Leadership, error) {
	var first *coordinationv1.Lease
	var leadership Leadership
	began := time.Now()
	err := wait.PollUntilContextCancel(ctx, checkInterval, true, func(ctx context.Context) (bool, error) {
		sent := time.Now()
		lease, err := client.Leases(name.Namespace).Get(ctx, name.Name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			return true, nil
		}
		if err != nil || lease.Spec.RenewTime == nil {
			return true, err
		}
		latency, r := time.Since(sent), recordOf(lease)
		leadership = Leadership{NoBus: r.NoBus, RenewedAt: lease.Spec.RenewTime.Time, Note: lease.Annotations[noteAnnotation]}
		if holder(lease) == "" {
			return true, nil
		}
		if first == nil {
			first = lease
		}
		recent := time.Since(leadership.RenewedAt).Abs() < overdueAfter(r.RetryPeriod, latency)
		leadership.Alive = recent || !lease.Spec.RenewTime.Equal(first.Spec.RenewTime)
		leadership.RunsOutAt = leadership.RenewedAt.Add(duration(lease))
		return leadership.Alive || sent.Sub(began) > r.RetryPeriod+r.RetryPeriod/4+latency, nil
	})
	return leadership, err
}
