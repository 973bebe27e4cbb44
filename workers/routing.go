package workers

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/go-logr/logr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	busclient "github.com/crdbus/crdbus/workers/internal/client"
	"github.com/crdbus/crdbus/workers/internal/objects"
	"github.com/crdbus/crdbus/workers/internal/panics"
)

const (
	// A fresh change waits for at most one page of a resync.
	objectsPerScan  = 200
	wakesPerMessage = 256
)

// source is a declared kind with its Go code.
type source struct {
	protocol.Source
	prototype  client.Object
	handler    handler.EventHandler // only for Watches
	predicates []predicate.Predicate
}

func (s source) hasUserCode() bool { return s.handler != nil || len(s.predicates) > 0 }

// router turns the events of one routing task into keys.
type router struct {
	*protocol.Route
	controller *controller
	source     source
	session    *busclient.Journal
	// The watcher has only a Secret's metadata, which labelScope judges by.
	scope, labelScope document.Matcher
	hasFieldScope     bool
	keys              keyCollector
}

// route runs a routing task. Whatever keys it found are reported even if it fails and is repeated.
func (c *controller) route(t *task) protocol.Report {
	ctx, s, leased := c.begin(t)
	if !leased {
		return protocol.Report{Outcome: protocol.Returned}
	}
	if t.Route.Digest != c.spec.Digest || t.Route.Source < 0 || t.Route.Source >= len(c.sources) {
		s.Close()
		return protocol.Report{Outcome: protocol.Failed}
	}
	r := &router{Route: t.Route, controller: c, source: c.sources[t.Route.Source], session: s}
	routed, err := r.run(logr.NewContextWithSlogLogger(ctx, c.log), t.Trace)
	err = errors.Join(err, s.ReadError())
	wakes := r.keys.wakes
	if r.source.Role != protocol.For {
		wakes = c.worker.client.WithinSelectors(ctx, c.spec.Sources[0].Ref, wakes)
	}
	// The report has room for the last few keys.
	ahead := max(0, len(wakes)-wakesPerMessage)
	if routed.Wakes = wakes[ahead:]; c.wake(ctx, wakes[:ahead]) != nil {
		err, routed.Presented = errors.Join(err, context.Cause(ctx)), false
	}
	report := protocol.Report{Routed: &routed, Missing: s.Close().Missing}
	if err = errors.Join(err, c.worker.leases.lost(t)); err != nil {
		report.Outcome, report.Error = protocol.Failed, publicText(s, err)
		if c.worker.throttle.Allow("route " + c.spec.Name) {
			c.log.Warn("routing failed; retrying", "kind", r.source.Ref.String(), "error", s.Scrub(err.Error()))
		}
	}
	return report
}

// wake hands keys to the dispatcher, and fails only when ctx ends.
func (c *controller) wake(ctx context.Context, wakes []protocol.Wake) error {
	for batch := range slices.Chunk(wakes, wakesPerMessage) {
		if _, err := askDispatcher[protocol.Verdict](ctx, c.worker, bus.SubjectWake, protocol.Wakes{Controller: c.spec.Name, Wakes: batch}); err != nil {
			return err
		}
	}
	return nil
}

func (r *router) run(ctx context.Context, trace string) (routed protocol.Routed, err error) {
	w := r.controller.worker
	filter, err := w.scope.Filter(r.Kind)
	if err != nil {
		return routed, err
	}
	if r.scope, err = document.Compile(r.Kind.KindID, filter); err != nil {
		return routed, err
	}
	r.hasFieldScope, filter.Fields = filter.Fields != "", ""
	if r.labelScope, err = document.Compile(r.Kind.KindID, filter); err != nil {
		return routed, err
	}

	if r.Scan {
		answer, docs, err := w.client.ReadWatcher(ctx, r.Kind, protocol.Read{Filter: filter, After: r.AfterKey, Limit: objectsPerScan, Scan: true})
		routed = protocol.Routed{NextKey: answer.Next, Presented: err == nil}
		for _, doc := range docs {
			r.keys.cause = protocol.Wake{Resync: true, Version: doc.Summary().Version(), Trace: trace}
			err = errors.Join(err, r.change(ctx, "", doc))
		}
		return routed, err
	}
	changes, bodies, err := w.conn.Watcher().Changes(ctx, protocol.ChangesRequest{Watch: r.Watch, After: r.AfterSequence})
	if err == nil && len(bodies) != 2*len(changes.Traces) {
		err = fmt.Errorf("%w: changes and their bodies do not pair up", protocol.ErrMalformed)
	}
	if err != nil {
		return routed, err
	}
	for i, trace := range changes.Traces {
		r.keys.cause = protocol.Wake{Trace: trace}
		err = errors.Join(err, r.change(ctx, document.Document(bodies[2*i]), document.Document(bodies[2*i+1])))
	}
	return protocol.Routed{Through: changes.Through, Resync: changes.Expired, Presented: true}, err
}

