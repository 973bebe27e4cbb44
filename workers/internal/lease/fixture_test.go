package lease_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"go.uber.org/goleak"

	"github.com/crdbus/crdbus/internal/leaseholder"
	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/lease"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	length = 2 * time.Second
	usable = length * 9 / 10
	every  = length / 4
)

var (
	errNoResponders = protocol.ErrNoDispatcher
	widgets         = protocol.KindID{Group: "example.com", Version: "v1", Resource: "widgets"}
)

// script is what a test can change and observe around a Holder.
type script struct {
	// What the surroundings say.
	state        lease.State
	prefetch     map[string]int
	kind         protocol.Kind
	failure      error         // of every request
	delay        time.Duration // of every reply
	reply        protocol.HeartbeatReply
	verdict      protocol.Verdict
	subscribeErr error

	// What they have been told.
	heartbeats []protocol.Heartbeat
	reports    []protocol.Reports
	subscribed []protocol.KindID
	resynced   map[string]time.Time
	log        bytes.Buffer
}

// world plays the dispatcher, the catalog, the inbox and the work around a running Holder.
type world struct {
	protocol.Dispatcher // A Holder needs only Heartbeat and Report.
	t                   *testing.T
	holder              *lease.Holder
	stop                func()
	kinds, connection   notify.Broadcast

	mu sync.Mutex
	script
	lastToken uint64
}

// inWorld runs a test on a fake clock, once the first heartbeat has been answered.
func inWorld(t *testing.T, test func(*world)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{t: t}
		w.reply.Protocol = protocol.Revision
		w.kind = protocol.Kind{KindID: widgets, Watch: 1, Condition: protocol.Condition{State: protocol.Established}}
		w.state = lease.State{Declaration: 1, Controllers: []lease.Controller{{
			Spec: protocol.Controller{Name: "widgets", Lease: length, Sources: []protocol.Source{{Role: protocol.For}}},
		}}}
		w.holder = lease.New(lease.Options{
			Worker: "one", Dispatcher: w, Catalog: catalog{w}, Log: slog.New(slog.NewTextHandler(w, nil)), ShouldLog: func(string) bool { return true },
		})
		ctx, cancel := context.WithCancel(w.t.Context())
		var running sync.WaitGroup
		running.Go(func() { w.holder.Run(ctx, w, w) })
		w.stop = func() {
			cancel()
			running.Wait()
		}
		defer w.stop()
		synctest.Wait()
		test(w)
	})
}

// with changes or reads the script once everything else has come to rest.
func (w *world) with(f func(*script)) {
	synctest.Wait()
	w.mu.Lock()
	defer w.mu.Unlock()
	f(&w.script)
}

func (w *world) lastHeartbeat() (last protocol.Heartbeat) {
	w.with(func(s *script) { last = s.heartbeats[len(s.heartbeats)-1] })
	return last
}

func (w *world) listed() (leases []protocol.Lease) {
	for _, held := range w.lastHeartbeat().Leases {
		leases = append(leases, held.Lease)
	}
	return leases
}

func (w *world) setKind(state protocol.State, reason protocol.Reason) {
	w.with(func(s *script) { s.kind.State, s.kind.Reason = state, reason })
	w.kinds.Notify()
}

func (w *world) equal(what string, want, got any) {
	w.t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty(), cmpopts.EquateErrors()); diff != "" {
		w.t.Errorf("%s: -want +got:\n%s", what, diff)
	}
}

type task struct {
	lease.Lease
	name protocol.Lease
	ctx  context.Context
}

func (w *world) grant() *task { return w.grantAfter(w.lastHeartbeat().Sequence, "widgets") }

func (w *world) grantAfter(heartbeat uint64, controller string) *task {
	w.lastToken++
	ctx, cancel := context.WithCancelCause(context.Background())
	w.t.Cleanup(func() { cancel(nil) })
	t := &task{ctx: ctx, name: protocol.Lease{Token: protocol.Token{Epoch: 1, Count: w.lastToken}, Controller: controller}}
	t.Lease, _ = w.holder.Accept(leaseholder.Grant{Lease: t.name, Heartbeat: heartbeat, Length: length, Cancel: cancel})
	return t
}

var errWaits = errors.New("the write still waits")

// write starts a write, and gives a function that says how it stands.
func (t *task) write() (outcome func() error) {
	done := make(chan error, 1)
	go func() { done <- t.Confirm(t.ctx) }()
	return func() error {
		synctest.Wait()
		select {
		case err := <-done:
			return err
		default:
			return errWaits
		}
	}
}

func (t *task) cancelledBy() error {
	synctest.Wait()
	return context.Cause(t.ctx)
}

func (w *world) Heartbeat(ctx context.Context, heartbeat protocol.Heartbeat, _ time.Duration) (protocol.HeartbeatReply, error) {
	w.mu.Lock()
	w.heartbeats = append(w.heartbeats, heartbeat)
	if heartbeat.Declares && w.failure == nil {
		w.reply.Declaration = heartbeat.Declaration
	}
	reply, err, delay := w.reply, w.failure, w.delay
	w.mu.Unlock()
	select {
	case <-time.After(delay):
		return reply, err
	case <-ctx.Done():
		return reply, ctx.Err()
	}
}

func (w *world) Report(_ context.Context, reports protocol.Reports) (protocol.Verdict, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.reports = append(w.reports, reports)
	return w.verdict, w.failure
}

func (w *world) Subscribe(kinds []protocol.KindID) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.subscribeErr == nil {
		w.subscribed = kinds
	}
	return w.subscribeErr
}

func (w *world) Changed() <-chan struct{} { return w.connection.Next() }

func (w *world) State() lease.State {
	w.mu.Lock()
	defer w.mu.Unlock()
	state := w.state
	state.Controllers = slices.Clone(state.Controllers)
	return state
}

func (w *world) Prefetch() map[string]int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.prefetch
}

func (w *world) Hung(protocol.Lease) {}

func (w *world) Resynced(_ context.Context, controller string, at time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.resynced = map[string]time.Time{controller: at}
}

// Write takes the log.
func (w *world) Write(line []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.log.Write(line)
}

type catalog struct{ world *world }

func (c catalog) Changed() <-chan struct{} { return c.world.kinds.Next() }

func (c catalog) Lookup(protocol.Ref) (protocol.Kind, bool) {
	c.world.mu.Lock()
	defer c.world.mu.Unlock()
	return c.world.kind, true
}
