package workers

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/digest"
	"github.com/crdbus/crdbus/workers/internal/objects"
	"github.com/crdbus/crdbus/workers/internal/run"
	"github.com/crdbus/crdbus/workers/internal/scope"
)

const (
	defaultLease      = 2 * time.Second
	minLease          = time.Second
	defaultMinBackoff = 5 * time.Millisecond
	defaultMaxBackoff = 1000 * time.Second
	defaultResync     = 10 * time.Hour
	maxNameLength     = 512
)

// Builder declares one controller. Complete returns any mistake made on the way.
type Builder struct {
	runner *run.Runner
	scheme *runtime.Scheme
	scope  scope.Scope
	build  string

	name     string
	spec     protocol.Controller
	primary  []run.Source
	others   []run.Source
	timeout  time.Duration
	revision string
	errs     []error
}

// Controller starts a declaration, before or during Run. Workers that use the same name share one queue.
func (w *Worker) Controller(name string) *Builder {
	b := &Builder{runner: w.runner, scheme: w.opts.Scheme, scope: w.scope, build: w.opts.Build, name: name}
	b.spec = protocol.Controller{
		Name: w.qualify(name), Namespaces: w.scope.Namespaces(), Concurrency: 1, Lease: defaultLease,
		MinBackoff: defaultMinBackoff, MaxBackoff: defaultMaxBackoff, ResyncEvery: defaultResync,
	}
	if w.opts.Singleton != "" {
		b.spec.Singleton = w.qualify(w.opts.Singleton)
	}
	return b.check(name != "" && len(b.spec.Name) <= maxNameLength, "the name must have 1 to %d bytes", maxNameLength)
}

func (b *Builder) check(ok bool, format string, args ...any) *Builder {
	if !ok {
		b.errs = append(b.errs, fmt.Errorf(format, args...))
	}
	return b
}

func (b *Builder) source(role protocol.Role, object client.Object, events handler.EventHandler, predicates []predicate.Predicate) run.Source {
	ref, err := objects.RefOf(b.scheme, object)
	b.check(err == nil, "%s: %w", role, err)
	b.check(!slices.Contains(predicates, nil), "%s: a predicate is nil", role)
	return run.Source{Source: protocol.Source{Role: role, Ref: ref}, Prototype: object, Handler: events, Predicates: predicates}
}

// For names the kind whose objects are reconciled. Keys go out only while it exists.
func (b *Builder) For(object client.Object, predicates ...predicate.Predicate) *Builder {
	b.primary = append(b.primary, b.source(protocol.For, object, nil, predicates))
	return b
}

// Owns wakes an object's controlling owner when the object changes. The kind need not exist.
func (b *Builder) Owns(object client.Object, predicates ...predicate.Predicate) *Builder {
	b.others = append(b.others, b.source(protocol.Owns, object, nil, predicates))
	return b
}

// Watches wakes the keys that a handler gives for each change. The kind need not exist. The handler
// runs on any replica, may see an event more than once, and should pass its context to the client.
func (b *Builder) Watches(object client.Object, events handler.EventHandler, predicates ...predicate.Predicate) *Builder {
	b.others = append(b.others, b.source(protocol.Watches, object, events, predicates))
	return b.check(events != nil, "Watches: the handler is nil")
}

// Requires holds every key, except deletions, until these kinds exist.
func (b *Builder) Requires(objects ...client.Object) *Builder {
	return b.passive(protocol.Requires, objects)
}

// Reads has the watcher serve these kinds to the client. Their changes wake nothing.
func (b *Builder) Reads(objects ...client.Object) *Builder { return b.passive(protocol.Reads, objects) }

func (b *Builder) passive(role protocol.Role, objects []client.Object) *Builder {
	for _, object := range objects {
		b.others = append(b.others, b.source(role, object, nil, nil))
	}
	return b
}

// Claims takes only the For objects that have one of the values at a dotted path; a backslash
// escapes a dot, and "" matches an unset field. An object whose value changes wakes its old
// claimant too. A claim that overlaps another controller's is refused.
func (b *Builder) Claims(path string, values ...string) *Builder {
	b.check(b.spec.Claim == nil, "Claims: call it once, with all values")
	b.spec.Claim = &protocol.Claim{Path: strings.TrimPrefix(path, "."), Values: slices.Compact(slices.Sorted(slices.Values(values)))}
	return b.check(b.spec.Claim.Path != "" && len(values) > 0, "Claims: give a path and at least one value")
}

