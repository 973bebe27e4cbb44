package watcher

import (
	"context"
	"maps"
	"slices"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/kinds"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/telemetry"
)

// watchLinger keeps an unwanted watch through a dispatcher's takeover, whose first demand may be short.
const watchLinger = 5 * time.Second

// watch is a running reflector. Its fields below number are guarded by the leader's mu.
type watch struct {
	*reflector
	cancel context.CancelFunc
	uid    types.UID
	number uint64

	generation int64
	paths      []string
	// condition is zero until the first list succeeds, fails or turns out slow.
	condition     protocol.Condition
	unwantedSince time.Time
}

func (l *leader) setDemand(ctx context.Context, demand protocol.Demand) {
	l.hearFence(demand.Fence)
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.public || demand.ID.Compare(l.demand) <= 0 {
		return
	}
	before := l.wants
	l.demand, l.wants = demand.ID, map[string][]protocol.Want{}
	for _, want := range demand.Wants {
		l.wants[want.Ref.Group] = append(l.wants[want.Ref.Group], want)
	}
	for group := range sets.KeySet(before).Union(sets.KeySet(l.wants)) {
		l.refresh(ctx, group)
	}
}

// adjustWatches needs mu. It returns the wanted kinds, each with the paths that its events carry.
func (l *leader) adjustWatches(ctx context.Context, group string, records, published []protocol.Kind) map[protocol.KindID][]string {
	wanted := map[protocol.KindID][]string{}
	for _, want := range l.wants[group] {
		if kind, found := kinds.Find(records, want.Ref); found && kind.State.Usable() {
			wanted[kind.KindID] = append(wanted[kind.KindID], want.Paths...)
		}
	}
	for _, old := range published {
		if w := l.watches[old.KindID]; w != nil {
			_, isWanted := wanted[old.KindID]
			l.keepOrStop(w, recordOf(records, old.KindID), isWanted)
		}
	}
	for id, paths := range wanted {
		record := recordOf(records, id)
		if l.watches[id] == nil {
			if ctx.Err() != nil || (record.UID == "" && l.discovered.unwatchable.Has(id)) {
				continue
			}
			old := recordOf(published, id)
			l.startWatch(ctx, record, old.UID != record.UID || old.Reason == protocol.ReasonNotEstablished)
		}
		if w, paths := l.watches[id], sets.List(sets.New(paths...)); !slices.Equal(w.paths, paths) {
			w.paths = paths
			w.store.setPaths(paths)
		}
	}
	return wanted
}

func (l *leader) keepOrStop(w *watch, record protocol.Kind, wanted bool) {
	if wanted {
		w.unwantedSince = time.Time{}
	} else if w.unwantedSince.IsZero() {
		w.unwantedSince = time.Now()
	}
	crd := l.crdOf(w.kind)
	if !record.State.Usable() || record.UID != w.uid || w.lingered() {
		w.cancel()
		w.store.stop(w.uid != "" && (crd == nil || crd.UID != w.uid))
		delete(l.watches, w.kind)
		return
	}
	if crd != nil && crd.Generation != w.generation {
		w.generation = crd.Generation
		w.schemaChanged()
	}
}

func (w *watch) lingered() bool {
	return !w.unwantedSince.IsZero() && time.Since(w.unwantedSince) > watchLinger
}

// startWatch needs mu. The first objects of a kind that has only now arrived are events.
func (l *leader) startWatch(ctx context.Context, record protocol.Kind, arrived bool) {
	l.lastWatch++
	w := &watch{uid: record.UID, number: l.lastWatch}
	if crd := l.crdOf(record.KindID); crd != nil {
		w.generation = crd.Generation
	}
	subjects := map[protocol.EventType]string{}
	for _, typ := range []protocol.EventType{protocol.Added, protocol.Modified, protocol.Deleted} {
		subjects[typ] = bus.EventSubject(record.KindID, typ)
	}
	s := newStore(record.KindID, func(event protocol.Event, _ document.Document) string {
		event.Epoch, event.Watch = l.term.Epoch, w.number
		event.Trace = traceEvent(ctx, subjects[event.Type],
			attribute.String("k8s.namespace.name", event.Object.Namespace), attribute.String("crdbus.object.name", event.Object.Name))
		publish(l, subjects[event.Type], event)
		return event.Trace
	})
	s.announcing, s.custom = arrived, record.UID != ""
	w.reflector = l.newReflector(s, func(condition protocol.Condition) {
		l.mu.Lock()
		defer l.mu.Unlock()
		if w.condition != condition && (condition != listing || w.condition.State == "") {
			w.condition = condition
			l.refresh(ctx, record.Group)
		}
	})
	var watchCtx context.Context
	watchCtx, w.cancel = context.WithCancel(ctx)
	l.watches[record.KindID], l.stores[w.number] = w, s
	l.running.Go(func() { w.run(watchCtx) })
	l.running.Go(func() { w.prove(watchCtx) })
}

// tidy stops the watches that have lingered, and drops what the stores need no longer keep.
func (l *leader) tidy(ctx context.Context) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for id, w := range l.watches {
		if w.lingered() {
			l.refresh(ctx, id.Group)
		}
	}
	now := time.Now()
	maps.DeleteFunc(l.stores, func(_ uint64, s *store) bool { return s.tidy(now) })
}

// traceEvent starts a trace at an event that is about to be published, and returns its context.
func traceEvent(ctx context.Context, subject string, attributes ...attribute.KeyValue) string {
	if !telemetry.Tracing() {
		return ""
	}
	ctx, span := telemetry.Tracer().Start(ctx, "publish "+subject, trace.WithNewRoot(), trace.WithSpanKind(trace.SpanKindProducer),
		trace.WithAttributes(attributes...), trace.WithAttributes(bus.SpanAttributes("send", subject)...))
	defer span.End()
	return telemetry.Inject(ctx)
}
