package lineage

import (
	"context"
	"runtime/pprof"
	"sync"
	"testing"
)

func inNewGoroutine(f func()) {
	var group sync.WaitGroup
	group.Go(f)
	group.Wait()
}

func TestWorkPassesToDescendantsAndToNobodyElse(t *testing.T) {
	var registry Registry[string]
	expect := func(want string) {
		t.Helper()
		if got := registry.Current(); got != want {
			t.Errorf("the goroutine belongs to %q, not %q", got, want)
		}
	}
	var entered, all sync.WaitGroup
	entered.Add(2)
	for _, work := range []string{"a", "b"} {
		all.Go(func() {
			ctx, leave := registry.Enter(t.Context(), pprof.Labels("the same", "for both"), work)
			entered.Done()
			entered.Wait()
			expect(work)
			inNewGoroutine(func() { inNewGoroutine(func() { expect(work) }) })
			pprof.Do(ctx, pprof.Labels("the user's", "own"), func(context.Context) {})
			expect(work)

			left := make(chan struct{})
			all.Go(func() {
				<-left
				expect("")
			})
			leave()
			close(left)
			expect("")
		})
	}
	entered.Wait()
	expect("")
	all.Wait()
	if len(registry.byLabels) != 0 {
		t.Errorf("%d entries are left", len(registry.byLabels))
	}
}
