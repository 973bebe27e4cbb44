// Package system runs the benchmarks' operator as it would run in production, edits its objects,
// and tells from its journal what became of each edit.
//
// On crdbus a system is three NATS nodes, two watchers, two dispatchers and three workers. On
// controller-runtime it is a leader and a warm standby. Each is a process, and one that ends stays
// down until Revive is called. Systems on one cluster share nothing but the API server.
package system

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/integration/testbed/bulk"
)

const (
	// Patience allows for listing and reconciling 100,000 objects.
	Patience = 5 * time.Minute

	workers, slotsEach = 3, 8
	natsNodes          = 3
	// One in listedShare of the second kind's objects is listed by each reconcile of an edit.
	gadgets, listedShare = 2000, 200
)

// Options configure a System.
type Options struct {
	Engine load.Engine
	// Widgets is an installed kind with Objects objects, named by Bystander, which are never edited.
	Widgets testbed.CRD
	Objects int
	// Proxied puts System.API between every process and the API server.
	Proxied bool
}

// System is a running operator with all that it needs. It is not safe for concurrent use.
type System struct {
	Options
	API *testbed.APIProxy
	// Build is that of the operators started from now on.
	Build string

	t         testbed.T
	cluster   *testbed.Cluster
	namespace string // of the elections
	env       []string
	journal   *testbed.Journal[load.Run]
	replicas  []*Replica
}

// Bystander names an object that is never edited.
func Bystander(i int) string { return fmt.Sprintf("%s%06d", bystanderPrefix, i) }

const bystanderPrefix = "widget-"

// Start returns once every object has been reconciled, and the standbys are warm.
func Start(t testbed.T, cluster *testbed.Cluster, options Options) *System {
	s := &System{Options: options, Build: testbed.Unique("build"), t: t, cluster: cluster, namespace: cluster.Namespace(t)}
	s.installGadgets()
	s.journal = testbed.NewJournal[load.Run](t)
	access := cluster.Access
	if options.Proxied {
		s.API = testbed.NewAPIProxy(t, access)
		access = s.API.Access
	}
	s.env = []string{"KUBECONFIG=" + access.Kubeconfig, "CRDBUS_NAMESPACE=" + s.namespace}

	roles := []Role{Manager, Manager}
	if options.Engine == load.Crdbus {
		s.startNATS()
		roles = append([]Role{Watcher, Watcher, Dispatcher, Dispatcher}, slices.Repeat([]Role{Worker}, workers)...)
	}
	for _, role := range roles {
		s.add(&Replica{Role: role})
	}
	s.AwaitBuild()
	s.AwaitReady()
	s.AwaitQuiet()
	return s
}

func (s *System) installGadgets() {
	crd := testbed.NewCRDIn(s.Widgets.Spec.Group, load.ListedKind)
	if s.cluster.Client.Get(s.t.Context(), client.ObjectKey{Name: crd.Name}, crd.DeepCopy()) == nil {
		return // An earlier system had these widgets.
	}
	bulk.Load(s.t, s.cluster, crd, gadgets, func(i int) *unstructured.Unstructured {
		gadget := crd.Object(namespace, fmt.Sprint("gadget-", i), nil)
		gadget.SetLabels(map[string]string{load.ListedLabel: fmt.Sprint(i%listedShare == 0)})
		return gadget
	})
	s.cluster.Install(s.t, crd)
}

func (s *System) startNATS() {
	nodes, urls := testbed.NewNATSNodes(s.t, natsNodes)
	s.env = append(s.env, "NATS_URL="+urls)
	for _, node := range nodes {
		s.add(&Replica{Role: NATS, node: node})
	}
	s.AwaitReady()
}

func (s *System) add(r *Replica) {
	s.replicas = append(s.replicas, r)
	s.start(r)
}

// start gives r a new process, and leaves any old one running.
func (s *System) start(r *Replica) {
	if r.Role == NATS {
		r.Process, r.Address = testbed.Spawn(s.t, r.node.Command(s.t)), r.node.Monitor
		return
	}
	r.Address = testbed.FreeAddress(s.t)
	executable, args := testbed.Crdbus(s.t), []string{string(r.Role), "--http-listen", r.Address, fmt.Sprint("--stream-replicas=", natsNodes)}
	if r.Role == Worker || r.Role == Manager {
		executable, args = testbed.Build(s.t, "integration/bench/subject"), []string{s.operatorSpec(r)}
	}
	r.Process = testbed.Spawn(s.t, testbed.Command(executable, s.env, args...))
}

