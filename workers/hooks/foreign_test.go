package hooks

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/crdbus/crdbus/workers/hooks/internal/syncer"
)

func TestAnotherProgramsWriteIsReportedOnlyWhileItIsRecent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var writes foreignWrites
		before := syncer.ForeignWrite{At: time.Now()}
		time.Sleep(time.Second)
		writes.startServing()
		if writes.note(before) {
			t.Error("a write from before the takeover counts")
		}
		time.Sleep(time.Second)
		during := syncer.ForeignWrite{At: time.Now()}
		if !writes.note(during) || writes.note(during) {
			t.Error("a write must be news exactly once")
		}
		if write, began := writes.recent(); write == nil || !began {
			t.Errorf("at once: got %v, %t", write, began)
		}
		time.Sleep(foreignWriteMemory - time.Second)
		if write, began := writes.recent(); write == nil || began {
			t.Errorf("later: got %v, %t", write, began)
		}
		time.Sleep(time.Second)
		if write, _ := writes.recent(); write != nil {
			t.Errorf("after the program has been quiet for long: got %v", write)
		}
	})
}
