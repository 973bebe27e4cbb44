package watcher

import (
	"context"
	"encoding/json"
	"log/slog"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/telemetry"
	"github.com/crdbus/crdbus/watcher/internal/catalog"
	"github.com/crdbus/crdbus/watcher/internal/mirror"
	"github.com/crdbus/crdbus/watcher/internal/store"
)

// followCRDs mirrors the CRDs, and gives each change to the catalog until ctx ends. It signals tried
// once the catalog has them all, or knows that they cannot be watched.
func followCRDs(ctx context.Context, source mirror.Source, maxBytes int64, kinds *lifecycle, log *slog.Logger, tried notify.Signal) {
	announce := func(event protocol.Event, doc document.Document) (trace string) {
		crd := &apiextensionsv1.CustomResourceDefinition{}
		if err := json.Unmarshal([]byte(doc), crd); err != nil {
			log.Error("cannot read a CRD", "name", event.Object.Name, "error", err)
			return ""
		}
		kinds.change(ctx, func(c *catalog.Catalog, now time.Time) catalog.Actions {
			if event.Type == protocol.Deleted {
				return c.DeleteCRD(crd, now)
			}
			return c.SetCRD(crd, now)
		})
		return ""
	}
	var throttle telemetry.Throttle
	report := func(condition protocol.Condition) {
		if condition.Reason == protocol.ReasonListing {
			return // A slow list is still worth waiting for.
		}
		if condition.State != protocol.Established && throttle.Allow("") {
			log.Warn("cannot watch CRDs; retrying", "error", condition.Message)
		}
		kinds.change(ctx, func(c *catalog.Catalog, now time.Time) catalog.Actions { return c.ReportCRDWatch(condition, now) })
		tried.Send()
	}
	crds := store.New(store.Options{AnnounceFirstList: true, Announce: announce})
	mirror.New(mirror.Options{Source: source, Store: crds, Fence: &mirror.LatestFence{}, MaxBytes: maxBytes, Report: report}).Run(ctx)
}