// change routes one change. An object that enters or leaves the scope is created or deleted.
func (r *router) change(ctx context.Context, before, after document.Document) error {
	gone, scope := after == "", r.scope
	if r.Kind.IsSecret() {
		scope = r.labelScope
	}
	if before != "" && (!scope.Matches(before) || !r.claimed(before)) {
		before = ""
	}
	if after != "" && (!scope.Matches(after) || (before == "" && !r.claimed(after))) {
		after = ""
	}
	if r.Kind.IsSecret() && after != "" && (r.source.hasUserCode() || r.hasFieldScope) {
		var err error
		if after, err = r.withSecretBody(ctx, after); err != nil {
			return err
		}
	}
	if before == "" && after == "" {
		return nil
	}
	err := panics.Catch(func() error {
		r.dispatch(ctx, before, after, gone)
		return nil
	})
	if err != nil {
		// Repeating the task would panic again, and hold up every later event.
		r.logSkipped(err)
	}
	return nil
}

func (r *router) claimed(doc document.Document) bool {
	claim := r.controller.spec.Claim
	return claim == nil || r.source.Role != protocol.For || claim.Wants(doc.Field(claim.Path), doc.Summary().Finalizers, r.Finalizers)
}

func (r *router) hasClaimedValue(doc document.Document) bool {
	claim := r.controller.spec.Claim
	return claim != nil && r.source.Role == protocol.For && slices.Contains(claim.Values, doc.Field(claim.Path))
}

// withSecretBody gives "" for a Secret that turns out to be outside the scope.
func (r *router) withSecretBody(ctx context.Context, metadata document.Document) (document.Document, error) {
	doc, err := r.controller.worker.client.FetchDocument(ctx, r.Kind, metadata.Summary().Key)
	switch {
	case apierrors.IsNotFound(err) || meta.IsNoMatchError(err):
		return metadata, nil
	case err != nil || !r.scope.Matches(doc):
		return "", err
	}
	return doc, nil
}

func (r *router) dispatch(ctx context.Context, before, after document.Document, gone bool) {
	s := r.source
	if !s.hasUserCode() {
		r.wakeByRole(before, after, gone)
		return
	}
	old, oldErr := r.decode(before)
	current, currentErr := r.decode(after)
	if currentErr != nil || (oldErr != nil && after == "") {
		// No predicate can judge it. A reconcile that reads it will name it in its error.
		if r.wakeByRole(before, after, gone); s.handler != nil {
			r.logSkipped(errors.Join(oldErr, currentErr))
		}
		if s.handler == nil || old == nil {
			return
		}
	}
	passes := func(judge func(predicate.Predicate) bool) bool {
		for _, p := range s.predicates {
			if !judge(p) {
				return false
			}
		}
		r.wakeByRole(before, after, gone)
		return s.handler != nil
	}
	// An old Secret has no body for a predicate to judge, and a wake-up too many does no harm.
	// The predicates of For may say whose a Secret is, though, and so always apply.
	unjudged := r.Kind.IsSecret() && s.Role != protocol.For
	switch {
	case old == nil:
		e := event.CreateEvent{Object: current, IsInInitialList: r.Scan}
		if passes(func(p predicate.Predicate) bool { return p.Create(e) }) {
			s.handler.Create(ctx, e, &r.keys)
		}
	case current == nil:
		e := event.DeleteEvent{Object: old}
		if passes(func(p predicate.Predicate) bool { return unjudged || p.Delete(e) }) {
			s.handler.Delete(ctx, e, &r.keys)
		}
	default:
		e := event.UpdateEvent{ObjectOld: old, ObjectNew: current}
		if passes(func(p predicate.Predicate) bool {
			return unjudged || p.Update(e) || (r.Kind.IsSecret() && p.Create(event.CreateEvent{Object: current}))
		}) {
			s.handler.Update(ctx, e, &r.keys)
		}
		// To a claimant, an object that changes hands is also created or deleted.
		if was, is := r.hasClaimedValue(before), r.hasClaimedValue(after); is && !was {
			passes(func(p predicate.Predicate) bool { return p.Create(event.CreateEvent{Object: current}) })
		} else if was && !is {
			passes(func(p predicate.Predicate) bool { return p.Delete(event.DeleteEvent{Object: old}) })
		}
	}
}

// decode gives nil for no document, and for one that does not decode.
func (r *router) decode(doc document.Document) (object client.Object, err error) {
	if doc != "" {
		if object, err = objects.DecodeLike(doc, r.Kind, r.source.prototype); err != nil {
			object = nil
		}
	}
	return object, err
}

// wakeByRole is the handler of For and Owns.
func (r *router) wakeByRole(before, after document.Document, gone bool) {
	for _, doc := range []document.Document{before, after} {
		if doc == "" {
			continue
		}
		switch object, wake := doc.Summary(), r.keys.cause; r.source.Role {
		case protocol.For:
			if doc == after || after == "" {
				wake.Key, wake.UID, wake.Generation, wake.Gone = object.Key, object.UID, object.Generation, gone
				r.keys.collect(wake)
			}
		case protocol.Owns:
			owners, _ := r.controller.worker.kinds.Lookup(r.controller.spec.Sources[0].Ref)
			wake.Key, _ = object.OwnerKey(owners)
			r.keys.collect(wake)
		default:
		}
	}
}

func (r *router) logSkipped(err error) {
	if c := r.controller; c.worker.throttle.Allow("skip " + c.spec.Name) {
		c.log.Error("an event was skipped", "kind", r.source.Ref.String(), "error", r.session.Scrub(err.Error()))
	}
}
