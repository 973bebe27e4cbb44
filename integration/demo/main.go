// Demo starts a throw-away cluster with crdbus on it, plays its stories, and checks every step.
// With --stay it plays nothing, and leaves the cluster running until it is interrupted.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/crdbus/crdbus/integration/testbed"
)

// stories are played in order, on one stage.
var stories = []func(*stage){
	lateCRDStory,
	profileStory,
}

func main() {
	stay := flag.Bool("stay", false, "leave the cluster and the pipeline running")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	err := testbed.Run(ctx, func(t testbed.T) {
		if s := newStage(t, os.Stdout); *stay {
			s.stay()
		} else {
			s.play()
		}
	})
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}
