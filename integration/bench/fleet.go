package main

import (
	"encoding/json"
	"fmt"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/bench/system"
	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/integration/testbed/bulk"
)

const (
	kilobyte = 1 << 10
	megabyte = 1 << 20
	// sharedConcurrency is given to every side that is not measured one reconcile at a time.
	sharedConcurrency = 8
	slowPatience      = system.Patience
)

var engines = []load.Engine{load.Crdbus, load.Typed, load.Unstructured}

// widgets installs a kind that has count objects of about size bytes each.
func (b *bench) widgets(count, size int) testbed.CRD {
	crd := testbed.NewCRD("Widget")
	settings := map[string]any{}
	for i := range 20 {
		settings[fmt.Sprint("setting", i)] = strings.Repeat("x", (size-600)/20)
	}
	object := func(i int) *unstructured.Unstructured {
		return crd.Object("default", widgetName(i), map[string]any{"settings": settings})
	}
	if size > 8*kilobyte { // too large for the transactions of a bulk load
		b.cluster().Install(b, crd)
		for i := range count {
			b.cluster().Apply(b, object(i))
		}
		return crd
	}
	bulk.Load(b, b.cluster(), crd, count, object)
	b.cluster().Install(b, crd)
	// The API server refuses watches until its own cache is full.
	testbed.EventuallyWithin(b, slowPatience, func() error {
		watch, err := b.cluster().Objects(crd).Watch(b.Context(), metav1.SingleObject(metav1.ObjectMeta{Name: widgetName(0)}))
		if err == nil {
			watch.Stop()
		}
		return err
	})
	return crd
}

func widgetName(i int) string { return system.Bystander(i) }

// system starts the operator as in production, behind a proxy of the API server.
func (b *bench) system(engine load.Engine, widgets testbed.CRD, objects int) *system.System {
	return system.Start(b, b.cluster(), system.Options{Engine: engine, Widgets: widgets, Objects: objects, Proxied: true})
}

// sideOf names an engine in some situation.
func sideOf(engine load.Engine, situation string) string {
	name, _, _ := strings.Cut(string(engine), ",")
	return name + ": " + situation
}

// fleet is the processes of one side: for crdbus, NATS, a watcher and a dispatcher, and then operators.
type fleet struct {
	t        testbed.T
	spec     load.Spec
	pipeline *testbed.Pipeline
	env      []string
	// watcher and dispatcher are also among the processes.
	watcher, dispatcher *process.Process
	processes           []*process.Process
}

func (b *bench) fleet(t testbed.T, spec load.Spec) *fleet { return b.fleetOn(t, spec, 1) }

func (b *bench) fleetOn(t testbed.T, spec load.Spec, natsNodes int, env ...string) *fleet {
	spec.Build = testbed.Unique("build")
	f := &fleet{t: t, spec: spec, env: []string{"KUBECONFIG=" + b.cluster().Kubeconfig}}
	if spec.Engine != load.Crdbus {
		f.env = append(f.env, env...)
		return f
	}
	server, nodes := testbed.SpawnNATS(t, natsNodes)
	f.pipeline, f.processes = testbed.NewPipelineOn(t, b.cluster(), server), nodes
	f.env = append(f.pipeline.Env(), env...)
	replicas := fmt.Sprint("--stream-replicas=", natsNodes)
	f.watcher = f.spawn(testbed.Crdbus(t), "watcher", replicas)
	f.dispatcher = f.spawn(testbed.Crdbus(t), "dispatcher", replicas)
	return f
}

func (f *fleet) spawn(executable string, args ...string) *process.Process {
	child := testbed.Spawn(f.t, testbed.Command(executable, f.env, args...))
	f.processes = append(f.processes, child)
	return child
}

// standby adds a watcher or dispatcher, and returns once it is ready. A watcher then holds objects.
func (f *fleet) standby(role system.Role, objects int) *process.Process {
	standby := &system.Replica{Role: role, Address: testbed.FreeAddress(f.t)}
	standby.Process = f.spawn(testbed.Crdbus(f.t), string(role), "--http-listen", standby.Address)
	testbed.EventuallyWithin(f.t, slowPatience, func() error { return standby.Ready(f.t.Context(), objects) })
	return standby.Process
}

func (f *fleet) usage() process.Usage { return usageOf(f.t, f.processes...) }

func usageOf(t testbed.T, children ...*process.Process) (total process.Usage) {
	for _, child := range children {
		if !child.Exited() {
			usage, err := child.Usage()
			testbed.Must(t, err)
			total.CPU, total.Resident = total.CPU+usage.CPU, total.Resident+usage.Resident
		}
	}
	return total
}

// subject is one running operator.
type subject struct {
	*process.Process
	t       testbed.T
	url     string
	started time.Time
}

func (f *fleet) operator() *subject {
	spec, executable := f.spec, testbed.Build(f.t, "integration/bench/subject")
	if spec.Engine == load.Standalone {
		executable = testbed.Build(f.t, "integration/bench/embedded")
	}
	spec.Listen = testbed.FreeAddress(f.t)
	argument, err := json.Marshal(spec)
	testbed.Must(f.t, err)
	return &subject{t: f.t, url: "http://" + spec.Listen, started: time.Now(), Process: f.spawn(executable, string(argument))}
}

func fetchJSON(t testbed.T, url string, into any) error {
	body, err := testbed.Fetch(t.Context(), url)
	if err != nil {
		return err
	}
	return json.Unmarshal([]byte(body), into)
}

// await returns the operator's figures once it has made some number of reconciles.
func (s *subject) await(runs int) (stats load.Stats) {
	testbed.EventuallyWithin(s.t, slowPatience, func() (err error) {
		err = fetchJSON(s.t, s.url, &stats)
		if err == nil && stats.Runs < runs {
			err = fmt.Errorf("%d of %d reconciles", stats.Runs, runs)
		}
		return err
	})
	return stats
}

func runsOf(subjects []*subject) (runs int) {
	for _, s := range subjects {
		runs += s.await(0).Runs
	}
	return runs
}

// eachEngine gives a side for each engine.
func eachEngine(side func(testbed.T, load.Engine)) (sides []func(testbed.T)) {
	for _, engine := range engines {
		sides = append(sides, func(t testbed.T) { side(t, engine) })
	}
	return sides
}

func (b *bench) medianOf(m measure, engine load.Engine) float64 {
	return b.summary(m, string(engine)).Median
}

func megabytes(bytes int) float64 { return float64(bytes) / megabyte }
