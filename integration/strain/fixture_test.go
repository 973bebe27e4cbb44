package strain_test

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/integration/testbed/bulk"
	"github.com/crdbus/crdbus/internal/install"
	"github.com/crdbus/crdbus/internal/kube"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

// quietPeriod is how long a test watches for something that must not happen.
const quietPeriod = 2 * time.Second

// fixture is a pipeline with nothing running in it, a namespace, and an installed kind.
type fixture struct {
	*testbed.Pipeline
	t         *testing.T
	cluster   *testbed.Cluster
	namespace string
	widgets   testbed.CRD
	journal   *testbed.Journal[entry]
}

// installation puts crdbus's own CRDs in the shared cluster, which the command status needs.
var installation struct {
	sync.Once
	err error
}

// newFixture starts with count widgets, which numbered names.
func newFixture(t *testing.T, count int) *fixture {
	t.Helper()
	t.Parallel()
	cluster := testbed.Shared(t)
	installation.Do(func() {
		_, installation.err = install.Run(t.Context(), install.Options{Config: cluster.Config, Namespace: kube.DefaultNamespace})
	})
	testbed.Must(t, installation.err)
	return newFixtureOn(t, cluster, testbed.NewPipeline(t, cluster), count)
}

func newFixtureOn(t *testing.T, cluster *testbed.Cluster, pipeline *testbed.Pipeline, count int) *fixture {
	t.Helper()
	f := &fixture{
		Pipeline: pipeline, t: t, cluster: cluster, namespace: cluster.Namespace(t),
		widgets: testbed.NewCRD("Widget"), journal: testbed.NewJournal[entry](t),
	}
	bulk.Load(t, cluster, f.widgets, count, func(i int) *unstructured.Unstructured { return f.widget(numbered(i)) })
	cluster.Install(t, f.widgets)
	return f
}

func numbered(i int) string { return fmt.Sprintf("n%05d", i) }

// on gives the same fixture for roles that reach the cluster or the bus another way, as in f.on(f.Via(proxy)).
func (f *fixture) on(pipeline *testbed.Pipeline) *fixture {
	other := *f
	other.Pipeline = pipeline
	return &other
}

func (f *fixture) widget(name string) *unstructured.Unstructured {
	return f.widgets.Object(f.namespace, name, nil)
}

// edit creates or changes a widget, which always gets a new generation. do may be empty.
func (f *fixture) edit(name, do string) *unstructured.Unstructured {
	f.t.Helper()
	widget := f.widgets.Object(f.namespace, name, map[string]any{"do": do, "edit": testbed.Unique("edit")})
	f.cluster.Apply(f.t, widget)
	return widget
}

func (f *fixture) remove(name string) {
	f.t.Helper()
	testbed.Must(f.t, f.cluster.Client.Delete(f.t.Context(), f.widget(name)))
}

// release ends every reconcile that holds or hangs, now and later.
func (f *fixture) release() {
	f.t.Helper()
	testbed.Must(f.t, os.WriteFile(releaseFile(f.journal.Path()), nil, 0o600))
}

// crdbus runs a command, such as status or why, against the pipeline, and gives what it printed.
func (f *fixture) crdbus(args ...string) string {
	f.t.Helper()
	output, err := testbed.Command(testbed.Crdbus(f.t), f.Env(), args...).CombinedOutput()
	if err != nil {
		f.t.Fatalf("crdbus %q: %v\n%s", args, err, output)
	}
	return string(output)
}

func (f *fixture) complete(o operator) operator {
	o.Kind, o.Journal = f.widgets.GVK(), f.journal.Path()
	if o.Name == "" {
		o.Name = testbed.Unique("worker")
	}
	return o
}

// runOperator runs an operator in this process.
func (f *fixture) runOperator(o operator) *testbed.Role {
	f.t.Helper()
	w := f.NewWorker(f.t, func(options *workers.Options) { options.Build = o.Build })
	testbed.Must(f.t, f.complete(o).declare(w))
	return f.RunWorker(f.t, w)
}

