package main

import (
	"context"

	"github.com/spf13/pflag"

	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/deferred"
)

type deferredFlags struct{ enabled bool }

func (f *deferredFlags) add(flags *pflag.FlagSet) {
	flags.BoolVar(&f.enabled, "deferred", true, "serve Deferred objects, which takes the right to impersonate")
}

func (f *deferredFlags) register(worker *workers.Worker, _ *globals) (func(context.Context) error, error) {
	if !f.enabled {
		return nil, nil
	}
	return nil, deferred.Add(worker)
}
