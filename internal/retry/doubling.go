package retry

import "time"

// Doubling gives the wait after a number of failed attempts: first, then twice that, and so on up to
// longest. It has no state and no jitter, so a back-off can carry on from a stored count.
func Doubling(first, longest time.Duration, attempts int) time.Duration {
	if doublings := max(attempts-1, 0); doublings < 62 && first <= longest>>doublings {
		return first << doublings
	}
	return longest
}
