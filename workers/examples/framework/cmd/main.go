// Command framework runs the example operator that owns CRDs. It finds the cluster through
// KUBECONFIG and the bus through NATS_URL.
package main

import (
	"log"

	"sigs.k8s.io/controller-runtime/pkg/manager/signals"

	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/examples/framework"
)

func main() {
	w, err := workers.New(workers.Options{})
	if err == nil {
		err = framework.Add(w)
	}
	if err == nil {
		err = w.Run(signals.SetupSignalHandler())
	}
	if err != nil {
		log.Fatal(err)
	}
}
