package watcher

import (
	"context"
	"maps"
	"reflect"
	"slices"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/kinds"
	"github.com/crdbus/crdbus/internal/protocol"
)

// The functions in this file need mu.

func (l *leader) refreshAll(ctx context.Context) {
	groups := sets.New("").Insert(slices.Collect(maps.Keys(l.crds))...).
		Insert(slices.Collect(maps.Keys(l.discovered.groups))...).Insert(slices.Collect(maps.Keys(l.wants))...)
	for _, kind := range l.catalog.All() {
		groups.Insert(kind.Group)
	}
	for _, group := range sets.List(groups) {
		l.refresh(ctx, group)
	}
}

// refresh brings a group's watches and records in line with its CRDs, discovery and demand.
func (l *leader) refresh(ctx context.Context, group string) {
	records := l.installed(group)
	published := l.catalog.Group(group)
	wanted := l.adjustWatches(ctx, group, records, published)
	for i := range records {
		l.overlay(&records[i], recordOf(published, records[i].KindID), wanted)
	}

	for _, old := range published {
		now := recordOf(records, old.KindID)
		if now.State != "" && now.UID == old.UID {
			continue
		}
		event := l.kindEvent(old)
		event.Removed, event.Watch, event.Paths, event.Since = true, 0, nil, time.Now().UTC()
		others := slices.DeleteFunc(slices.Clone(records), func(k protocol.Kind) bool {
			return k.KindID == old.KindID || (k.Resource == "" && k.Version != old.Version)
		})
		event.Condition = whyMissing(others, old.KindID)
		l.implied[old.KindID] = event.Kind
		l.commit(ctx, event)
	}
	for _, now := range records {
		old := recordOf(published, now.KindID)
		now.Since = old.Since
		if old.UID != now.UID || old.State != now.State || old.Reason != now.Reason {
			now.Since = time.Now().UTC()
		} else if now.Reason == protocol.ReasonUnreachable || now.Reason == protocol.ReasonConversionFailing {
			now.Message = old.Message // the text of a network error differs each time
		}
		if !reflect.DeepEqual(old, now) {
			l.commit(ctx, l.kindEvent(now))
		}
	}
	l.publishImplied(ctx, group, records)
}

// whyMissing is the condition of a kind that has no record among those of its group.
func whyMissing(records []protocol.Kind, id protocol.KindID) protocol.Condition {
	if doubt := recordOf(records, protocol.KindID{Group: id.Group, Version: id.Version}); doubt.State != "" {
		return doubt.Condition
	}
	missing, _ := kinds.Find(records, protocol.Ref{Group: id.Group, Version: id.Version, Resource: id.Resource})
	return missing.Condition
}

// installed gives the group's records as the cluster describes them.
func (l *leader) installed(group string) []protocol.Kind {
	var records []protocol.Kind
	for _, name := range slices.Sorted(maps.Keys(l.crds[group])) {
		records = append(records, kindsOf(l.crds[group][name])...)
	}
	for _, kind := range l.discovered.groups[group] {
		if !l.custom.Has(kind.GroupResource()) {
			records = append(records, kind)
		}
	}
	if group == "" && l.crdTrouble.State != "" {
		records = append(records, protocol.Kind{Condition: l.crdTrouble})
	}
	return records
}

// overlay adds to a record what its watch has found.
func (l *leader) overlay(record *protocol.Kind, old protocol.Kind, wanted map[protocol.KindID][]string) {
	w := l.watches[record.KindID]
	_, isWanted := wanted[record.KindID]
	switch {
	case w == nil && isWanted && l.discovered.unwatchable.Has(record.KindID) && record.UID == "":
		record.Condition = protocol.Condition{State: protocol.Unavailable, Reason: protocol.ReasonNotWatchable, Message: "the API server cannot list and watch it"}
	case w == nil:
	case w.condition == healthy:
		record.Watch, record.Paths = w.number, w.paths
	case w.condition.State != "":
		record.Condition = w.condition
	case !old.State.Usable() || old.UID != record.UID:
		record.Condition = listing
	}
}

// publishImplied tells the feed of wanted kinds that have no record, such as absent ones.
func (l *leader) publishImplied(ctx context.Context, group string, records []protocol.Kind) {
	wanted := sets.New[protocol.KindID]()
	for _, want := range l.wants[group] {
		if _, found := kinds.Find(records, want.Ref); found {
			continue
		}
		kind := l.catalog.Lookup(want.Ref)
		wanted.Insert(kind.KindID)
		if l.implied[kind.KindID].Condition != kind.Condition {
			kind.Since = time.Now().UTC()
			l.implied[kind.KindID] = kind
			l.publishKind(ctx, l.kindEvent(kind))
		}
	}
	maps.DeleteFunc(l.implied, func(id protocol.KindID, _ protocol.Kind) bool { return id.Group == group && !wanted.Has(id) })
}

func (l *leader) kindEvent(kind protocol.Kind) protocol.KindEvent {
	return protocol.KindEvent{Type: protocol.Lifecycle, Kind: kind, Epoch: l.term.Epoch}
}

func (l *leader) commit(ctx context.Context, event protocol.KindEvent) {
	event.Revision = l.catalog.Position().Count + 1
	l.catalog.Apply(event)
	l.publishKind(ctx, event)
}

func (l *leader) publishKind(ctx context.Context, event protocol.KindEvent) {
	if !l.public {
		return
	}
	subject := bus.EventSubject(event.KindID, protocol.Lifecycle)
	event.Trace = traceEvent(ctx, subject, attribute.String("crdbus.kind.state", string(event.State)))
	publish(l, bus.KindSubject(event.KindID), event)
	publish(l, subject, event)
	if len(l.wants[event.Group]) > 0 && l.throttle.Allow(subject+string(event.State)) {
		l.log.Info("kind changed", "resource", event.GroupResource().String(), "version", event.Version,
			"state", event.State, "watched", event.Watch != 0, "message", event.Message)
	}
}

// recordOf gives the zero Kind if there is no such record.
func recordOf(records []protocol.Kind, id protocol.KindID) protocol.Kind {
	if i := slices.IndexFunc(records, func(k protocol.Kind) bool { return k.KindID == id }); i >= 0 {
		return records[i]
	}
	return protocol.Kind{}
}
