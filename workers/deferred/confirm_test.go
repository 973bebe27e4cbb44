package deferred

import (
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/cache"
)

func TestARefusalIsConfirmedOnceTheSchemaHasSettled(t *testing.T) {
	r, start := refusals{firstAt: cache.NewExpiring()}, time.Now()
	for _, try := range []struct {
		why      string
		crd      int64
		at, want time.Duration
	}{
		{"the first try", 1, 0, schemaLag},
		{"a wake-up before the confirmation", 1, time.Second, schemaLag},
		{"the confirmation", 1, time.Second + schemaLag, 0},
		{"a change to the CRD, which another replica confirms", 2, 10 * time.Second, schemaLag},
		{"a further change", 3, 20 * time.Second, schemaLag},
		{"its confirmation", 3, 20*time.Second + schemaLag, 0},
	} {
		if got := r.confirmAfter(refusal{wrapper: "w", crdGeneration: try.crd}, start.Add(try.at)); got != try.want {
			t.Errorf("%s: the next try is after %v, want %v", try.why, got, try.want)
		}
	}
}
