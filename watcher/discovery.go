package watcher

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/retry"
	"github.com/crdbus/crdbus/internal/telemetry"
	"github.com/crdbus/crdbus/watcher/internal/apiserver"
	"github.com/crdbus/crdbus/watcher/internal/catalog"
)

const (
	// discoveryPause is the least time between two rounds of discovery.
	discoveryPause = time.Second
	// discoveryInterval is how much longer the next round waits if nothing asks for it.
	discoveryInterval = 15 * time.Second
)

// discoveryPoller polls for built-in and aggregated kinds, which cannot be watched for.
type discoveryPoller struct {
	api   *apiserver.Client
	kinds *lifecycle
	log   *slog.Logger
	// sooner brings the next round forward.
	sooner notify.Signal

	answered notify.Broadcast
	// lastBegan is when the last round that succeeded began, and nil before the first.
	lastBegan atomic.Pointer[time.Time]
}

// run polls until ctx ends.
func (p *discoveryPoller) run(ctx context.Context) {
	var throttle telemetry.Throttle
	for {
		if err := p.poll(ctx); err != nil {
			p.sooner.Send()
			if ctx.Err() == nil && throttle.Allow("") {
				p.log.Warn("cannot discover the API server's kinds; retrying", "error", err)
			}
		}
		if !retry.Sleep(ctx, discoveryPause) {
			return
		}
		select {
		case <-p.sooner:
		case <-time.After(discoveryInterval):
		case <-ctx.Done():
			return
		}
	}
}

func (p *discoveryPoller) poll(ctx context.Context) error {
	began := time.Now()
	lists, failed, err := p.api.Discover(ctx)
	if err != nil {
		return err
	}
	found := catalog.NewDiscovery(began, lists, failed)
	p.kinds.change(ctx, func(c *catalog.Catalog, now time.Time) catalog.Actions { return c.SetDiscovery(found, now) })
	p.lastBegan.Store(&began)
	p.answered.Notify()
	return nil
}

// await waits until the catalog has what a round found that began after a time.
func (p *discoveryPoller) await(ctx context.Context, after time.Time) bool {
	return p.answered.Await(ctx, func() bool {
		began := p.lastBegan.Load()
		return began != nil && began.After(after)
	})
}
