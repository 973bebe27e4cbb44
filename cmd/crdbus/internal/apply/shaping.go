package apply

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/retry"
)

// takeDefaultsFrom lists, for a kind, the kinds whose new objects the API server fills in from it.
var takeDefaultsFrom = map[schema.GroupKind][]schema.GroupKind{
	limitRangeKind:    {podKind, volumeClaimKind},
	priorityClassKind: {podKind},
	storageClassKind:  {volumeClaimKind},
	ingressClassKind:  {ingressKind},
}

// shaping holds, by kind, when the API server is sure to use the defaults and the schema that were just
// written. An object sent earlier may be accepted under the old ones, and would then never be tried again.
type shaping map[schema.GroupKind]time.Time

func (s shaping) changed(kinds ...schema.GroupKind) {
	for _, kind := range kinds {
		s[kind] = time.Now().Add(cacheLag)
	}
}

func (s shaping) await(ctx context.Context, kind schema.GroupKind) {
	if wait := time.Until(s[kind]); wait > 0 {
		retry.Sleep(ctx, wait)
	}
}
