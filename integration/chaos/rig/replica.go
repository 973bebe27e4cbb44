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

	links   map[peer]*link
	watches *watchBreaker // only for a watcher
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
	// doomed is set before the rig ends the process.
	doomed atomic.Bool
}

func (r *Rig) addReplica(role role, builtin bool) {
	t, number := r.t, len(r.withRole(role))+1
	p := &replica{rig: r, role: role, name: fmt.Sprint(role, "-", number), first: number == 1, builtin: builtin}
	p.links = map[peer]*link{toNATS: {}, toAPI: {}}
	p.env = slices.Concat(r.options.Env, []string{"KUBECONFIG=" + p.linkToAPI().Kubeconfig, "GORACE=halt_on_error=1 atexit_sleep_ms=0"})
	if r.NATS != nil {
		var urls []string
		for _, node := range r.NATS.nodes {
			proxy := testbed.NewTCPProxy(t, node.Address)
			proxy.Tap(r.options.Tap)
			p.links[toNATS].proxies, urls = append(p.links[toNATS].proxies, proxy), append(urls, "nats://"+proxy.Address)
		}
		p.env = append(p.env, "NATS_URL="+strings.Join(urls, ","))
	}
	r.replicas = append(r.replicas, p)
	p.start()
}

func (r *Rig) withRole(role role) []*replica {
	return slices.DeleteFunc(slices.Clone(r.replicas), func(p *replica) bool { return p.role != role })
}

func (p *replica) linkToAPI() testbed.Access {
	t, access := p.rig.t, p.rig.Cluster.Access
	if p.role == watcher {
		proxy := testbed.NewAPIProxy(t, access)
		p.watches, p.links[toAPI].proxies = newWatchBreaker(proxy), []*testbed.TCPProxy{proxy.TCPProxy}
		return proxy.Access
	}
	config := *access.Config
	proxy := testbed.NewTCPProxy(t, strings.TrimPrefix(config.Host, "https://"))
	config.Host, p.links[toAPI].proxies = "https://"+proxy.Address, []*testbed.TCPProxy{proxy}
	return testbed.NewAccess(t, &config)
}

func (p *replica) command() (dir string, args []string) {
	switch r := p.rig; {
	case p.builtin:
		return "cmd/crdbus", []string{"worker", "--hooks=false"}
	case p.role == worker:
		return "integration/chaos/operator", []string{
			"--history", HistoryPath(r.options.Dir), "--workload", string(r.options.Workload), "--build", fmt.Sprint(r.builds.Load()),
		}
	}
	return "cmd/crdbus", []string{string(p.role), "--stream-replicas=3"}
}

// start makes a new process the current one, and leaves any old one running.
func (p *replica) start() *instance {
	t, i := p.rig.t, &instance{address: testbed.FreeAddress(p.rig.t)}
	dir, args := p.command()
	cmd := testbed.Command(testbed.Build(t, dir), p.env, append(args, "--http-listen", i.address)...)
	var err error
	i.Process, err = process.Start(cmd, filepath.Join(p.rig.LogDir(), fmt.Sprintf("%s.%03d.log", p.name, p.starts.Add(1))))
	testbed.Must(t, err)
	t.Cleanup(i.kill)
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

func (i *instance) kill() {
	i.doomed.Store(true)
	i.Kill()
}

func (p *replica) terminate(i *instance) {
	i.doomed.Store(true)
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
		case "crdbus_leader", "leader_election_master_status":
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
