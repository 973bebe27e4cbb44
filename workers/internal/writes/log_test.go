package writes

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/protocol"
)

var pods, jobs = schema.GroupResource{Resource: "pods"}, schema.GroupResource{Group: "batch", Resource: "jobs"}

func podMark(version uint64, gone ...types.UID) protocol.Mark {
	return protocol.Mark{Resource: "pods", Version: version, Gone: gone}
}

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %+v, want %+v", got, want)
	}
}

func write(t *testing.T, log *Log, resource schema.GroupResource, effects ...Effect) {
	t.Helper()
	for _, effect := range effects {
		equal(t, log.Start(resource), nil)
		log.End(resource, effect)
	}
}

func TestMarksAddUpByResource(t *testing.T) {
	var log Log
	write(t, &log, pods, Effect{Version: 9}, Effect{Gone: "a"}, Effect{Version: 7}, Effect{Gone: "b"})
	write(t, &log, jobs, Effect{})
	mark, ok := log.MarkFor(pods)
	equal(t, mark, podMark(9, "a", "b"))
	equal(t, ok, true)
	equal(t, log.Marks(), []protocol.Mark{mark})
	equal(t, log.Close(), nil)
	equal(t, errors.Is(log.Start(pods), ErrTaskEnded), true)
}

func TestAWriteWithNoMarkNeedsAFenceAndAffectsOnlyItsResource(t *testing.T) {
	var log Log
	write(t, &log, pods, Effect{NeedsFence: true}, Effect{Version: 9})
	_, podsOK := log.MarkFor(pods)
	_, jobsOK := log.MarkFor(jobs)
	equal(t, []bool{podsOK, jobsOK}, []bool{false, true})
	equal(t, log.Close(), []schema.GroupResource{pods})
}

func TestAWriteInFlightAtTheEndNeedsAFence(t *testing.T) {
	var log Log
	equal(t, log.Start(jobs), nil)
	write(t, &log, pods, Effect{Version: 9})
	equal(t, log.Close(), []schema.GroupResource{jobs})
}

func TestTooManyDeletionsNeedAFenceInsteadOfALongerMark(t *testing.T) {
	var log Log
	for i := range maxGone + 1 {
		write(t, &log, pods, Effect{Gone: types.UID(fmt.Sprint(i))})
	}
	equal(t, len(log.Marks()[0].Gone), maxGone)
	equal(t, log.Close(), []schema.GroupResource{pods})
}

func TestMergeKeepsOneMarkForEachResource(t *testing.T) {
	first, job := []protocol.Mark{podMark(9, "a")}, protocol.Mark{Group: "batch", Resource: "jobs", Version: 3}
	merged := Merge(Merge(nil, first), []protocol.Mark{job, podMark(7, "b")})
	equal(t, merged, []protocol.Mark{podMark(9, "a", "b"), job})
	equal(t, first, []protocol.Mark{podMark(9, "a")})
}

// runBackground gives each flush's marks on asked, and takes its result from seen.
func runBackground(t *testing.T) (_ *Background, asked chan []protocol.Mark, seen chan bool) {
	b := NewBackground()
	asked, seen = make(chan []protocol.Mark), make(chan bool)
	go b.Run(t.Context(), func(_ context.Context, marks []protocol.Mark) (floors protocol.Floors) {
		asked <- marks
		if <-seen {
			floors.Raise(pods, 6)
		}
		return floors
	})
	return b, asked, seen
}

func TestBackgroundKeepsWhatIsWrittenDuringAFlush(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, asked, seen := runBackground(t)
		b.Add(pods, Effect{Gone: "a"})
		equal(t, <-asked, []protocol.Mark{podMark(0, "a")})
		b.Add(pods, Effect{Version: 5})
		b.Add(pods, Effect{Gone: "b"})
		mark, _, _ := b.MarkFor(pods)
		equal(t, mark, podMark(5, "a", "b"))

		seen <- true
		equal(t, <-asked, []protocol.Mark{podMark(5, "b")})
		seen <- true
		synctest.Wait()
		mark, floor, ok := b.MarkFor(pods)
		equal(t, floor, 6)
		equal(t, mark, protocol.Mark{})
		equal(t, ok, true)
	})
}

func TestBackgroundReadsBypassTheWatcherForAWhileAfterAWriteThatItMayLack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, asked, seen := runBackground(t)
		b.Add(jobs, Effect{NeedsFence: true})
		b.Add(pods, Effect{Version: 5})
		<-asked
		seen <- false
		watcherMayAnswer := func() []bool {
			_, _, podsOK := b.MarkFor(pods)
			_, _, jobsOK := b.MarkFor(jobs)
			return []bool{podsOK, jobsOK}
		}
		time.Sleep(bypassAfterUnmarked)
		equal(t, watcherMayAnswer(), []bool{false, false})
		time.Sleep(time.Millisecond)
		equal(t, watcherMayAnswer(), []bool{true, true})
	})
}
