package inspect

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/protocol"
)

// Feed selects events.
type Feed struct {
	// Kinds are names as for Why; empty means all.
	Kinds []string
	// Namespace, if set, leaves out the objects of other namespaces.
	Namespace string
	Since     time.Time
	// JSON prints each event as the bus carries it.
	JSON bool
}

// Follow prints one line for each event, until ctx ends or out fails.
func (s *Session) Follow(ctx context.Context, feed Feed, out io.Writer) error {
	filters, err := s.filters(ctx, feed.Kinds)
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var failure error
	err = s.conn.FollowFeed(ctx, filters, feed.Since, func(msg jetstream.Msg) {
		line := s.describeEvent(msg, feed.Namespace)
		if line == "" || failure != nil {
			return
		}
		if feed.JSON {
			line = strings.TrimSpace(string(msg.Data()))
		} else if stored, err := msg.Metadata(); err == nil {
			line = stored.Timestamp.UTC().Format("2006-01-02T15:04:05.000Z") + "  " + line
		}
		if _, failure = fmt.Fprintln(out, line); failure != nil {
			stop()
		}
	})
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return errors.New("the bus has no event feed yet: start `crdbus watcher`")
	}
	return errors.Join(err, failure)
}

func (s *Session) filters(ctx context.Context, names []string) ([]string, error) {
	if len(names) == 0 {
		return []string{bus.AllEvents}, nil
	}
	// The feed needs no dispatcher. Without one, an absent kind must be named in full.
	status, _ := ask[protocol.Status](ctx, s, bus.SubjectStatus, protocol.None{})
	var filters []string
	for _, name := range names {
		kind, err := s.resolve(name, status)
		if err != nil {
			return nil, err
		}
		filters = append(filters, bus.FeedFilter(kind.Group, kind.Resource))
	}
	slices.Sort(filters)
	return slices.Compact(filters), nil
}

// describeEvent gives "" for an event that is malformed, or outside namespace.
func (s *Session) describeEvent(stored jetstream.Msg, namespace string) (line string) {
	msg := &nats.Msg{Subject: stored.Subject(), Data: stored.Data()}
	if !bus.IsObjectEvent(msg.Subject) {
		bus.Handle(s.conn, msg, func(event protocol.KindEvent) {
			line = columns(string(event.Type), event.GroupResource().String(), event.Version, stateWithReason(event.Condition)) + detail(event.Message)
		})
		return line
	}
	bus.Handle(s.conn, msg, func(event protocol.Event) {
		if key := event.Object.Key; namespace == "" || key.Namespace == "" || key.Namespace == namespace {
			line = columns(string(event.Type), event.GroupResource().String(), event.Version, key.String())
		}
	})
	return line
}
