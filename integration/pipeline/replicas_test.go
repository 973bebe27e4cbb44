package pipeline_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

// childVariable makes the test binary a worker for the widgets of the group that it names.
const childVariable = "CRDBUS_TEST_WORKER"

const (
	workLength  = 200 * time.Millisecond
	timerLength = 60 * time.Second
)

// runChildWorker logs each reconcile's start and end. The object's name says how it ends.
func runChildWorker(group string) {
	w, err := workers.New(workers.Options{})
	if err != nil {
		log.Fatal(err)
	}
	err = w.Controller("widgets").For(testbed.NewCRDIn(group, "Widget").Empty()).Lease(4*time.Second).Backoff(10*time.Millisecond, time.Hour).
		Complete(reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
			fmt.Println("start", request.Name, time.Now().UnixNano())
			defer func() { fmt.Println("end", request.Name, time.Now().UnixNano()) }()
			switch request.Name {
			case "failing":
				return reconcile.Result{}, errors.New("broken on purpose")
			case "timed":
				return reconcile.Result{RequeueAfter: timerLength}, nil
			}
			select {
			case <-time.After(workLength):
			case <-ctx.Done():
			}
			return reconcile.Result{RequeueAfter: time.Millisecond}, nil
		}))
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	err = errors.Join(err, w.Run(ctx))
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func (f *fixture) spawnWorker() *process.Process {
	self, err := os.Executable()
	testbed.Must(f.t, err)
	return testbed.Spawn(f.t, testbed.Command(self, append(f.Env(), childVariable+"="+f.widgets.Spec.Group)))
}

// span is one reconcile in a child.
type span struct {
	name       string
	start, end time.Time
}

// spansOf reads the reconciles of a child that runs one at a time. An unfinished one ends at until.
func spansOf(child *process.Process, until time.Time) (spans []span) {
	for line := range strings.Lines(child.Log()) {
		var what, name string
		var nanos int64
		if _, err := fmt.Sscanf(line, "%s %s %d\n", &what, &name, &nanos); err != nil || !strings.HasSuffix(line, "\n") {
			continue
		}
		switch what {
		case "start":
			spans = append(spans, span{name, time.Unix(0, nanos), until})
		case "end":
			spans[len(spans)-1].end = time.Unix(0, nanos)
		}
	}
	return spans
}

// mostAtOnce gives the largest number of spans that overlap.
func mostAtOnce(spans []span) (most int) {
	for _, s := range spans {
		running := 0
		for _, other := range spans {
			if !other.start.After(s.start) && other.end.After(s.start) {
				running++
			}
		}
		most = max(most, running)
	}
	return most
}

func spansNamed(spans []span, name string) []span {
	return slices.DeleteFunc(slices.Clone(spans), func(s span) bool { return s.name != name })
}

func TestOverlapsAreCounted(t *testing.T) {
	at := func(start, end int64) span { return span{"key", time.Unix(start, 0), time.Unix(end, 0)} }
	if got := mostAtOnce([]span{at(1, 2), at(2, 3)}); got != 1 {
		t.Errorf("one after the other: %d", got)
	}
	if got := mostAtOnce([]span{at(1, 5), at(6, 7), at(4, 5)}); got != 2 {
		t.Errorf("an overlap: %d", got)
	}
}

func TestWorkFollowsWorkersUpAndDownThroughAKill(t *testing.T) {
	f := newFixture(t)
	f.cluster.Install(t, f.widgets)
	names := numbered(8)
	f.applyWidgets(names...)
	f.Start(t)
	children, killedAt := []*process.Process{f.spawnWorker()}, map[*process.Process]time.Time{}
	spansSince := func(since time.Time) (spans []span) {
		for _, child := range children {
			until, killed := killedAt[child]
			if !killed {
				until = time.Now()
			}
			spans = append(spans, spansOf(child, until)...)
		}
		return slices.DeleteFunc(spans, func(s span) bool { return s.start.Before(since) })
	}
	// Every key is always due and takes equally long, so throughput is the number running at once.
	// A worker runs one at a time, so that number also says how many workers have work.
	waitRunning := func(want int) {
		t.Helper()
		since := time.Now()
		testbed.Eventually(t, func() error {
			spans := spansSince(since)
			if i := slices.IndexFunc(names, func(name string) bool { return len(spansNamed(spans, name)) == 0 }); i >= 0 {
				return fmt.Errorf("%s has had no turn", names[i])
			}
			if got := mostAtOnce(spans); got != want {
				return fmt.Errorf("%d keys ran at once, not %d", got, want)
			}
			return nil
		})
	}
	waitRunning(1)

	children = append(children, f.spawnWorker(), f.spawnWorker(), f.spawnWorker())
	waitRunning(4)

	children[0].Kill()
	killedAt[children[0]] = time.Now()
	for _, child := range children[1:3] {
		testbed.Must(t, child.Terminate(t.Context()))
	}
	waitRunning(1)

	all := spansSince(time.Time{})
	for _, name := range names {
		if most := mostAtOnce(spansNamed(all, name)); most != 1 {
			t.Errorf("%s ran %d times at once", name, most)
		}
	}
}

