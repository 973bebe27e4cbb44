package sdk

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

func as(access testbed.Access) func(*workers.Options) {
	return func(o *workers.Options) { o.Config = access.Config }
}

// reader is a controller of widgets that declares nothing else. Each call of run has one reconcile make some reads.
type reader struct {
	rig      *rig
	name     string
	client   client.Client
	reads    atomic.Pointer[func(context.Context) error]
	outcomes chan error
	runs     int
}

func (r *rig) newReader(name string, configure ...func(*workers.Options)) *reader {
	w := r.worker(configure...)
	d := &reader{rig: r, name: name, client: w.Client(), outcomes: make(chan error, 1)}
	r.must(w.Controller(name).For(r.widgets.Empty()).Lease(steadyLease).Complete(act(func(ctx context.Context, _ client.ObjectKey) error {
		if reads := d.reads.Swap(nil); reads != nil {
			d.outcomes <- (*reads)(ctx)
		}
		return nil
	})))
	r.run(w, name)
	return d
}

func (d *reader) run(reads func(context.Context) error) error {
	d.runs++
	d.reads.Store(&reads)
	d.rig.put(d.rig.widgets, d.name, "run", fmt.Sprint(d.runs))
	return <-d.outcomes
}

// awaitMemory repeats some reads until they send no request whose path has part in it.
func (d *reader) awaitMemory(api *testbed.APIProxy, part string, reads func(context.Context) error) {
	d.rig.t.Helper()
	d.rig.eventually(func() error {
		before := len(api.Requests(part))
		d.rig.must(d.run(reads))
		return same(before, len(api.Requests(part)))
	})
}

func (d *reader) getGadget(ctx context.Context) error {
	return d.client.Get(ctx, d.rig.key("g"), d.rig.gadgets.Empty())
}

func (d *reader) listGadgets(ctx context.Context) error {
	return d.client.List(ctx, d.rig.gadgets.EmptyList(), client.InNamespace(d.rig.namespace))
}

func (d *reader) getAndList(ctx context.Context) error {
	return errors.Join(d.getGadget(ctx), d.listGadgets(ctx))
}

func TestAnUndeclaredKindComesToBeReadFromMemory(t *testing.T) {
	r := newRig(t)
	r.put(r.gadgets, "g")
	r.cluster.Apply(t, &corev1.Secret{ObjectMeta: r.meta("s")})
	api := testbed.NewAPIProxy(t, r.cluster.Access)
	d := r.newReader("reads", as(api.Access))

	d.awaitMemory(api, "/gadgets", d.getAndList)
	d.awaitMemory(api, "/secrets", func(ctx context.Context) error { return d.client.Get(ctx, r.key("s"), &corev1.Secret{}) })
	r.awaitStatus("reads", "reading gadgets", func(s protocol.ControllerStatus) bool {
		return slices.ContainsFunc(s.Kinds, func(k protocol.KindStatus) bool { return k.Role == protocol.Reads && k.Kind.Kind == "Gadget" })
	})
}

// The watch lags, and the controller hears none of its events, so only floors and fences keep the reads fresh.
func TestReadsOfAnUndeclaredKindSeeThePreviousReconcilesWrites(t *testing.T) {
	r := newIdleRig(t)
	r.cluster.Install(t, r.widgets, r.gadgets)
	lagging, api := testbed.NewAPIProxy(t, r.cluster.Access), testbed.NewAPIProxy(t, r.cluster.Access)
	lagging.DelayWatches("/gadgets", 150*time.Millisecond)
	r.As(lagging.Access).StartWatcher(t)
	r.StartDispatcher(t)
	d := r.newReader("writes", as(api.Access))

	var want []string
	check := func(ctx context.Context) error {
		list := r.gadgets.EmptyList()
		if err := d.client.List(ctx, list, client.InNamespace(r.namespace)); err != nil {
			return err
		}
		return errors.Join(same(want, namesIn(list)), same(len(want) == 0, apierrors.IsNotFound(d.getGadget(ctx))))
	}
	toggle := func(ctx context.Context) error {
		if err := check(ctx); err != nil {
			return err
		}
		gadget := r.gadgets.Object(r.namespace, "g", nil)
		if len(want) > 0 {
			want = nil
			return errors.Join(d.client.Delete(ctx, gadget), check(ctx))
		}
		want = []string{"g"}
		return errors.Join(d.client.Create(ctx, gadget), check(ctx))
	}
	// The writes go on from before the watch starts until well after.
	for served := 0; served < 6; {
		r.must(d.run(toggle))
		status, err := r.Controller(t.Context(), "writes")
		r.must(err)
		if len(status.Kinds) > 1 {
			served++
		}
	}
	d.awaitMemory(api, "/gadgets", check)
}

