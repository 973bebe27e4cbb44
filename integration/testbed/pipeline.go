package testbed

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/crdbus/crdbus/dispatcher"
	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/watcher"
	"github.com/crdbus/crdbus/workers"
)

// Pipeline is one installation of crdbus: a bus and an election namespace of its own. Nothing runs
// in it until roles are started.
type Pipeline struct {
	// Access and NATSURL are how roles reach the cluster and the bus.
	Access
	NATSURL string
	NATS    *NATS
	// Namespace holds the elections' Leases.
	Namespace string
	// Log collects what the roles in this process log. Its end is shown if the test fails.
	Log *Log
	// Bus is a connection for asking the dispatcher and reading held keys.
	Bus *bus.Conn
}

// NewPipeline prepares a pipeline on a new NATS server.
func NewPipeline(t T, c *Cluster) *Pipeline {
	t.Helper()
	return NewPipelineOn(t, c, NewNATS(t))
}

// NewPipelineOn prepares a pipeline on a given NATS server.
func NewPipelineOn(t T, c *Cluster, server *NATS) *Pipeline {
	t.Helper()
	p := &Pipeline{Access: c.Access, NATS: server, NATSURL: server.URL, Namespace: c.Namespace(t), Log: &Log{}}
	var err error
	p.Bus, err = bus.Connect(bus.Options{URL: server.URL, Role: "testbed", Logger: slog.New(slog.DiscardHandler)})
	Must(t, err)
	t.Cleanup(func() {
		p.Bus.Close()
		if log := p.Log.String(); t.Failed() && log != "" {
			t.Logf("log of the pipeline:\n%s", process.Tail(log))
		}
	})
	return p
}

// As returns the same pipeline for roles that reach the cluster another way.
func (p *Pipeline) As(access Access) *Pipeline {
	other := *p
	other.Access = access
	return &other
}

// Via returns the same pipeline for roles that reach the bus through a proxy.
func (p *Pipeline) Via(proxy *TCPProxy) *Pipeline {
	other := *p
	other.NATSURL = strings.Replace(p.NATS.URL, p.NATS.Address, proxy.Address, 1)
	return &other
}

// Start runs a watcher and a dispatcher in this process.
func (p *Pipeline) Start(t T) {
	t.Helper()
	p.StartWatcher(t)
	p.StartDispatcher(t)
}

// WatcherOptions are those of StartWatcher.
func (p *Pipeline) WatcherOptions() watcher.Options {
	return watcher.Options{Config: p.Config, NATSURL: p.NATSURL, Namespace: p.Namespace, Logger: p.Log.Logger()}
}

// StartWatcher runs a watcher in this process.
func (p *Pipeline) StartWatcher(t T) *Role {
	t.Helper()
	w, err := watcher.New(p.WatcherOptions())
	Must(t, err)
	return StartRole(t, w)
}

// DispatcherOptions are those of StartDispatcher.
func (p *Pipeline) DispatcherOptions() dispatcher.Options {
	return dispatcher.Options{Config: p.Config, NATSURL: p.NATSURL, Namespace: p.Namespace, Logger: p.Log.Logger()}
}

// StartDispatcher runs a dispatcher in this process.
func (p *Pipeline) StartDispatcher(t T) *Role {
	t.Helper()
	d, err := dispatcher.New(p.DispatcherOptions())
	Must(t, err)
	return StartRole(t, d)
}

// WorkerOptions connect a worker to the pipeline, with Scheme.
func (p *Pipeline) WorkerOptions(T) workers.Options {
	return workers.Options{Scheme: Scheme, Config: p.Config, NATSURL: p.NATSURL, Logger: p.Log.Logger(), DrainTimeout: time.Second}
}

// NewWorker returns a worker for RunWorker. Each of configure may change its options first.
func (p *Pipeline) NewWorker(t T, configure ...func(*workers.Options)) *workers.Worker {
	t.Helper()
	options := p.WorkerOptions(t)
	for _, change := range configure {
		change(&options)
	}
	w, err := workers.New(options)
	Must(t, err)
	return w
}

// RunWorker runs a worker in this process.
func (p *Pipeline) RunWorker(t T, w *workers.Worker) *Role { return StartRole(t, w) }

// Env is what a child needs in its environment to join the pipeline.
func (p *Pipeline) Env() []string {
	return []string{"KUBECONFIG=" + p.Kubeconfig, "NATS_URL=" + p.NATSURL, "CRDBUS_NAMESPACE=" + p.Namespace}
}

// Spawn runs a child with Env.
func (p *Pipeline) Spawn(t T, executable string, args ...string) *process.Process {
	t.Helper()
	return Spawn(t, Command(executable, p.Env(), args...))
}

// SpawnWatcher runs "crdbus watcher" as a child.
func (p *Pipeline) SpawnWatcher(t T, flags ...string) *process.Process {
	t.Helper()
	return p.Spawn(t, Crdbus(t), append([]string{"watcher"}, flags...)...)
}

// SpawnDispatcher runs "crdbus dispatcher" as a child.
func (p *Pipeline) SpawnDispatcher(t T, flags ...string) *process.Process {
	t.Helper()
	return p.Spawn(t, Crdbus(t), append([]string{"dispatcher"}, flags...)...)
}

// Crdbus returns the path of the crdbus command.
func Crdbus(t T) string {
	t.Helper()
	return Build(t, "cmd/crdbus")
}

// Controller asks the dispatcher about one controller.
func (p *Pipeline) Controller(ctx context.Context, name string) (protocol.ControllerStatus, error) {
	status, err := bus.Request[protocol.Status](ctx, p.Bus, bus.SubjectStatus, protocol.None{}, 5*time.Second)
	if err != nil {
		return protocol.ControllerStatus{}, err
	}
	i := slices.IndexFunc(status.Controllers, func(c protocol.ControllerStatus) bool { return c.Name == name })
	if i < 0 {
		return protocol.ControllerStatus{}, fmt.Errorf("the dispatcher does not know controller %q", name)
	}
	return status.Controllers[i], nil
}

// WaitController waits until a controller's status satisfies a condition, and returns that status.
func (p *Pipeline) WaitController(t T, name string, condition func(protocol.ControllerStatus) bool) (status protocol.ControllerStatus) {
	t.Helper()
	Eventually(t, func() (err error) {
		if status, err = p.Controller(t.Context(), name); err == nil && !condition(status) {
			err = fmt.Errorf("the controller's status is still %s", protocol.Encode(status))
		}
		return err
	})
	return status
}

// Runner is a watcher, a dispatcher or a worker.
type Runner interface {
	Run(context.Context) error
	Ready(context.Context) error
}

// Role is a Runner at work in this process.
type Role struct {
	// Ready is the role's readiness check.
	Ready func(context.Context) error
	// Stop shuts the role down gracefully, and waits for it.
	Stop func()
}

// StartRole runs r until it is stopped or t ends. If it ends sooner, or with an error, t fails.
func StartRole(t T, r Runner) *Role {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		if err := r.Run(ctx); err != nil || ctx.Err() == nil {
			t.Errorf("%T ended: %v", r, err)
		}
	})
	role := &Role{Ready: r.Ready, Stop: func() {
		cancel()
		running.Wait()
	}}
	t.Cleanup(role.Stop)
	return role
}

// Log keeps log lines in memory. It is safe for concurrent use.
type Log struct {
	mu   sync.Mutex
	text strings.Builder
}

// Logger returns a logger that writes to l.
func (l *Log) Logger() *slog.Logger { return slog.New(slog.NewTextHandler(l, nil)) }

func (l *Log) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(line)
}

func (l *Log) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}
