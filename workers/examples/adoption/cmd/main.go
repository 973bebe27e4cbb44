// Command cmd runs one service's operator against KUBECONFIG and NATS_URL.
package main

import (
	"log"
	"os"

	"sigs.k8s.io/controller-runtime/pkg/manager/signals"

	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/examples/adoption"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("name one service: storage or messaging")
	}
	if err := adoption.Run(signals.SetupSignalHandler(), os.Args[1], workers.Options{}); err != nil {
		log.Fatal(err)
	}
}
