package main

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"
)

// counts is what a run has seen.
type counts struct {
	edits, longEdits int
	// The waits leave out the long edits.
	medianWait, longestWait time.Duration

	// A calm run has none of the rest.
	leaderChanges, lostLeases, cancelled, resyncs, needless, missed, crashes int
}

type count struct {
	of string
	n  int
}

func (c counts) signs() []count {
	return []count{
		{"changes of leader", c.leaderChanges}, {"lost leases", c.lostLeases}, {"cancelled reconciles", c.cancelled},
		{"resyncs", c.resyncs}, {"reconciles of unchanged objects", c.needless}, {"missed edits", c.missed},
		{"processes that ended", c.crashes},
	}
}

const calm = "calm"

// upsets names the signs that are not zero.
func (c counts) upsets() string {
	var found []string
	for _, sign := range c.signs() {
		if sign.n != 0 {
			found = append(found, fmt.Sprintf("%s: %d", sign.of, sign.n))
		}
	}
	return cmp.Or(strings.Join(found, ", "), calm)
}

func (c counts) verdict() error {
	if upsets := c.upsets(); upsets != calm {
		return errors.New("the run was not calm: " + upsets)
	}
	return nil
}

func (c counts) String() string {
	var out strings.Builder
	for _, line := range append([]count{{"edits", c.edits}, {"edits with a long reconcile", c.longEdits}}, c.signs()...) {
		fmt.Fprintf(&out, "%7d  %s\n", line.n, line.of)
	}
	fmt.Fprintf(&out, "An edit waited %s at the median, and %s at most.\n", c.medianWait.Round(time.Millisecond), c.longestWait.Round(time.Millisecond))
	return out.String()
}
