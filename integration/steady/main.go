// Steady runs crdbus as in production under a light load, on cores that Go builds keep busy. No
// fault is injected, so it fails on any sign that crdbus took a delay for one.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/pflag"

	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/testbed"
)

const (
	sampleEvery   = time.Second
	progressEvery = time.Minute
)

func main() {
	length := pflag.Duration("length", 30*time.Minute, "how long the load runs")
	busy := pflag.Bool("busy", true, "keep the cores busy with Go builds")
	pflag.Parse()
	if *length <= 0 {
		fmt.Fprintln(os.Stderr, "steady: --length must be above zero")
		os.Exit(2)
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	err := testbed.Run(ctx, func(t testbed.T) { steady(t, *length, *busy) })
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "steady:", err)
		os.Exit(1)
	}
}

func steady(t testbed.T, length time.Duration, busy bool) {
	r := start(t, testbed.NewCluster(t, devcluster.Options{}))
	var builds builder
	began, told := time.Now(), time.Now()
	for time.Since(began) < length {
		if busy {
			builds.keepGoing(t)
		}
		select {
		case <-t.Context().Done():
			t.Fatalf("interrupted after %s: %s", time.Since(began).Round(time.Second), r.counts.upsets())
		case <-time.After(min(sampleEvery, length-time.Since(began))):
		}
		r.sample()
		if time.Since(told) >= progressEvery {
			told = time.Now()
			fmt.Printf("%s: %s\n", time.Since(began).Round(time.Second), r.counts.upsets())
		}
	}
	counts := r.finish()
	fmt.Printf("\n%s of load, beside %d Go builds\n%s", length, builds.started, counts)
	testbed.Must(t, counts.verdict())
}
