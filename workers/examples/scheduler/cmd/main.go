// Command cmd runs the scheduler of Jobs against KUBECONFIG and NATS_URL.
package main

import (
	"log"

	"sigs.k8s.io/controller-runtime/pkg/manager/signals"

	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/examples/scheduler"
)

func main() {
	if err := scheduler.Run(signals.SetupSignalHandler(), workers.Options{}); err != nil {
		log.Fatal(err)
	}
}