func (s *System) operatorSpec(r *Replica) string {
	spec := load.Spec{
		Engine: s.Engine, Work: load.Follow, Concurrency: slotsEach, Group: s.Widgets.Spec.Group,
		ElectionNamespace: s.namespace, Build: s.Build, Listen: r.Address, Journal: s.journal.Path(),
	}
	if r.Role == Manager {
		spec.Concurrency *= workers
	}
	argument, err := json.Marshal(spec)
	testbed.Must(s.t, err)
	return string(argument)
}

// Replicas returns those that have a role.
func (s *System) Replicas(role Role) []*Replica {
	return slices.DeleteFunc(slices.Clone(s.replicas), func(r *Replica) bool { return r.Role != role })
}

// OperatorRole is Worker or Manager.
func (s *System) OperatorRole() Role { return s.replicas[len(s.replicas)-1].Role }

// Running returns the replica whose process made a run.
func (s *System) Running(run load.Run) *Replica {
	i := slices.IndexFunc(s.replicas, func(r *Replica) bool { return r.PID() == run.PID })
	if i < 0 {
		s.t.Fatalf("the process that ran %s has been replaced", run.Name)
	}
	return s.replicas[i]
}

// Leader returns the replica that leads a role.
func (s *System) Leader(role Role) (leader *Replica) {
	testbed.Eventually(s.t, func() error {
		for _, leader = range s.Replicas(role) {
			if leader.leads(s.t.Context()) {
				return nil
			}
		}
		return fmt.Errorf("no %s leads", role)
	})
	return leader
}

// terms counts the terms of all elections. Only the difference between two calls means anything.
func (s *System) terms() (terms int) {
	var leases coordinationv1.LeaseList
	testbed.Must(s.t, s.cluster.Client.List(s.t.Context(), &leases, client.InNamespace(s.namespace)))
	for _, lease := range leases.Items {
		terms += int(ptr.Deref(lease.Spec.LeaseTransitions, 0))
	}
	return terms
}

// Revive starts a process for each replica whose process has ended, and returns their number.
func (s *System) Revive() (revived int) {
	for _, r := range s.replicas {
		if r.Exited() {
			s.start(r)
			revived++
		}
	}
	return revived
}

// RollOut replaces the operators with a new build, as a Deployment does: each new process is ready
// before an old one is stopped. A leader goes last, so that leadership moves only once.
func (s *System) RollOut() {
	s.Build = testbed.Unique("build")
	operators := s.Replicas(s.OperatorRole())
	if s.OperatorRole() == Manager && s.Leader(Manager) == operators[0] {
		slices.Reverse(operators)
	}
	for _, r := range operators {
		old := r.Process
		s.start(r)
		s.awaitReady(r)
		testbed.Must(s.t, old.Terminate(s.t.Context()))
	}
}

// AwaitReady returns once every replica is ready, and each standby has all the objects.
func (s *System) AwaitReady() {
	for _, r := range s.replicas {
		s.awaitReady(r)
	}
}

func (s *System) awaitReady(r *Replica) {
	testbed.EventuallyWithin(s.t, Patience, func() error {
		if r.Exited() {
			s.t.Fatalf("a %s has ended: %v", r.Role, cmp.Or(r.Wait(s.t.Context()), errors.New("exit status 0")))
		}
		return r.Ready(s.t.Context(), s.Objects+gadgets)
	})
}

// AwaitBuild returns once the newest build has reconciled every bystander.
func (s *System) AwaitBuild() {
	seen, next := map[string]bool{}, 0
	testbed.EventuallyWithin(s.t, Patience, func() error {
		runs := Runs(s.journal.Lines())
		for _, run := range runs[next:] {
			if run.Build == s.Build && run.Outcome == load.Done && strings.HasPrefix(run.Name, bystanderPrefix) {
				seen[run.Name] = true
			}
		}
		if next = len(runs); len(seen) < s.Objects {
			return fmt.Errorf("the build has reconciled %d of %d objects", len(seen), s.Objects)
		}
		return nil
	})
}

// AwaitQuiet returns once no reconcile has been recorded for a second.
func (s *System) AwaitQuiet() {
	count, since := -1, time.Time{}
	testbed.EventuallyWithin(s.t, Patience, func() error {
		if now := len(s.journal.Lines()); now != count {
			count, since = now, time.Now()
		}
		if time.Since(since) < time.Second {
			return errors.New("reconciles go on")
		}
		return nil
	})
}
