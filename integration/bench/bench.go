package main

import (
	"fmt"
	"os"
	"time"

	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/testbed"
)

// bench is what a row runs with. What it starts on its T lasts until the row ends.
type bench struct {
	testbed.T
	settings settings
	result   *rowResult
	server   *testbed.Cluster
}

// measure names a quantity. Sides that record the same measure are compared.
type measure struct {
	Name string `json:"name"`
	Unit string `json:"unit"`
}

// cluster returns the row's cluster, which starts at its first use.
func (b *bench) cluster() *testbed.Cluster {
	if b.server == nil {
		b.server = testbed.NewCluster(b, devcluster.Options{})
	}
	return b.server
}

// size picks a load: full, or small under --small.
func (b *bench) size(full, small int) int {
	if b.settings.small {
		return small
	}
	return full
}

// trials runs the sides in turn, once for each trial. What a side starts on its T ends with it.
func (b *bench) trials(sides ...func(testbed.T)) {
	for trial := range b.settings.trials {
		fmt.Fprintf(os.Stderr, "  trial %d of %d\n", trial+1, b.settings.trials)
		for _, side := range sides {
			testbed.Must(b, testbed.Run(b.Context(), side))
		}
	}
}

// record adds a sample. Each side is compared with the first that recorded the measure, so record
// crdbus first.
func (b *bench) record(m measure, side string, value float64) { b.result.series(m, side).add(value) }

// summary gives a side's samples so far.
func (b *bench) summary(m measure, side string) series { return *b.result.series(m, side) }

// target notes whether a stated goal was met. A miss is reported, and is not an error.
func (b *bench) target(met bool, format string, args ...any) {
	b.result.Targets = append(b.result.Targets, target{Goal: fmt.Sprintf(format, args...), Met: met})
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }
