package system

import (
	"fmt"
	"math"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/testbed"
)

// namespace holds every object.
const namespace = metav1.NamespaceDefault

// Edit creates or changes an object. It goes straight to the API server, and any goroutine may call it.
func (s *System) Edit(name string, edit load.Edit) Change {
	change := Change{Name: name, SentAt: time.Now()}
	object := s.Widgets.Object(namespace, name, map[string]any{
		"sentAt": change.SentAt.UnixNano(), "takes": int64(edit.Takes), "trouble": string(edit.Trouble),
	})
	_, err := s.cluster.Objects(s.Widgets).Namespace(namespace).Apply(s.t.Context(), name, object, metav1.ApplyOptions{FieldManager: "bench"})
	s.check(err)
	return change
}

// EditMany is Edit for a number of objects, whose names start with prefix.
func (s *System) EditMany(prefix string, count int, edit load.Edit) (changes []Change) {
	for i := range count {
		changes = append(changes, s.Edit(fmt.Sprint(prefix, "-", i), edit))
	}
	return changes
}

// Delete is like Edit.
func (s *System) Delete(name string) Change {
	change := Change{Name: name, SentAt: time.Now(), Deleted: true}
	s.check(s.cluster.Objects(s.Widgets).Namespace(namespace).Delete(s.t.Context(), name, metav1.DeleteOptions{}))
	return change
}

func (s *System) check(err error) {
	if err != nil && s.t.Context().Err() == nil {
		s.t.Errorf("%v", err)
	}
}

// Repeat makes changes in the background: one now, and one after each gap, up to limit. It passes
// each its number. Stop returns those that were made.
func (s *System) Repeat(gap time.Duration, limit int, change func(i int) Change) (stop func() []Change) {
	var changes []Change
	var repeating sync.WaitGroup
	stopped := make(chan struct{})
	repeating.Go(func() {
		ticks := time.Tick(gap)
		for i := range limit {
			changes = append(changes, change(i))
			select {
			case <-ticks:
			case <-stopped:
				return
			}
		}
	})
	stop = sync.OnceValue(func() []Change {
		close(stopped)
		repeating.Wait()
		return changes
	})
	s.t.Cleanup(func() { stop() })
	return stop
}

// EditedKeys is how many objects KeepEditing goes through before it returns to the first.
const EditedKeys = 200

// KeepEditing repeats edits whose reconciles take no time of their own.
func (s *System) KeepEditing(gap time.Duration) (stop func() []Change) {
	return s.Repeat(gap, math.MaxInt, func(i int) Change { return s.Edit(fmt.Sprint("edited-", i%EditedKeys), load.Edit{}) })
}

// Period is what a system does from some moment on.
type Period struct {
	system      *System
	runs, terms int
}

// Begin starts a period.
func (s *System) Begin() Period {
	return Period{system: s, runs: len(s.journal.Lines()), terms: s.terms()}
}

// Runs returns what the period has added to the journal.
func (p Period) Runs() Runs { return p.system.journal.Lines()[p.runs:] }

// LeaderChanges counts the terms that have begun in the period.
func (p Period) LeaderChanges() int { return p.system.terms() - p.terms }

// Await is Runs.Waits once every change has been carried out, or once limit has passed.
func (p Period) Await(limit time.Duration, changes ...Change) (waits []time.Duration, missed int) {
	for end := time.Now().Add(limit); ; time.Sleep(100 * time.Millisecond) {
		testbed.Must(p.system.t, p.system.t.Context().Err())
		if waits, missed = p.Runs().Waits(changes); missed == 0 || time.Now().After(end) {
			return waits, missed
		}
	}
}

// AwaitAll is Await, and fails if a change is never carried out.
func (p Period) AwaitAll(changes ...Change) []time.Duration {
	waits, missed := p.Await(Patience, changes...)
	if missed > 0 {
		p.system.t.Fatalf("%d of %d changes were never reconciled", missed, len(changes))
	}
	return waits
}

// AwaitRunning returns once a reconcile of each of some edits that take time has begun.
func (p Period) AwaitRunning(edits ...Change) {
	for _, edit := range edits {
		p.AwaitRunningAfter(edit.SentAt, edit)
	}
}

// AwaitRunningAfter returns the first reconcile of an edit that takes time to begin after a moment.
func (p Period) AwaitRunningAfter(moment time.Time, edit Change) (first load.Run) {
	testbed.Eventually(p.system.t, func() error {
		for _, first = range p.Runs() {
			if first.Name == edit.Name && first.Outcome == load.Running && first.Began.After(moment) {
				return nil
			}
		}
		return fmt.Errorf("no reconcile of %s has begun", edit.Name)
	})
	return first
}
