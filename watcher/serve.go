package watcher

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

// proofPatience is how long a Get waits for a proof. The API server answers one cheaply, unlike a List.
const proofPatience = 500 * time.Millisecond

// serve answers requests until stop is called. Whatever may wait or take long leaves the
// subscription's goroutine.
func (l *leader) serve(ctx context.Context) (stop func(), err error) {
	var subs []*nats.Subscription
	add := func(sub *nats.Subscription, subErr error) { subs, err = append(subs, sub), errors.Join(err, subErr) }
	stop = func() {
		for _, sub := range subs {
			_ = sub.Unsubscribe() // fails only when the connection is closed
		}
	}
	add(bus.Subscribe(l.conn, bus.SubjectDemand, func(demand protocol.Demand, _ *nats.Msg) { l.setDemand(ctx, demand) }))
	add(bus.Subscribe(l.conn, bus.SubjectCatalog, func(_ protocol.None, msg *nats.Msg) {
		l.mu.RLock()
		catalog, public := protocol.Catalog{Pulse: l.pulse(), Kinds: l.catalog.All()}, l.public
		l.mu.RUnlock()
		if !public {
			catalog = protocol.Catalog{}
		}
		respond(l, msg, catalog)
	}))
	add(bus.Subscribe(l.conn, bus.SubjectRead, func(read protocol.Read, msg *nats.Msg) { l.read(ctx, &read, msg) }))
	add(bus.Subscribe(l.conn, bus.SubjectFlush, func(flush protocol.Flush, msg *nats.Msg) {
		go func() { respond(l, msg, protocol.Flushed{Seen: l.flush(ctx, flush.Marks)}) }()
	}))
	add(bus.Subscribe(l.conn, bus.SubjectIndex, func(values protocol.IndexValues, msg *nats.Msg) {
		if s := l.storeOf(values.Watch); s != nil {
			s.post(values)
		}
		respond(l, msg, protocol.None{})
	}))
	add(bus.Subscribe(l.conn, bus.SubjectKeys, func(request protocol.KeysRequest, msg *nats.Msg) {
		if s := l.storeOf(request.Watch); s != nil {
			go func() { respond(l, msg, s.keys(request.After)) }()
			return
		}
		respond(l, msg, protocol.KeysPage{Refused: true})
	}))
	add(bus.Subscribe(l.conn, bus.SubjectChanges, func(request protocol.ChangesRequest, msg *nats.Msg) {
		changes, bodies := protocol.Changes{Expired: true}, []string(nil)
		if s := l.storeOf(request.Watch); s != nil {
			changes, bodies = s.changesAfter(request.After)
		}
		respond(l, msg, changes, bodies...)
	}))
	if err != nil {
		stop()
		return nil, err
	}
	return stop, nil
}

// respond checks the term last. A write that this watcher vouches for is then older than the next
// watcher's lists.
func respond[Reply any](l *leader, msg *nats.Msg, reply Reply, bodies ...string) {
	if l.term.Valid() {
		bus.Respond(l.conn, msg, reply, bodies...)
	}
}

func (l *leader) storeOf(watch protocol.WatchID) *store {
	l.mu.RLock()
	defer l.mu.RUnlock()
	if watch.Epoch != l.term.Epoch {
		return nil
	}
	return l.stores[watch.Count]
}

func (l *leader) read(ctx context.Context, read *protocol.Read, msg *nats.Msg) {
	l.hearFence(read.Fence)
	l.mu.RLock()
	w := l.watches[read.Kind]
	l.mu.RUnlock()
	matcher, err := document.Compile(read.Kind, read.Filter)
	if err != nil {
		l.conn.Drop(fmt.Errorf("%w: %w", protocol.ErrMalformed, err))
	}
	if err != nil || w == nil || w.uid != read.UID {
		respond(l, msg, protocol.Answer{Refused: true})
		return
	}
	s, query := w.store, w.store.list
	if len(read.Keys) > 0 {
		if answer, bodies := s.tryGet(read, matcher); !answer.Refused {
			respond(l, msg, answer, bodies...)
			return
		}
		query = s.get
	}
	go func() {
		patience := protocol.MaxWatcherWait
		if !s.provenThrough(read.Fence) {
			if signal(w.doubt); len(read.Keys) > 0 {
				patience = proofPatience
			}
		}
		s.await(ctx, patience, func() bool { return !s.serves(read) || s.vouchesFor(read) })
		answer, bodies := query(read, matcher)
		answer.Watch = protocol.WatchID{Epoch: l.term.Epoch, Count: w.number}
		respond(l, msg, answer, bodies...)
	}()
}

// flush reports whether every store that could answer a later read has seen the marks. One that
// is not there, or has yet to list, will start from after them.
func (l *leader) flush(ctx context.Context, marks []protocol.Mark) bool {
	deadline := time.Now().Add(protocol.MaxWatcherWait)
	for _, mark := range marks {
		for _, s := range l.storesOf(mark) {
			seen := func() bool { return s.phase == outdated || s.phase == stopped || s.hasSeen(mark) }
			if !s.await(ctx, time.Until(deadline), seen) {
				return false
			}
		}
	}
	return true
}

func (l *leader) storesOf(mark protocol.Mark) (stores []*store) {
	l.mu.RLock()
	defer l.mu.RUnlock()
	for _, kind := range l.catalog.Group(mark.Group) {
		if kind.Resource == mark.Resource && l.watches[kind.KindID] != nil {
			stores = append(stores, l.watches[kind.KindID].store)
		}
	}
	return stores
}
