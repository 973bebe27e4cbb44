// Embedded is the benchmarks' operator with all of crdbus in its process. It is a program of its own
// because the pages of the NATS server and the other roles would count in a plain worker's memory.
package main

import (
	"context"

	"github.com/crdbus/crdbus/integration/bench/operator"
	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/standalone"
)

func main() {
	operator.Main(func(options workers.Options) (*workers.Worker, func(context.Context) error, error) {
		all, err := standalone.New(standalone.Options{Name: options.Build, Worker: options})
		if err != nil {
			return nil, nil, err
		}
		return all.Worker, all.Run, nil
	})
}
