package election

import (
	"cmp"
	"fmt"
	"math"
	"time"
)

// Durations are an election's timers. They have the names, meanings and defaults of controller-runtime's.
type Durations struct {
	// LeaseDuration is how long a Lease must stay unchanged before it has run out.
	LeaseDuration time.Duration
	// RenewDeadline is how long a leader may go on acting once a renewal is due.
	RenewDeadline time.Duration
	// RetryPeriod is the time between renewals.
	RetryPeriod time.Duration
}

// DefaultDurations fill the fields of Durations that are zero.
var DefaultDurations = Durations{LeaseDuration: 15 * time.Second, RenewDeadline: 10 * time.Second, RetryPeriod: 2 * time.Second}

func (d Durations) withDefaults() Durations {
	return Durations{
		LeaseDuration: cmp.Or(d.LeaseDuration, DefaultDurations.LeaseDuration),
		RenewDeadline: cmp.Or(d.RenewDeadline, DefaultDurations.RenewDeadline),
		RetryPeriod:   cmp.Or(d.RetryPeriod, DefaultDurations.RetryPeriod),
	}
}

// Validate fails unless a leader is sure to stop before its Lease runs out. It fills in no defaults.
func (d Durations) Validate() error {
	const longestLease = math.MaxInt32 * time.Second
	switch {
	case d.RetryPeriod <= 0:
		return fmt.Errorf("the election's retry period, %s, must be positive", d.RetryPeriod)
	case d.RenewDeadline <= d.RetryPeriod:
		return fmt.Errorf("the election's renew deadline, %s, must be longer than its retry period, %s", d.RenewDeadline, d.RetryPeriod)
	case d.LeaseDuration <= d.RenewDeadline || d.LeaseDuration-d.RenewDeadline <= d.RetryPeriod:
		return fmt.Errorf("the election's lease duration, %s, must be longer than its renew deadline, %s, plus its retry period, %s",
			d.LeaseDuration, d.RenewDeadline, d.RetryPeriod)
	case d.LeaseDuration > longestLease:
		return fmt.Errorf("the election's lease duration, %s, is longer than a Lease can state", d.LeaseDuration)
	}
	return nil
}

// validity is how long a leader may act after sending a renewal that succeeded. The rest of the
// LeaseDuration covers clocks that run at different speeds, and messages on their way.
func (d Durations) validity() time.Duration { return d.RetryPeriod + d.RenewDeadline }

// overdueAfter is how long a Lease can seem unchanged although its holder is well. That allows for one
// renewal that fails, and for requests that each take latency.
func overdueAfter(retryPeriod, latency time.Duration) time.Duration {
	return 2*retryPeriod + time.Second + 2*latency
}
