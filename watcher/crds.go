package watcher

import (
	"context"
	"encoding/json"
	"log/slog"
	"sync/atomic"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
	"github.com/crdbus/crdbus/internal/telemetry"
	"github.com/crdbus/crdbus/watcher/internal/catalog"
	"github.com/crdbus/crdbus/watcher/internal/mirror"
	"github.com/crdbus/crdbus/watcher/internal/store"
)

const (
	// maxCheckedCRDs bounds the list with which catchUp compares the CRDs. With more, it waits for a bookmark.
	maxCheckedCRDs = 5000
	// crdPatience is how long the watch of the CRDs has to reach such a list, before another is taken.
	crdPatience = 2 * time.Second
)

// crdFollower mirrors the CRDs, and gives each change to the catalog.
type crdFollower struct {
	source mirror.Source
	store  *store.Store
	mirror *mirror.Mirror

	reported notify.Broadcast
	// condition is the mirror's last report. It is nil until the catalog has every CRD, or knows that
	// they cannot be watched.
	condition atomic.Pointer[protocol.Condition]
}

// newCRDFollower makes no request. The watches that a CRD starts end with ctx.
func newCRDFollower(ctx context.Context, source mirror.Source, maxBytes int64, kinds *lifecycle, log *slog.Logger) *crdFollower {
	f := &crdFollower{source: source}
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
		f.condition.Store(&condition)
		f.reported.Notify()
	}
	f.store = store.New(store.Options{AnnounceFirstList: true, Announce: announce})
	f.mirror = mirror.New(mirror.Options{Source: source, Store: f.store, Fence: &mirror.LatestFence{}, MaxBytes: maxBytes, Report: report})
	return f
}

// awaitFirstList waits until the catalog has every CRD, or knows that they cannot be watched.
func (f *crdFollower) awaitFirstList(ctx context.Context) bool {
	return f.reported.Await(ctx, func() bool { return f.condition.Load() != nil })
}

// catchUp waits until the catalog has every change to a CRD that was made before the call, or says
// that the CRDs cannot be watched. It must follow awaitFirstList.
func (f *crdFollower) catchUp(ctx context.Context) bool {
	for f.condition.Load().State == protocol.Established {
		versions, err := f.source.VersionList(ctx, maxCheckedCRDs, "")
		if err == nil && f.store.AwaitVersionList(ctx, crdPatience, versions) {
			break
		}
		if !retry.Sleep(ctx, crdPatience) {
			return false
		}
	}
	return true
}
