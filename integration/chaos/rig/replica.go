package rig

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/crdbus/crdbus/integration/chaos/history"
	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
)

type role string

const (
	watcher    role = "watcher"
	dispatcher role = "dispatcher"
	worker     role = "worker"
)

// replica is a place in a Deployment: one process after another, on the same links.
type replica struct {
	rig   *Rig
	role  role
	name  string
	first bool
	// builtin workers are `crdbus worker`; the others are the operator.
	builtin bool
	env     []string

	links map[peer]*link
	api   *testbed.APIProxy
	// life is held by the fault that acts on the process.
	life    sync.Mutex
	current atomic.Pointer[instance]
	starts  atomic.Int32
}

type peer string

const (
	toNATS peer = "nats"
	toAPI  peer = "api"
)

// link is the proxies between two parts. Its lock is held by the fault that acts on it.
type link struct {
	sync.Mutex
	proxies []*testbed.TCPProxy
}

func (l *link) breakFor(t testbed.T, hold time.Duration, how func(*testbed.TCPProxy)) {
	for _, proxy := range l.proxies {
		how(proxy)
	}
	time.Sleep(hold)
	for _, proxy := range l.proxies {
		proxy.Restore(t)
	}
}

// instance is one process of a replica.
type instance struct {
	*process.Process
	address string
	host    history.Host
	// doomed is set before the rig ends the process.
	doomed atomic.Bool
}

func (r *Rig) addReplica(role role, builtin bool) {
	t, number := r.t, len(r.withRole(role))+1
	p := &replica{rig: r, role: role, name: fmt.Sprint(role, "-", number), first: number == 1, builtin: builtin}
	p.links = map[peer]*link{toNATS: {}, toAPI: {}}
	p.api = testbed.NewAPIProxy(t, r.Cluster.Access, r.furtherAPIServers()...)
	p.links[toAPI].proxies = []*testbed.TCPProxy{p.api.TCPProxy}
	var urls []string
	for _, node := range r.NATS.nodes {
		proxy := testbed.NewTCPProxy(t, node.Address)
		proxy.Tap(r.options.Tap)
		p.links[toNATS].proxies, urls = append(p.links[toNATS].proxies, proxy), append(urls, "nats://"+proxy.Address)
	}
	p.env = slices.Concat(r.options.Env, []string{
		"KUBECONFIG=" + p.api.Kubeconfig, "NATS_URL=" + strings.Join(urls, ","), "GORACE=halt_on_error=1 atexit_sleep_ms=0",
	})
	r.replicas = append(r.replicas, p)
	p.start()
}

func (r *Rig) withRole(role role) []*replica {
	return slices.DeleteFunc(slices.Clone(r.replicas), func(p *replica) bool { return p.role != role })
}

func (p *replica) isOperator() bool { return p.role == worker && !p.builtin }

func (p *replica) command(release history.Release) (dir string, args []string) {
	switch options := p.rig.options; {
	case p.builtin:
		return "cmd/crdbus", []string{"worker", "--cache-flush-interval=24h"} // No periodic resync falls within a run.
	case p.isOperator():
		args = []string{
			"--history", HistoryPath(options.Dir), "--workload", string(options.Workload),
			"--replica", p.name, "--build", release.Build, "--rollout", strconv.Itoa(release.Rollout),
		}
		if p.first && options.Workload == All {
			args = append(args, "--cache-bytes=16384") // This holds a few objects, so it evicts all the time.
		}
		return "integration/chaos/operator", args
	}
	return "cmd/crdbus", []string{string(p.role), "--stream-replicas=3"}
}

// start makes a new process the current one, and leaves any old one running.
func (p *replica) start() *instance {
	t, i := p.rig.t, &instance{address: testbed.FreeAddress(p.rig.t), host: history.Host{Replica: p.name}}
	if p.isOperator() {
		i.host.Release = p.rig.Release()
	}
	dir, args := p.command(i.host.Release)
	cmd := testbed.Command(testbed.Build(t, dir), p.env, append(args, "--http-listen", i.address)...)
	var err error
	i.Process, err = process.Start(cmd, filepath.Join(p.rig.LogDir(), fmt.Sprintf("%s.%03d.log", p.name, p.starts.Add(1))))
	testbed.Must(t, err)
	i.host.PID = i.PID()
	p.rig.History.Record(history.Event{Type: history.Started, Run: history.Run{Host: i.host}})
	t.Cleanup(func() {
		i.doomed.Store(true)
		i.Kill()
	})
	p.current.Store(i)
	go func() {
		if err := i.Wait(context.Background()); !i.doomed.Load() {
			p.crash(i, fmt.Errorf("it ended unasked: %w", err))
		}
	}()
	return i
}

func (p *replica) crash(i *instance, err error) {
	p.rig.History.Record(history.Event{Type: history.Crashed, Detail: fmt.Sprintf("%s: %v\n%s", p.name, err, process.Tail(i.Log()))})
	p.rig.crashed.Store(true)
}

func (p *replica) doom(i *instance) {
	i.doomed.Store(true)
	p.rig.History.Record(history.Event{Type: history.Stopping, Run: history.Run{Host: i.host}})
}

func (p *replica) kill(i *instance) {
	p.doom(i)
	i.Kill()
}

func (p *replica) terminate(i *instance) {
	p.doom(i)
	ctx, cancel := context.WithTimeout(context.Background(), testbed.Patience)
	defer cancel()
	// A process that has only just started has no handler yet.
	if err := i.Terminate(ctx); err != nil && (i.Log() != "" || !i.Exited()) {
		p.crash(i, fmt.Errorf("after SIGTERM: %w", err))
		i.Kill()
	}
}

func (i *instance) alive() error {
	_, err := fetch(i.address, "/healthz", time.Second)
	return err
}

func (i *instance) ready() error {
	_, err := fetch(i.address, "/readyz", time.Second)
	return err
}

func (p *replica) sample(patience time.Duration) (history.Process, error) {
	i := p.current.Load()
	text, err := fetch(i.address, "/metrics", patience)
	sample := history.Process{Name: p.name, PID: i.PID()}
	for line := range strings.Lines(text) {
		fields := strings.Fields(line)
		if len(fields) < 2 {
			continue
		}
		value, _ := strconv.ParseFloat(fields[len(fields)-1], 64)
		switch name, _, _ := strings.Cut(fields[0], "{"); name {
		case "go_goroutines":
			sample.Goroutines = int(value)
		case "go_memstats_next_gc_bytes":
			sample.HeapGoal = int(value)
		case "crdbus_leader":
			sample.Leading = value == 1
		}
	}
	if err == nil && (sample.Goroutines == 0 || sample.HeapGoal == 0) {
		err = fmt.Errorf("%s does not export its goroutines and heap", p.name)
	}
	return sample, err
}

func fetch(address, path string, patience time.Duration) (string, error) {
	client := http.Client{Timeout: patience, Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://" + address + path)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s%s: %s", address, path, body)
	}
	return string(body), err
}