// Finalizers names the controller's finalizers, for Claims and Forget. The dispatcher learns of one
// when it sees a reconcile add it; name those that objects may carry from before.
func (b *Builder) Finalizers(names ...string) *Builder {
	b.spec.Finalizers = append(b.spec.Finalizers, names...)
	return b.check(!slices.Contains(names, ""), "Finalizers: a name is empty")
}

// Concurrency sets how many keys each replica reconciles at once. The default is 1. A reconcile stops
// counting once it has ignored the end of its context for over a second.
func (b *Builder) Concurrency(n int) *Builder {
	b.spec.Concurrency = n
	return b.check(n >= 1, "Concurrency: %d is below 1", n)
}

// Limit caps the reconciles of all replicas together.
func (b *Builder) Limit(n int) *Builder {
	b.spec.Limit = n
	return b.check(n >= 1, "Limit: %d is below 1", n)
}

// Timeout cancels a reconcile's context after d. By default there is none.
func (b *Builder) Timeout(d time.Duration) *Builder {
	b.timeout = d
	return b.check(d > 0, "Timeout: %s is not positive", d)
}

// Backoff bounds the doubling delay before a failed key is retried. The default is 5 ms to 1000 s.
func (b *Builder) Backoff(least, most time.Duration) *Builder {
	b.spec.MinBackoff, b.spec.MaxBackoff = least, most
	return b.check(least > 0 && most >= least, "Backoff: need 0 < %s <= %s", least, most)
}

// TimerCapsBackoff keeps a key that polls from slowing down when it fails: its back-off grows no
// longer than its last RequeueAfter, or a second. One that is returned beside an error counts too.
func (b *Builder) TimerCapsBackoff() *Builder {
	b.spec.TimerCapsBackoff = true
	return b
}

// Lease sets the least time for which a worker keeps its keys after its last heartbeat. The default is
// 2 s. A worker that is only paused keeps them for 15 s in any case, and one that has lost the bus keeps
// a reconcile for as long again as it has run, up to 14 s. A longer lease rides out longer faults, and
// delays recovery from a crash by as much.
func (b *Builder) Lease(d time.Duration) *Builder {
	b.spec.Lease = d
	return b.check(d >= minLease, "Lease: %s is below %s", d, minLease)
}

// ResyncEvery presents every object again, as a Create event at low priority. The default is 10 h.
// It leaves out the kinds that can add no key: those of Owns, and those of a Watches that has yielded none.
func (b *Builder) ResyncEvery(d time.Duration) *Builder {
	b.spec.ResyncEvery = d
	return b.check(d > 0, "ResyncEvery: %s is not positive", d)
}

// Revision names the configuration that the reconciler runs with. Like a new build, a new revision
// resyncs the controller and ends its keys' back-off.
func (b *Builder) Revision(revision string) *Builder {
	b.revision = revision
	return b
}

// Complete adds the controller to the worker.
//
// A reconcile that returns an error, or panics, is retried with back-off, unless the error is a
// reconcile.TerminalError or says only that a kind is missing. RequeueAfter sets a durable timer.
func (b *Builder) Complete(reconciler reconcile.Reconciler) error {
	b.check(len(b.primary) == 1, "call For exactly once")
	b.check(reconciler != nil, "the reconciler is nil")
	if len(b.primary) == 1 && b.spec.Claim != nil {
		ref := b.primary[0].Ref
		secret := ref.Group == "" && (ref.Kind == "Secret" || ref.Resource == "secrets")
		b.check(!secret || strings.HasPrefix(b.spec.Claim.Path, "metadata.labels."), "Claims: Secrets can be claimed only by a label")
	}
	if err := errors.Join(b.errs...); err != nil {
		return fmt.Errorf("controller %q: %w", b.name, err)
	}
	spec, sources := b.spec, slices.Concat(b.primary, b.others)
	for i := range sources {
		sources[i].RoutedByWorker = b.needsWorker(sources[i])
		spec.Sources = append(spec.Sources, sources[i].Source)
	}
	spec.Digest = digest.Of(b.build, b.revision, b.scope.Name(), string(protocol.Encode(spec)))
	spec.DeclaredAt = time.Now()
	return b.runner.Add(run.Definition{Spec: spec, Sources: sources, Reconciler: reconciler, Timeout: b.timeout})
}

// needsWorker reports whether a source's events must be routed by a worker. The dispatcher routes
// the others itself, but it can neither run Go code nor tell which objects the selectors match.
func (b *Builder) needsWorker(source run.Source) bool {
	if source.Role == protocol.Requires || source.Role == protocol.Reads {
		return false
	}
	ownerMayBeSelected := source.Role == protocol.Owns && b.scope.MaySelect(b.primary[0].Ref)
	return source.HasUserCode() || b.scope.MaySelect(source.Ref) || ownerMayBeSelected
}
