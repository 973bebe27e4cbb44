package main

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crdbus/crdbus/integration/chaos/history"
	"github.com/crdbus/crdbus/integration/chaos/rig"
	"github.com/crdbus/crdbus/integration/testbed"
)

func init() {
	register(row{name: "faults", about: "how long edits wait during each fault of the fault runs, under 40 edits/s of 50 ms each", run: faultEffects})
}

const (
	editedKeys = 200
	editGap    = 25 * time.Millisecond
	editWork   = 50 * time.Millisecond
)

var editedKind = testbed.NewCRDIn(history.Group, history.KindWidget)

// unmeasuredFaults leaves out a fault that needs a second API server, and those that differ from
// another only in ways that an edit's wait does not show.
var unmeasuredFaults = []history.Fault{rig.APILag, "dispatcher-long-pause", "watcher-long-pause", "worker-rollback"}

func faultEffects(b *bench) {
	cluster := b.installedCluster()
	cluster.Install(b, editedKind)
	faults := slices.DeleteFunc(slices.Clone(rig.Faults), func(fault rig.Fault) bool { return slices.Contains(unmeasuredFaults, fault.Name) })
	faults = faults[:b.size(len(faults), 3)]
	b.trials(func(t testbed.T) {
		e := startEditing(t, cluster)
		for _, fault := range faults {
			longest := e.during(t, fault)
			b.record(longestWait, fmt.Sprintf("%s, held %.1f s", fault.Name, fault.MaxHold.Seconds()), milliseconds(longest))
		}
	})
}

// editor edits objects in turn. An edit's value is the time at which it was sent.
type editor struct {
	*rig.Rig
	next int
}

func startEditing(t testbed.T, cluster *testbed.Cluster) *editor {
	e := &editor{Rig: rig.New(t, cluster, rig.Options{Workload: rig.Observer, Dir: t.TempDir()})}
	e.NATS.AwaitStorage()
	// Every object is edited once, so that each resync has all of them to go through.
	e.waitsDuring(t, func() { time.Sleep(editedKeys * editGap) })
	return e
}

// during aims a fault at the leader, and returns once all is well again.
func (e *editor) during(t testbed.T, fault rig.Fault) (longest time.Duration) {
	return slices.Max(e.waitsDuring(t, func() { e.Inject(rig.Shot{Fault: fault, Hold: fault.MaxHold, AtLeader: true}) }))
}

// waitsDuring edits from a little before disturb until a little after, and gives each edit's wait.
func (e *editor) waitsDuring(t testbed.T, disturb func()) (waits []time.Duration) {
	const margin = 400 * time.Millisecond
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	edits := map[string][]history.Time{}
	var editing sync.WaitGroup
	editing.Go(func() {
		for tick := time.Tick(editGap); ctx.Err() == nil; <-tick {
			name, sentAt := e.edit(t.Context())
			edits[name] = append(edits[name], sentAt)
		}
	})
	time.Sleep(margin)
	disturb()
	time.Sleep(margin)
	stop()
	editing.Wait()
	e.dropUndone(t, edits)

	testbed.Eventually(t, func() error {
		events, err := e.History.Load()
		if err == nil {
			waits, err = waitsOf(edits, events)
		}
		return err
	})
	e.AwaitReady()
	return waits
}

// dropUndone removes the edits that an etcd restore took back.
func (e *editor) dropUndone(t testbed.T, edits map[string][]history.Time) {
	list, err := e.Cluster.Objects(editedKind).List(t.Context(), metav1.ListOptions{})
	testbed.Must(t, err)
	stored := map[string]history.Time{}
	for i := range list.Items {
		stored[list.Items[i].GetName()] = timeOf(history.Describe(&list.Items[i]))
	}
	for name, times := range edits {
		edits[name] = slices.DeleteFunc(times, func(sentAt history.Time) bool { return sentAt > stored[name] })
	}
}

func timeOf(object history.Object) history.Time {
	value, _ := strconv.ParseInt(object.Value, 10, 64)
	return history.Time(value)
}

// edit retries while the API server is down, and that time counts as waiting.
func (e *editor) edit(ctx context.Context) (name string, sentAt history.Time) {
	e.next++
	name, sentAt = fmt.Sprint("widget-", e.next%editedKeys), history.Now()
	object := editedKind.Object(history.Namespace, name, map[string]any{
		"value": strconv.FormatInt(int64(sentAt), 10), "workMillis": editWork.Milliseconds(),
	})
	for ctx.Err() == nil {
		if _, err := e.Cluster.Objects(editedKind).Namespace(history.Namespace).Apply(ctx, name, object, metav1.ApplyOptions{FieldManager: "bench"}); err == nil {
			break
		}
		time.Sleep(editGap)
	}
	return name, sentAt
}

// waitsOf runs from each edit to the first read of it, or of a later one, by a reconcile that ended.
func waitsOf(edits map[string][]history.Time, events history.History) (waits []time.Duration, err error) {
	ended, reads := map[string]bool{}, map[string][]history.Event{}
	for _, event := range events {
		switch event.Type {
		case history.Ended:
			ended[event.Run.ID] = true
		case history.Read:
			reads[event.Run.Key] = append(reads[event.Run.Key], event)
		}
	}
	for name, times := range edits {
		for _, sentAt := range times {
			i := slices.IndexFunc(reads[name], func(read history.Event) bool {
				return ended[read.Run.ID] && timeOf(read.Objects[0]) >= sentAt
			})
			if i < 0 {
				return nil, fmt.Errorf("an edit of %s was never reconciled", name)
			}
			waits = append(waits, reads[name][i].At-sentAt)
		}
	}
	return waits, nil
}
