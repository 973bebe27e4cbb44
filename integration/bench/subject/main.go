// Subject is the benchmarks' operator, as a worker on a shared bus or on controller-runtime.
package main

import (
	"context"

	"github.com/crdbus/crdbus/integration/bench/operator"
	"github.com/crdbus/crdbus/workers"
)

func main() {
	operator.Main(func(options workers.Options) (*workers.Worker, func(context.Context) error, error) {
		w, err := workers.New(options)
		return w, w.Run, err
	})
}
