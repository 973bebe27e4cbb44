package main

import (
	"fmt"
	"os"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/install"
	"github.com/crdbus/crdbus/internal/kube"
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

// installedCluster is cluster, with what `crdbus install` puts there.
func (b *bench) installedCluster() *testbed.Cluster {
	_, err := install.Run(b.Context(), install.Options{Config: b.cluster().Config, Namespace: kube.DefaultNamespace})
	testbed.Must(b, err)
	return b.cluster()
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

// together gives one side for trials that runs several at once. It suits sides that mostly wait.
// Their samples are recorded in the order given.
func (b *bench) together(sides ...func(*bench)) func(testbed.T) {
	cluster := b.cluster()
	return func(t testbed.T) {
		results := make([]rowResult, len(sides))
		group, ctx := errgroup.WithContext(t.Context())
		for i, side := range sides {
			group.Go(func() error {
				return testbed.Run(ctx, func(t testbed.T) { side(&bench{T: t, settings: b.settings, result: &results[i], server: cluster}) })
			})
		}
		testbed.Must(t, group.Wait())
		for _, result := range results {
			b.result.merge(result)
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

// atMost is the target that no sample of some sides exceeds limit.
func (b *bench) atMost(m measure, limit float64, when string, sides ...string) {
	worst := 0.0
	for _, side := range sides {
		worst = max(worst, b.summary(m, side).Max)
	}
	b.target(worst <= limit, "%s: %s (%s) is %s at worst, and may be %s", when, m.Name, m.Unit, figure(worst), figure(limit))
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }
