package run

import (
	"context"
	"errors"

	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/predicate"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/routing"
	"github.com/crdbus/crdbus/workers/internal/client"
	"github.com/crdbus/crdbus/workers/internal/panics"
	"github.com/crdbus/crdbus/workers/internal/scope"
)

// presenter turns the changes of one routing task into controller-runtime's events, puts them
// through the source's predicates and handler, and collects the keys.
type presenter struct {
	client     *client.Client
	decoder    client.ChangeDecoder
	source     Source
	kind       protocol.Kind
	predicate  predicate.Predicate
	rules      routing.Rules
	scope      kindScope
	logSkipped func(error)
	keys       keyCollector
	// newest is the highest resourceVersion among the changes that concerned the controller.
	newest uint64
}

// kindScope is the worker's scope as it applies to one kind.
type kindScope struct {
	// watcherFilter is the part that the watcher's copy of an object can decide, and inWatcher is its
	// compiled form. It is the whole scope unless a selector names the type of a Secret.
	watcherFilter    protocol.Filter
	inWatcher, whole document.Matcher
	needsBody        bool
	// inOutline is the part that an object's namespace and labels decide.
	inOutline document.Matcher
}

func compileScope(s scope.Scope, kind protocol.Kind) (kindScope, error) {
	whole, err := s.Filter(kind)
	if err != nil {
		return kindScope{}, err
	}
	part, complete, partErr := s.WatcherFilter(kind)
	inWatcher, inWatcherErr := document.Compile(kind.KindID, part)
	inWhole, inWholeErr := document.Compile(kind.KindID, whole)
	outline := part
	outline.Fields = ""
	inOutline, inOutlineErr := document.Compile(kind.KindID, outline)
	compiled := kindScope{watcherFilter: part, inWatcher: inWatcher, whole: inWhole, needsBody: !complete, inOutline: inOutline}
	return compiled, errors.Join(partErr, inWatcherErr, inWholeErr, inOutlineErr)
}

// change is one change as the controller sees it. An object that comes into its scope or claim has
// no before, and one that leaves its scope has no after, as if it were created or deleted.
type change struct {
	before, after document.Document
	// outlined says that the watcher no longer had the old body, so before has little but metadata.
	outlined bool
	summary  routing.Change
	// cause has the fields that the change's wake-ups share.
	cause protocol.Wake
}

// presentAll routes some changes, in order. It fails if it had to leave one out.
func (p *presenter) presentAll(ctx context.Context, changes []change) error {
	// The changes may be later than the task's grant. A map function that read a state from before one of
	// them could miss a key whose reconcile has already read the old body.
	p.client.NoteNews(ctx)
	changes, err := p.withSecretBodies(ctx, changes)
	for _, c := range changes {
		p.present(ctx, c)
	}
	return err
}

// present routes one change. An empty before or after says that the object did not exist.
func (p *presenter) present(ctx context.Context, c change) {
	if !p.confine(&c, p.scope.whole) {
		return
	}
	if !p.source.HasUserCode() {
		p.wakeByRole(&c)
		return
	}
	err := panics.Catch(func() error {
		p.callUserCode(ctx, &c)
		return nil
	})
	if err != nil {
		p.logSkipped(err) // Repeating the task would panic again, and hold up every later event.
	}
}

// confine drops the sides of a change that are out of a scope, and reports whether the rest concerns the controller.
func (p *presenter) confine(c *change, scope document.Matcher) bool {
	c.summary.Gone = c.after == ""
	oldScope := scope
	if c.outlined {
		oldScope = p.scope.inOutline
	}
	c.before, c.after = ifMatches(oldScope, c.before), ifMatches(scope, c.after)
	if !p.summarize(c) {
		return false
	}
	p.newest = max(p.newest, c.summary.Object.Version())
	return true
}

func ifMatches(scope document.Matcher, doc document.Document) document.Document {
	if doc == "" || !scope.Matches(doc) {
		return ""
	}
	return doc
}

// summarize fills in a change's summary, and reports whether the change concerns the controller.
func (p *presenter) summarize(c *change) bool {
	c.summary.Old, c.summary.Object = p.summaryOf(c.before), p.summaryOf(c.after)
	if c.summary.Old != nil && p.source.Role == protocol.For && !p.rules.Wants(c.summary.Old) {
		c.before, c.summary.Old = "", nil
	}
	if c.summary.Object == nil {
		c.summary.Old, c.summary.Object = nil, c.summary.Old
	}
	return c.summary.Object != nil && p.rules.Concerns(p.source.Role, c.summary)
}

func (p *presenter) summaryOf(doc document.Document) *protocol.Object {
	switch {
	case doc == "":
		return nil
	case p.isClaimed():
		return new(doc.Summary(p.rules.Claim.Path))
	}
	return new(doc.Summary())
}

// isClaimed reports whether the controller takes only some objects of the source's kind.
func (p *presenter) isClaimed() bool { return p.rules.Claim != nil && p.source.Role == protocol.For }

func (p *presenter) wakesByRole(c *change) []protocol.Wake {
	return p.rules.AppendWakes(nil, p.source.Role, c.summary, c.cause)
}

// wakeByRole does for a source in the role For or Owns what a handler does for Watches.
func (p *presenter) wakeByRole(c *change) { p.keys.collect(p.wakesByRole(c)) }

func (p *presenter) callUserCode(ctx context.Context, c *change) {
	old, oldErr := p.decoder.Old(c.summary.Object.Key, c.before)
	current, currentErr := p.decoder.New(c.summary.Object.Key, c.after, c.before != "")
	handler := p.source.Handler
	undecodable := currentErr != nil || (oldErr != nil && c.after == "")
	switch {
	case undecodable && handler == nil:
		p.wakeByRole(c) // No predicate can judge the object. A reconcile that reads it will name it in its error.
		return
	case undecodable:
		p.logSkipped(errors.Join(oldErr, currentErr))
	case handler == nil:
		handler = onAnyEvent(func() { p.wakeByRole(c) })
	}

	p.keys.setCause(c.cause)
	created, deleted := old == nil, current == nil
	if !created && !deleted {
		update := event.UpdateEvent{ObjectOld: old, ObjectNew: current}
		// A predicate cannot tell from an outline what has changed, so it judges only the object as it is.
		if (c.outlined && p.predicate.Create(event.CreateEvent{Object: current})) || p.predicate.Update(update) {
			handler.Update(ctx, update, &p.keys)
		}
		if p.isClaimed() {
			// To a claimant, an object that changes hands is also created or deleted.
			was, is := p.rules.Claims(c.summary.Old), p.rules.Claims(c.summary.Object)
			created, deleted = is && !was, was && !is
		}
	}
	switch {
	case created && current != nil:
		creation := event.CreateEvent{Object: current, IsInInitialList: c.cause.Resync}
		if p.predicate.Create(creation) {
			handler.Create(ctx, creation, &p.keys)
		}
	case deleted && old != nil:
		deletion := event.DeleteEvent{Object: old, DeleteStateUnknown: c.outlined}
		if c.outlined || p.predicate.Delete(deletion) {
			handler.Delete(ctx, deletion, &p.keys)
		}
	}
}
