package election

import (
	"cmp"
	"encoding/json"
	"strconv"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

const (
	epochAnnotation = "crdbus.dev/epoch"
	noteAnnotation  = "crdbus.dev/note"
	termAnnotation  = "crdbus.dev/term"
)

// record is what a leader says of its term in the Lease.
type record struct {
	// Epoch ties the record to one term. An earlier release of crdbus leaves the record in a Lease that it
	// takes, where it is no longer true.
	Epoch       uint64        `json:"epoch"`
	RetryPeriod time.Duration `json:"retryPeriod"`
	// AnswersProbes says that the holder's absence from the bus means something.
	AnswersProbes bool `json:"answersProbes,omitempty"`
	// NoBus says that the holder is alive, and is trying to reconnect to NATS.
	NoBus bool `json:"noBus,omitempty"`
	// EarlierTermsLast is how much longer the terms before this one could last when the record was written.
	EarlierTermsLast time.Duration `json:"earlierTermsLast,omitempty"`
	// Roster is sorted. It is nil if the roster is not known, which differs from an empty one.
	Roster []string `json:"roster,omitzero"`
}

// recordOf gives a record that promises nothing if the Lease is nil, or its holder wrote none.
func recordOf(lease *coordinationv1.Lease) record {
	var r record
	if lease == nil || json.Unmarshal([]byte(lease.Annotations[termAnnotation]), &r) != nil || r.Epoch != epochOf(lease) {
		r = record{Epoch: epochOf(lease)}
	}
	r.RetryPeriod = cmp.Or(r.RetryPeriod, DefaultDurations.RetryPeriod)
	return r
}

func (r record) writeTo(lease *coordinationv1.Lease) {
	text, _ := json.Marshal(r) // Its fields always encode.
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, termAnnotation, string(text))
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, epochAnnotation, strconv.FormatUint(r.Epoch, 10))
}

// epochOf is zero if the Lease is nil. One that some other program made counts as epoch 1, so that the
// next term still knows that it has a predecessor.
func epochOf(lease *coordinationv1.Lease) uint64 {
	if lease == nil {
		return 0
	}
	epoch, _ := strconv.ParseUint(lease.Annotations[epochAnnotation], 10, 63)
	return max(epoch, 1)
}

// holder is empty if the Lease is nil or has been released.
func holder(lease *coordinationv1.Lease) string {
	if lease == nil {
		return ""
	}
	return ptr.Deref(lease.Spec.HolderIdentity, "")
}

// duration is the holder's own LeaseDuration, which need not be this process's.
func duration(lease *coordinationv1.Lease) time.Duration {
	return cmp.Or(time.Duration(ptr.Deref(lease.Spec.LeaseDurationSeconds, 0))*time.Second, DefaultDurations.LeaseDuration)
}
