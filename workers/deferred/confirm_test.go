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
		at, want time.Duration
	}{
		{"the first try", 0, schemaLag},
		{"a change to the CRD before the confirmation", time.Second, schemaLag},
		{"the confirmation", time.Second + schemaLag, 0},
		{"a later change to the CRD", 10 * time.Second, schemaLag},
		{"its confirmation", 10*time.Second + schemaLag, 0},
	} {
		if got := r.confirmAfter("w", start.Add(try.at)); got != try.want {
			t.Errorf("%s: the next try is after %v, want %v", try.why, got, try.want)
		}
	}
}
