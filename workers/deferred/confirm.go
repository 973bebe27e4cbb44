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

// refusal names what was refused. Another replica may confirm it, so the entry that is left here must
// not pass for the first try after a later change.
type refusal struct {
	wrapper                          types.UID
	wrapperGeneration, crdGeneration int64
}

// confirmAfter gives the time until a refusal should be confirmed, or zero if this try has done that.
func (r refusals) confirmAfter(refused refusal, triedAt time.Time) time.Duration {
	first, _ := r.firstAt.Get(refused)
	if at, known := first.(time.Time); known && triedAt.Sub(at) >= schemaLag {
		r.firstAt.Delete(refused)
		return 0
	}
	r.firstAt.Set(refused, triedAt, maxBackoff)
	return schemaLag
}