func TestBackoffAndTimersSurviveTheDeathOfEverything(t *testing.T) {
	f := newFixture(t)
	f.cluster.Install(t, f.widgets)
	f.applyWidgets("failing", "timed")
	before := []*process.Process{f.SpawnWatcher(t), f.SpawnDispatcher(t), f.spawnWorker()}
	var failing, timed protocol.KeyRecord
	testbed.Eventually(t, func() error {
		held, err := f.Bus.LoadHeld(t.Context())
		for _, record := range held.Keys {
			if record.Key.Name == "failing" {
				failing = record
			} else {
				timed = record
			}
		}
		if failing.Attempts < 9 || timed.TimerAt.IsZero() {
			return errors.Join(err, fmt.Errorf("the held keys are %+v", held.Keys))
		}
		return nil
	})

	for _, child := range before {
		child.Kill()
	}
	f.NATS.Restart(t)
	f.SpawnWatcher(t)
	f.SpawnDispatcher(t)
	worker := f.spawnWorker()

	status := f.WaitController(t, "widgets", func(c protocol.ControllerStatus) bool {
		return len(c.Failures) == 1 && len(spansNamed(spansOf(worker, time.Now()), "failing")) > 0 && c.Failures[0].State == protocol.KeyRetrying
	})
	// From nothing, the back-off would have allowed nine runs in the time that one takes now.
	if attempts, runs := status.Failures[0].Attempts, len(spansNamed(spansOf(worker, time.Now()), "failing")); attempts < failing.Attempts || runs > 3 {
		t.Errorf("attempts went from %d to %d in %d runs", failing.Attempts, attempts, runs)
	}

	// The restart's resync runs the key early. A timer that started over would be due much later.
	var fired span
	testbed.EventuallyWithin(t, timerLength+testbed.Patience, func() error {
		for _, fired = range spansNamed(spansOf(worker, time.Now()), "timed") {
			if !fired.start.Before(timed.TimerAt) {
				return nil
			}
		}
		return errors.New("the timer has not fired")
	})
	if late := fired.start.Sub(timed.TimerAt); late > 5*time.Second {
		t.Errorf("the timer fired %s late", late)
	}
}

func TestWatchesDoNotGrowWithWorkers(t *testing.T) {
	f := newFixture(t)
	gadgets := testbed.NewCRD("Gadget")
	f.cluster.Install(t, f.widgets, gadgets)
	proxy := f.throughProxy()
	f.Start(t)
	watchesWith := func(replicas int, add int) (paths []string) {
		var last *recorder
		for range add {
			last = f.run(controller{declare: func(b *workers.Builder) { b.Owns(gadgets.Empty()) }})
		}
		f.WaitController(t, "widgets", func(c protocol.ControllerStatus) bool {
			return c.Workers == replicas && c.State == protocol.ControllerRunning
		})
		testbed.Eventually(t, func() error {
			f.applyWidgets(testbed.Unique("work"))
			if last.count() == 0 {
				return errors.New("the newest worker has had no work")
			}
			return nil
		})
		f.waitKind("widgets", "gadgets", protocol.Established, "")
		for _, watch := range proxy.OpenWatches("") {
			// This cluster lacks crdbus's own CRDs, so a watch of those is open only until it is refused.
			if !strings.Contains(watch.Path, "/crdbus.dev/") {
				paths = append(paths, watch.Path)
			}
		}
		slices.Sort(paths)
		return paths
	}

	one, eight := watchesWith(1, 1), watchesWith(8, 7)
	if !slices.Equal(one, eight) || len(proxy.OpenWatches("/widgets")) != 1 || len(proxy.OpenWatches("/gadgets")) != 1 {
		t.Errorf("watches with one worker: %v\nwith eight: %v", one, eight)
	}
}
