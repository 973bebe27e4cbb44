package bus

import (
	"context"
	"errors"

	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/internal/protocol"
)

// FollowDemand calls handle with each Demand of the dispatcher, until stop is called. Standbys use it too.
func (c *Conn) FollowDemand(handle func(protocol.Demand)) (stop func(), _ error) {
	return listen(c, SubjectDemand, handle)
}

// FollowIndexValues calls handle with the values that workers post to the leader, until stop is called.
func (c *Conn) FollowIndexValues(handle func(protocol.IndexValues)) (stop func(), _ error) {
	return listen(c, SubjectIndex, handle)
}

// ServeWatcher answers the requests to the watcher for the term with an epoch, until stop is called,
// which interrupts those that are under way and waits for them.
//
// leading is asked after each answer has been worked out, and the answer is dropped unless it holds.
func (c *Conn) ServeWatcher(ctx context.Context, epoch uint64, leading func() bool, catalog protocol.CatalogServer, objects protocol.ObjectServer) (stop func(), _ error) {
	ctx, cancel := context.WithCancel(ctx)
	s := &watcherServer{conn: c, epoch: epoch, leading: leading, catalog: catalog, objects: objects}
	stop = func() {
		for _, subscription := range s.subscriptions {
			_ = subscription.Unsubscribe() // This fails only if the connection is closed.
		}
		cancel()
		s.requests.closeAndWait()
	}
	err := errors.Join(
		serveSubject(ctx, s, SubjectCatalog, s.listKinds),
		serveSubject(ctx, s, SubjectRead, s.read),
		serveSubject(ctx, s, SubjectFlush, s.flush),
		serveSubject(ctx, s, SubjectIndex, s.postIndex),
		serveSubject(ctx, s, SubjectKeys, s.keys),
		serveSubject(ctx, s, SubjectHistory, s.history),
		serveSubject(ctx, s, SubjectChanges, s.changes),
	)
	if err != nil {
		stop()
		return nil, err
	}
	return stop, nil
}

// watcherServer has a handler for each of the watcher's subjects. One subject's handler is called
// for one message at a time, so it gives whatever may wait or take long to a goroutine.
type watcherServer struct {
	conn    *Conn
	epoch   uint64
	leading func() bool
	catalog protocol.CatalogServer
	objects protocol.ObjectServer

	subscriptions []*nats.Subscription
	requests      tasks
}

func serveSubject[M any](ctx context.Context, s *watcherServer, subject string, handle func(context.Context, M, *nats.Msg)) error {
	subscription, err := Subscribe(s.conn, subject, func(message M, msg *nats.Msg) {
		s.requests.run(func() { handle(ctx, message, msg) })
	})
	if err != nil {
		return err
	}
	s.subscriptions = append(s.subscriptions, subscription)
	return nil
}

func respondIfLeading[Reply any](s *watcherServer, msg *nats.Msg, reply Reply, bodies ...string) {
	if s.leading() {
		Respond(s.conn, msg, reply, bodies...)
	}
}

func (s *watcherServer) listKinds(_ context.Context, to addressee, msg *nats.Msg) {
	if s.takes(to) {
		respondIfLeading(s, msg, s.catalog.Catalog())
	}
}

func (s *watcherServer) read(ctx context.Context, request addressedRead, msg *nats.Msg) {
	if !s.takes(request.addressee) {
		return
	}
	read := &request.Read
	// Most reads are Gets that need no wait, and a goroutine would cost more than their answer.
	if read.IsGet() {
		if answer, bodies := s.objects.TryGet(read); !answer.Refused {
			respondIfLeading(s, msg, answer, bodies...)
			return
		}
	}
	s.requests.start(func() {
		answer, bodies, err := s.objects.Read(ctx, read)
		if err != nil {
			s.conn.Drop(err)
		}
		respondIfLeading(s, msg, answer, bodies...)
	})
}

func (s *watcherServer) flush(ctx context.Context, request addressedFlush, msg *nats.Msg) {
	if s.takes(request.addressee) {
		s.requests.start(func() {
			flushed := s.objects.Flush(ctx, request.Flush)
			// The writes' events must reach the dispatcher before the report that follows this answer. One that
			// came during the key's next reconcile would cause yet another. So a flush takes no shortcut either.
			if events := s.conn.feedPacer.Load(); events != nil {
				events.flush()
			}
			respondIfLeading(s, msg, flushed)
		})
	}
}

func (s *watcherServer) postIndex(_ context.Context, values protocol.IndexValues, msg *nats.Msg) {
	if s.owns(values.Watch, msg) {
		s.objects.PostIndex(values)
		respondIfLeading(s, msg, protocol.None{})
	}
}

func (s *watcherServer) keys(_ context.Context, request protocol.KeysRequest, msg *nats.Msg) {
	if s.owns(request.Watch, msg) {
		s.requests.start(func() { respondIfLeading(s, msg, s.objects.Keys(request)) })
	}
}

func (s *watcherServer) history(ctx context.Context, request protocol.HistoryRequest, msg *nats.Msg) {
	if s.owns(request.Watch, msg) {
		s.requests.start(func() { respondIfLeading(s, msg, s.objects.History(ctx, request)) })
	}
}

func (s *watcherServer) changes(ctx context.Context, request protocol.ChangesRequest, msg *nats.Msg) {
	if s.owns(request.Watch, msg) {
		s.requests.start(func() {
			changes, bodies := s.objects.Changes(ctx, request)
			respondIfLeading(s, msg, changes, bodies...)
		})
	}
}
