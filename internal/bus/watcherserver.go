package bus

import (
	"context"
	"errors"

	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/internal/protocol"
)

// ServeWatcher answers the requests to the watcher until stop is called, which interrupts those
// that are under way and waits for them.
//
// leading is asked after each answer has been worked out, and the answer is dropped unless it
// holds. Whatever an answer confirms was therefore true before the next leader began to list.
func (c *Conn) ServeWatcher(ctx context.Context, leading func() bool, catalog protocol.CatalogServer, objects protocol.ObjectServer) (stop func(), _ error) {
	ctx, cancel := context.WithCancel(ctx)
	s := &watcherServer{conn: c, leading: leading, catalog: catalog, objects: objects}
	stop = func() {
		for _, subscription := range s.subscriptions {
			_ = subscription.Unsubscribe() // This fails only if the connection is closed.
		}
		cancel()
		s.requests.closeAndWait()
	}
	err := errors.Join(
		listen(ctx, s, SubjectDemand, s.demand),
		listen(ctx, s, SubjectCatalog, s.listKinds),
		listen(ctx, s, SubjectRead, s.read),
		listen(ctx, s, SubjectFlush, s.flush),
		listen(ctx, s, SubjectIndex, s.postIndex),
		listen(ctx, s, SubjectKeys, s.keys),
		listen(ctx, s, SubjectChanges, s.changes),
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
	leading func() bool
	catalog protocol.CatalogServer
	objects protocol.ObjectServer

	subscriptions []*nats.Subscription
	requests      tasks
}

func listen[M any](ctx context.Context, s *watcherServer, subject string, handle func(context.Context, M, *nats.Msg)) error {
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

func (s *watcherServer) demand(ctx context.Context, demand protocol.Demand, _ *nats.Msg) {
	s.catalog.SetDemand(ctx, demand)
}

func (s *watcherServer) listKinds(_ context.Context, _ protocol.None, msg *nats.Msg) {
	respondIfLeading(s, msg, s.catalog.Catalog())
}

func (s *watcherServer) read(ctx context.Context, read protocol.Read, msg *nats.Msg) {
	// Most reads are Gets that need no wait, and a goroutine would cost more than their answer.
	if read.IsGet() {
		if answer, bodies := s.objects.TryGet(&read); !answer.Refused {
			respondIfLeading(s, msg, answer, bodies...)
			return
		}
	}
	s.requests.start(func() {
		answer, bodies, err := s.objects.Read(ctx, &read)
		if err != nil {
			s.conn.Drop(err)
		}
		respondIfLeading(s, msg, answer, bodies...)
	})
}

func (s *watcherServer) flush(ctx context.Context, flush protocol.Flush, msg *nats.Msg) {
	s.requests.start(func() { respondIfLeading(s, msg, s.objects.Flush(ctx, flush)) })
}

func (s *watcherServer) postIndex(_ context.Context, values protocol.IndexValues, msg *nats.Msg) {
	s.objects.PostIndex(values)
	respondIfLeading(s, msg, protocol.None{})
}

func (s *watcherServer) keys(_ context.Context, request protocol.KeysRequest, msg *nats.Msg) {
	s.requests.start(func() { respondIfLeading(s, msg, s.objects.Keys(request)) })
}

func (s *watcherServer) changes(_ context.Context, request protocol.ChangesRequest, msg *nats.Msg) {
	changes, bodies := s.objects.Changes(request)
	respondIfLeading(s, msg, changes, bodies...)
}
