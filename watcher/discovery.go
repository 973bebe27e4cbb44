package watcher

import (
	"context"
	"log/slog"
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

// followDiscovery polls for built-in and aggregated kinds, which cannot be watched for, until ctx
// ends. A signal on sooner brings the next round forward. It signals answered after each success.
func followDiscovery(ctx context.Context, api *apiserver.Client, kinds *lifecycle, log *slog.Logger, sooner, answered notify.Signal) {
	var throttle telemetry.Throttle
	for {
		lists, failed, err := api.Discover(ctx)
		if err == nil {
			found := catalog.NewDiscovery(lists, failed)
			kinds.change(ctx, func(c *catalog.Catalog, now time.Time) catalog.Actions { return c.SetDiscovery(found, now) })
			answered.Send()
		} else {
			sooner.Send()
			if ctx.Err() == nil && throttle.Allow("") {
				log.Warn("cannot discover the API server's kinds; retrying", "error", err)
			}
		}
		if !retry.Sleep(ctx, discoveryPause) {
			return
		}
		select {
		case <-sooner:
		case <-time.After(discoveryInterval):
		case <-ctx.Done():
			return
		}
	}
}