func TestAnUndeclaredKindThatTheWatcherMayNotListIsReadAsEver(t *testing.T) {
	r := newIdleRig(t)
	r.cluster.Install(t, r.widgets, r.gadgets)
	r.put(r.gadgets, "g")
	user := r.cluster.User(t, testbed.Rule(r.group, "widgets"), testbed.Rule("apiextensions.k8s.io", "customresourcedefinitions"),
		testbed.Rule("coordination.k8s.io", "leases"), testbed.Rule("", "namespaces"))
	api := testbed.NewAPIProxy(t, user.Access)
	r.As(api.Access).StartWatcher(t)
	r.StartDispatcher(t)
	d := r.newReader("reads")

	r.eventually(func() error {
		r.must(d.run(d.getAndList))
		return same(true, len(api.Requests("/gadgets")) > 0)
	})
	testbed.Consistently(t, 2*time.Second, func() error {
		status, err := r.Controller(t.Context(), "reads")
		// A busy machine can delay a heartbeat.
		problems := slices.DeleteFunc(status.Problems, func(p protocol.Problem) bool { return p.Reason == "WorkerSilent" })
		return errors.Join(err, d.run(d.getAndList), same(1, len(status.Kinds)), same("[]", fmt.Sprint(problems)))
	})
	if tries := len(api.Requests("/gadgets")); tries > 2 {
		t.Errorf("the watcher tried %d times", tries)
	}
}

func TestAForbiddenReadOfAnUndeclaredKindFailsAlthoughTheWatcherHasIt(t *testing.T) {
	r := newRig(t)
	r.put(r.gadgets, "g")
	user := r.cluster.User(t, testbed.Rule(r.group, "widgets"), testbed.Rule(r.group, "gadgets", "get"))
	api := testbed.NewAPIProxy(t, user.Access)
	d := r.newReader("gets", as(api.Access))

	d.awaitMemory(api, "/gadgets", d.getGadget)
	testbed.Consistently(t, time.Second, func() error { return same(true, apierrors.IsForbidden(d.run(d.listGadgets))) })
}

func TestFortyInstallsKeepTheirIndexesThroughATakeover(t *testing.T) {
	const installs = 40
	r := newIdleRig(t)
	r.cluster.Install(t, r.widgets, r.gadgets)
	r.put(r.gadgets, "g", "tags", "a")
	leader := r.StartWatcher(t)
	r.StartDispatcher(t)
	// An install's indexes are to the watcher like any others of another name.
	var calls atomic.Int64
	w := r.worker()
	for i := range installs {
		r.must(w.IndexField(r.gadgets.Empty(), fmt.Sprint("tags", i), func(gadget client.Object) []string {
			calls.Add(1)
			return tagsOf(gadget)
		}))
	}
	r.must(w.Controller("widgets").For(r.widgets.Empty()).Reads(r.gadgets.Empty()).Complete(&journal{}))
	r.run(w, "widgets")
	standby := r.StartWatcher(t)
	r.eventually(func() error { return standby.Ready(t.Context()) })

	// A page is never answered from the worker's cache.
	listAll := func() (evaluated int64) {
		before := calls.Load()
		for i := range installs {
			list := r.gadgets.EmptyList()
			r.must(w.Client().List(t.Context(), list, client.MatchingFields{fmt.Sprint("tags", i): "a"}, client.Limit(5)))
			r.must(same([]string{"g"}, namesIn(list)))
		}
		return calls.Load() - before
	}
	r.must(same(installs, listAll()))
	r.must(same(0, listAll()))
	leader.Stop()
	r.must(same(0, listAll()))
}
