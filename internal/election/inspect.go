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

// Leadership is what a Lease tells an onlooker.
type Leadership struct {
	// Alive says that a holder is renewing the Lease.
	Alive bool
	// RenewedAt is by the holder's clock, and zero if there is no Lease.
	RenewedAt time.Time
	// Note is the holder's last Term.Note.
	Note string
}

// inspectPatience is long enough for a living leader to renew its Lease.
const inspectPatience = 2 * renewInterval

// Inspect says whether a Lease has a leader. A renewal may look old only because the leader's clock
// differs, so in that case Inspect waits up to two seconds for the next one.
func Inspect(ctx context.Context, client coordinationclient.LeasesGetter, name types.NamespacedName) (Leadership, error) {
	var first *coordinationv1.Lease
	var leadership Leadership
	giveUp := time.Now().Add(inspectPatience)
	err := wait.PollUntilContextCancel(ctx, renewInterval/4, true, func(ctx context.Context) (bool, error) {
		lease, err := client.Leases(name.Namespace).Get(ctx, name.Name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			return true, nil
		}
		if err != nil || lease.Spec.RenewTime == nil {
			return true, err
		}
		if first == nil {
			first = lease
		}
		leadership = Leadership{RenewedAt: lease.Spec.RenewTime.Time, Note: lease.Annotations[noteAnnotation]}
		recent := time.Since(leadership.RenewedAt).Abs() < duration(lease)
		renewedSinceFirst := !lease.Spec.RenewTime.Equal(first.Spec.RenewTime)
		held := holder(lease) != ""
		leadership.Alive = held && (recent || renewedSinceFirst)
		return leadership.Alive || !held || time.Now().After(giveUp), nil
	})
	return leadership, err
}
