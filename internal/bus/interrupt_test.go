package bus

import (
	"errors"
	"log/slog"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/internal/protocol"
)

func TestARequestThatMayBeLostFailsAtOnce(t *testing.T) {
	first := protocol.Pulse{Catalog: protocol.CatalogRevision{Epoch: 1}}
	for name, test := range map[string]struct {
		subject string
		disturb func(*Conn, *server.Server)
	}{
		"connection lost": {SubjectRead, func(_ *Conn, s *server.Server) { s.Shutdown() }},
		"new dispatcher":  {SubjectReports, func(c *Conn, _ *server.Server) { c.HearHello() }},
		"new watcher": {SubjectRead, func(c *Conn, _ *server.Server) {
			c.HearPulse(protocol.Pulse{Catalog: protocol.CatalogRevision{Epoch: 2}})
		}},
		"watcher reconnects": {SubjectFlush, func(c *Conn, _ *server.Server) { c.HearPulse(protocol.Pulse{Catalog: first.Catalog, Reconnects: 1}) }},
	} {
		t.Run(name, func(t *testing.T) {
			c, s := connectToNewServer(t)
			c.HearPulse(first)
			if _, err := Subscribe(c, test.subject, func(protocol.None, *nats.Msg) { test.disturb(c, s) }); err != nil {
				t.Fatal(err)
			}
			if _, err := Request[protocol.None](t.Context(), c, test.subject, protocol.None{}, time.Minute); !errors.Is(err, protocol.ErrInterrupted) {
				t.Errorf("got %v", err)
			}
		})
	}
}

func connectToNewServer(t *testing.T) (*Conn, *server.Server) {
	s, err := server.NewServer(&server.Options{DontListen: true, NoLog: true, NoSigs: true})
	if err != nil {
		t.Fatal(err)
	}
	s.Start()
	t.Cleanup(s.Shutdown)
	c, err := Connect(Options{URL: nats.DefaultURL, Role: "worker", NATS: []nats.Option{nats.InProcessServer(s)}, Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Close)
	for changed := c.Changed(); !c.Connected(); changed = c.Changed() {
		<-changed
	}
	return c, s
}
