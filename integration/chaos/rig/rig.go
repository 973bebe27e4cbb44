// Package rig runs crdbus as separate processes on a three-node NATS cluster, and injects faults.
//
// Every link between two parts passes through a proxy on loopback. A fault heals what it broke
// before it returns, and may overlap any fault that needs other parts.
package rig

import (
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/crdbus/crdbus/integration/chaos/history"
	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/testbed"
)

// Workload selects what the workers run.
type Workload string

// The workloads. Only All has a second API server, and `crdbus worker` beside the operators.
const (
	All      Workload = "all"
	Observer Workload = "observer"
)

// Options configure a Rig.
type Options struct {
	Workload Workload
	// Dir receives the history and the logs.
	Dir string
	// Env is added to each replica's environment.
	Env []string
	// Tap, if set, gives a writer for each direction of each replica's connections to NATS.
	Tap func() io.Writer
	// BeforeWipe, if set, is called while the stores that are about to be wiped are still there.
	BeforeWipe func()
}

// Rig is a running system.
type Rig struct {
	History *history.File
	Cluster *testbed.Cluster
	NATS    *NATS
	// Spare keeps each role's first replica from being replaced, so that a leak has time to show.
	// Meanwhile the operators keep their build.
	Spare atomic.Bool

	t        testbed.T
	options  Options
	replicas []*replica
	crashed  atomic.Bool
	releases releases
	second   *devcluster.Second

	// Each of these is held by one fault at a time.
	etcd, apiSpeed, apiErrors, apiLag, watches, rollout sync.Mutex
}

// New starts the system on a cluster that has the workload's kinds, and returns once it is ready.
func New(t testbed.T, cluster *testbed.Cluster, options Options) *Rig {
	t.Helper()
	r := &Rig{t: t, Cluster: cluster, options: options}
	testbed.Must(t, os.MkdirAll(r.LogDir(), 0o700))
	var err error
	r.History, err = history.Open(HistoryPath(options.Dir))
	testbed.Must(t, err)
	t.Cleanup(func() { testbed.Must(t, r.History.Close()) })

	r.NATS = newNATS(t, r.LogDir())
	if options.Workload == All {
		r.startSecondAPIServer()
	}
	r.releases.rollOut()
	for _, role := range slices.Concat([]role{worker, worker, worker, dispatcher, dispatcher}, slices.Repeat([]role{watcher}, history.Watchers)) {
		r.addReplica(role, false)
	}
	if options.Workload == All {
		r.addReplica(worker, true)
	}
	r.AwaitReady()
	return r
}

// HistoryPath is where the history of a run is.
func HistoryPath(dir string) string { return filepath.Join(dir, "history.jsonl") }

// LogDir holds a log for each process that was ever started.
func (r *Rig) LogDir() string { return filepath.Join(r.options.Dir, "logs") }

// DumpStacks ends every replica in a way that leaves its goroutines' stacks in its log.
func (r *Rig) DumpStacks() {
	for _, p := range r.replicas {
		i := p.current.Load()
		i.doomed.Store(true)
		i.Signal(syscall.SIGQUIT)
		_ = i.Wait(r.t.Context()) // That signal makes it fail.
	}
}

// Crashed reports whether a replica has ended unasked.
func (r *Rig) Crashed() bool { return r.crashed.Load() }

// AwaitReady returns once every replica says that it is ready.
func (r *Rig) AwaitReady() {
	for _, replica := range r.replicas {
		testbed.Eventually(r.t, replica.current.Load().ready)
	}
}

// Sample reads every replica's metrics.
func (r *Rig) Sample() (samples []history.Process, err error) {
	for _, replica := range r.replicas {
		sample, err := replica.sample(testbed.Patience)
		if err != nil {
			return nil, err
		}
		samples = append(samples, sample)
	}
	return samples, nil
}
