package deferred

import (
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/cache"
)

// schemaLag is how long the API server may go on validating by a CRD's old schema.
const schemaLag = 2 * time.Second

// refusals remembers when this replica first saw each wrapper's object refused as invalid. A change to the
// CRD can wake the wrapper before the API server uses the new schema, and nothing would wake it again.
type refusals struct{ firstAt *cache.Expiring }

// confirmAfter gives the time until a wrapper's refusal should be confirmed, or zero if this try has done that.
func (r refusals) confirmAfter(wrapper types.UID, triedAt time.Time) time.Duration {
	first, _ := r.firstAt.Get(wrapper)
	if at, known := first.(time.Time); known && triedAt.Sub(at) >= schemaLag {
		r.firstAt.Delete(wrapper)
		return 0
	}
	r.firstAt.Set(wrapper, triedAt, maxBackoff)
	return schemaLag
}
