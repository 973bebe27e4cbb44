package main

import (
	"context"
	"fmt"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/hooks"
)

// hookFlags configure hook controllers. Those that Metacontroller also has keep its names.
type hookFlags struct {
	enabled  bool
	selector string
	options  hooks.Options
}

func (f *hookFlags) add(flags *pflag.FlagSet) {
	f.options = hooks.Defaults()
	o := &f.options
	flags.BoolVar(&f.enabled, "hooks", true, "serve CompositeControllers and DecoratorControllers")
	flags.StringVar(&f.selector, "target-label-selector", "", "serve only the hook controllers with these labels")
	flags.IntVar(&o.Concurrency, "workers", o.Concurrency, "parents that each hook controller syncs at once")
	flags.DurationVar(&o.ResyncPeriod, "cache-flush-interval", o.ResyncPeriod, "longest time between syncs of a parent")
	flags.StringVar((*string)(&o.ApplyStrategy), "apply-strategy", string(o.ApplyStrategy), "how children are written: dynamic-apply or server-side-apply")
	flags.StringVar(&o.FieldManager, "apply-strategy-ssa-field-manager", o.FieldManager, "field manager of server-side applies")
	flags.Int64Var(&o.MaxReplyBytes, "hook-max-reply-bytes", o.MaxReplyBytes, "size past which a hook's reply is refused")
	flags.Float32Var(&o.QPS, "client-go-qps", o.QPS, "API requests a second for parents and children (default no limit)")
	flags.IntVar(&o.Burst, "client-go-burst", o.Burst, "requests allowed at once under --client-go-qps")
	flags.Float32Var(&o.EventQPS, "events-qps", o.EventQPS, "Events a second about one parent or hook controller")
	flags.IntVar(&o.EventBurst, "events-burst", o.EventBurst, "Events allowed at once under --events-qps")
}

func (f *hookFlags) register(worker *workers.Worker, g *globals) (func(context.Context) error, error) {
	if !f.enabled {
		return nil, nil
	}
	selector, err := labels.Parse(f.selector)
	if err != nil {
		return nil, fmt.Errorf("--target-label-selector: %w", err)
	}
	options := f.options
	options.Selector, options.Namespace, options.Logger = selector, g.namespace, g.logger
	if options.Config, err = g.restConfig(); err != nil {
		return nil, err
	}
	host, err := hooks.New(worker, options)
	if err != nil {
		return nil, err
	}
	return host.Run, nil
}
