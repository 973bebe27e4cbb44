package run

import (
	"context"
	"errors"
	"slices"

	"github.com/go-logr/logr"
	"sigs.k8s.io/controller-runtime/pkg/predicate"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/routing"
	"github.com/crdbus/crdbus/workers/internal/client"
)

// objectsPerScan is the size of a resync's pages. A fresh change waits for at most one of them.
const objectsPerScan = 200

// router runs one controller's routing tasks: it fetches the events that a task names from the
// watcher, has a presenter turn them into keys, and reports the keys.
type router struct {
	opts    Options
	spec    protocol.Controller
	sources []Source
}

// run reports whatever keys it found, even if the task fails and will be repeated.
func (r *router) run(t *task) protocol.Report {
	route, forKind := t.Route, r.spec.Sources[0].Ref
	if route.Digest != r.spec.Digest || route.Source < 0 || route.Source >= len(r.sources) {
		return protocol.Report{Outcome: protocol.Failed} // It is meant for a build that this one has replaced.
	}
	ctx, journal := t.begin(&r.opts, forKind)
	if journal == nil {
		return returned
	}
	ctx = logr.NewContextWithSlogLogger(ctx, r.opts.Log)
	source := r.sources[route.Source]

	routed, newest, err := r.findKeys(ctx, t, journal)
	if source.Role != protocol.For {
		routed.Wakes = r.opts.Client.WithinSelectors(ctx, forKind, routed.Wakes)
	}
	var floors protocol.Floors
	floors.Raise(route.Kind.GroupResource(), newest)
	// The report has room for one message's worth of keys. The others go ahead of it.
	overflow := max(0, len(routed.Wakes)-wakesPerMessage)
	if sendWakes(ctx, r.opts.Dispatcher, protocol.Wakes{Controller: r.spec.Name, Wakes: routed.Wakes[:overflow], Floors: floors}) != nil {
		err = errors.Join(err, context.Cause(ctx))
		routed.Presented = false
	}
	routed.Wakes = routed.Wakes[overflow:]

	report := protocol.Report{Routed: &routed, Missing: journal.Close().Missing, Floors: floors}
	// A map function cannot return an error, so a read that failed in one may have cost keys.
	err = errors.Join(err, journal.ReadError(), t.held.Lost())
	if err != nil {
		report.Outcome, report.Error = protocol.Failed, journal.PublicText(err)
		if r.opts.ShouldLog("route " + r.spec.Name) {
			r.opts.Log.Warn("routing failed; retrying", "kind", source.Ref.String(), "error", journal.Scrub(err.Error()))
		}
	}
	return report
}

// findKeys also gives the highest resourceVersion that it presented, which the keys' reads must reflect.
func (r *router) findKeys(ctx context.Context, t *task, journal *client.Journal) (routed protocol.Routed, newest uint64, err error) {
	route, source := t.Route, r.sources[t.Route.Source]
	forKind, _ := r.opts.Catalog.Lookup(r.spec.Sources[0].Ref)
	p := &presenter{
		client: r.opts.Client, source: source, kind: route.Kind, predicate: predicate.And(source.Predicates...),
		decoder: r.opts.Client.NewChangeDecoder(route.Kind, source.Prototype),
		rules:   routing.Rules{Kind: forKind, Namespaces: r.spec.Namespaces, Claim: r.spec.Claim, Finalizers: route.Finalizers},
		logSkipped: func(err error) {
			if r.opts.ShouldLog("skip " + r.spec.Name) {
				r.opts.Log.Error("an event was skipped", "kind", source.Ref.String(), "error", journal.Scrub(err.Error()))
			}
		},
	}
	// The route's record dates from the start of the watch. The CRD may have changed its selectable fields since.
	if current, _ := r.opts.Catalog.Lookup(source.Ref); current.UID == p.kind.UID {
		p.kind.Selectable = current.Selectable
	}
	p.scope, err = compileScope(r.opts.Scope, p.kind)
	if err != nil {
		return routed, 0, err
	}
	if route.Scan {
		routed, err = r.presentPage(ctx, p, route, t.Trace)
	} else {
		routed, err = r.presentChanges(ctx, p, route)
	}
	var tooLong int
	routed.Wakes, tooLong = p.keys.take()
	if tooLong > 0 && r.opts.ShouldLog("long key "+r.spec.Name) {
		r.opts.Log.Error("a handler's requests were dropped", "kind", source.Ref.String(), "count", tooLong, "error", errKeyTooLong)
	}
	return routed, p.newest, err
}

// presentPage presents the next page of the kind's objects, each as if it had just been created.
func (r *router) presentPage(ctx context.Context, p *presenter, route *protocol.RoutingTask, trace string) (protocol.Routed, error) {
	read := protocol.Read{Filter: p.scope.watcherFilter, After: route.AfterKey, Limit: objectsPerScan, Scan: true}
	answer, docs, err := r.opts.Client.ReadWatcher(ctx, route.Kind, read)
	if err != nil {
		return protocol.Routed{}, err
	}
	page := make([]change, len(docs))
	for i, doc := range docs {
		page[i] = change{after: doc, cause: protocol.Wake{Resync: true, Trace: trace}}
	}
	err = p.presentAll(ctx, page)
	return protocol.Routed{NextKey: answer.Next, Presented: true}, err
}

// presentChanges presents the changes that follow those already routed, in order.
func (r *router) presentChanges(ctx context.Context, p *presenter, route *protocol.RoutingTask) (protocol.Routed, error) {
	changes, bodies, err := r.opts.Watcher.Changes(ctx, protocol.ChangesRequest{
		Watch: route.Watch, After: route.AfterSequence, AfterVersion: route.AfterVersion, AfterChecksum: route.AfterChecksum, Share: route.Share,
	})
	if err != nil {
		return protocol.Routed{}, err
	}
	if err := changes.Unpack(bodies); err != nil {
		return protocol.Routed{}, err
	}
	batch := make([]change, len(changes.Traces))
	for i, trace := range changes.Traces {
		batch[i] = change{
			before: document.Document(bodies[2*i]), after: document.Document(bodies[2*i+1]),
			outlined: slices.Contains(changes.Outlines, i), cause: protocol.Wake{Trace: trace},
		}
	}
	err = p.presentAll(ctx, batch)
	return protocol.Routed{
		Through: changes.Through, Version: changes.Version, Checksum: changes.Checksum,
		Expired: changes.Expired, DeletionsMissed: changes.DeletionsMissed, Presented: true,
	}, err
}
