package deferred_test

import (
	"context"
	"log"

	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/deferred"
)

// Serve deferred objects from your own worker instead of `crdbus worker`.
func ExampleAdd() {
	w, err := workers.New(workers.Options{})
	if err != nil {
		log.Fatal(err)
	}
	if err := deferred.Add(w); err != nil {
		log.Fatal(err)
	}
	if err := w.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
}