// spawnOperator runs an operator in a process that can be paused or killed.
func (f *fixture) spawnOperator(o operator) *process.Process {
	f.t.Helper()
	settings, err := json.Marshal(f.complete(o))
	testbed.Must(f.t, err)
	executable, err := os.Executable()
	testbed.Must(f.t, err)
	return testbed.Spawn(f.t, testbed.Command(executable, append(f.Env(), operatorVariable+"="+string(settings))))
}

// entries gives the journal's lines that match, oldest first.
func (f *fixture) entries(matches func(entry) bool) (found []entry) {
	f.t.Helper()
	for _, e := range f.journal.Lines() {
		if matches(e) {
			found = append(found, e)
		}
	}
	return found
}

// starts gives a line for each reconcile that has started.
func (f *fixture) starts() []entry { return f.entries(func(e entry) bool { return !e.Ended }) }

func (f *fixture) startsOf(name string) []entry {
	return slices.DeleteFunc(f.starts(), func(e entry) bool { return e.Name != name })
}

// awaitEntries waits until at least count lines match, and gives them. It gives up only when no more
// come, so that thousands of reconciles are no test of the machine's speed.
func (f *fixture) awaitEntries(count int, what string, matches func(entry) bool) []entry {
	f.t.Helper()
	found := f.entries(matches)
	for len(found) < count {
		before := len(found)
		testbed.Eventually(f.t, func() error {
			if found = f.entries(matches); len(found) == before {
				return fmt.Errorf("%d reconciles %s, and not %d", len(found), what, count)
			}
			return nil
		})
	}
	return found
}

// awaitStarted waits for a reconcile that has read this generation of a widget.
func (f *fixture) awaitStarted(widget *unstructured.Unstructured) entry {
	f.t.Helper()
	return f.awaitEntries(1, "started on "+widget.GetName(), func(e entry) bool {
		return e.Name == widget.GetName() && e.Generation == widget.GetGeneration()
	})[0]
}

// awaitDone waits for a reconcile that read this generation of a widget, and succeeded.
func (f *fixture) awaitDone(widget *unstructured.Unstructured) entry {
	f.t.Helper()
	return f.awaitEntries(1, "succeeded on "+widget.GetName(), func(e entry) bool {
		return e.Name == widget.GetName() && e.Generation == widget.GetGeneration() && e.Ended && e.Error == ""
	})[0]
}

// awaitIdle waits until at least this many reconciles have ended, and the controller has no key left.
func (f *fixture) awaitIdle(reconciles int) {
	f.t.Helper()
	f.awaitEntries(reconciles, "ended", func(e entry) bool { return e.Ended })
	f.awaitStatus(func(c protocol.ControllerStatus) bool { return c.Keys == protocol.KeyCounts{} && c.Workers > 0 })
}

func (f *fixture) awaitStatus(condition func(protocol.ControllerStatus) bool) protocol.ControllerStatus {
	f.t.Helper()
	return f.WaitController(f.t, controllerName, condition)
}

// neverCancelled fails the test if a reconcile has been cancelled.
func (f *fixture) neverCancelled() {
	f.t.Helper()
	if cancelled := f.entries(func(e entry) bool { return e.Cancelled }); len(cancelled) > 0 {
		f.t.Fatalf("%d reconciles were cancelled, such as %+v", len(cancelled), cancelled[0])
	}
}

// staysQuiet fails the test if a reconcile starts during quietPeriod.
func (f *fixture) staysQuiet() {
	f.t.Helper()
	before := len(f.starts())
	testbed.Consistently(f.t, quietPeriod, func() error {
		if later := f.starts()[before:]; len(later) > 0 {
			return fmt.Errorf("%d more reconciles started, such as %+v", len(later), later[0])
		}
		return nil
	})
}
