package buscerts_test

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/crdbus/crdbus/cmd/crdbus/internal/buscerts"
	"github.com/crdbus/crdbus/internal/broker"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/protocol"
)

const nodePatience = time.Minute

func noError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func waitFor(t *testing.T, check func() error) {
	t.Helper()
	deadline := time.Now().Add(nodePatience)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			t.Fatal(err)
		}
		time.Sleep(20 * time.Millisecond)
	}
}

func newCertificates(t *testing.T) buscerts.Set {
	t.Helper()
	set, err := buscerts.Generate(nil)
	noError(t, err)
	return set
}

// startNode returns the node, and a function that shuts it down as SIGTERM does.
func startNode(t *testing.T, set buscerts.Set, options broker.NodeOptions) (*broker.Node, func()) {
	t.Helper()
	var err error
	options.ClientTLS, options.RouteTLS, err = set.ServerTLS()
	noError(t, err)
	options.StoreDir, options.Listen, options.Logger = cmp.Or(options.StoreDir, t.TempDir()), "127.0.0.1:0", slog.New(slog.DiscardHandler)
	node, err := broker.StartNode(options)
	noError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := node.Serve(ctx); err != nil {
			t.Error(err)
		}
	}()
	stop := func() {
		cancel()
		<-done
	}
	t.Cleanup(stop)
	return node, stop
}

// identity trusts one set's server, and shows a role's certificate from another, or from the same.
func identity(t *testing.T, trusted, issuer buscerts.Set, role string) *tls.Config {
	t.Helper()
	config := &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: x509.NewCertPool(), ServerName: "localhost"}
	config.RootCAs.AppendCertsFromPEM(trusted["ca.crt"])
	if role != "" {
		pair, err := tls.X509KeyPair(issuer[role+".crt"], issuer[role+".key"])
		noError(t, err)
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &pair, nil }
	}
	return config
}

func connectRole(t *testing.T, url string, set buscerts.Set, role string) *bus.Conn {
	t.Helper()
	conn, err := bus.Connect(bus.Options{URL: url, Role: role, NATS: []nats.Option{nats.Secure(identity(t, set, set, role))}})
	noError(t, err)
	t.Cleanup(conn.Close)
	waitFor(t, conn.Ready)
	return conn
}

func connectPlain(t *testing.T, url string, set buscerts.Set, role string) *nats.Conn {
	t.Helper()
	conn, err := nats.Connect(url, nats.Secure(identity(t, set, set, role)), nats.CustomInboxPrefix(bus.InboxPrefix(role)),
		nats.Timeout(nodePatience), nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {}))
	noError(t, err)
	t.Cleanup(conn.Close)
	return conn
}

func TestConnectionsWithoutARolesCertificateAreRefused(t *testing.T) {
	t.Parallel()
	set := newCertificates(t)
	node, _ := startNode(t, set, broker.NodeOptions{Name: "alone"})
	connectPlain(t, node.URL(), set, "worker")

	for name, options := range map[string][]nats.Option{
		"no certificate":            {nats.Secure(identity(t, set, set, ""))},
		"a user name alone":         {nats.Secure(identity(t, set, set, "")), nats.UserInfo(bus.UserName("watcher"), "")},
		"another bus's certificate": {nats.Secure(identity(t, set, newCertificates(t), "worker"))},
		"a node's certificate":      {nats.Secure(identity(t, set, set, "server"))},
	} {
		if conn, err := nats.Connect(node.URL(), append(options, nats.Timeout(nodePatience))...); err == nil {
			conn.Close()
			t.Errorf("a connection with %s was accepted", name)
		}
	}
}

func TestEachRoleIsRefusedWhatIsNotItsOwn(t *testing.T) {
	t.Parallel()
	set := newCertificates(t)
	node, _ := startNode(t, set, broker.NodeOptions{Name: "alone"})
	kind := protocol.KindID{Group: "example.com", Version: "v1", Resource: "widgets"}
	held := strings.TrimSuffix(bus.AllHeld, ">") + "checkpoint.sites"

	for _, c := range []struct{ subject, publishers, subscribers string }{
		{bus.EventSubject(kind, protocol.Lifecycle), "watcher", "dispatcher observer reader"},
		{bus.KindSubject(kind), "watcher", "watcher dispatcher worker observer reader"},
		{bus.SubjectPulse, "watcher", "dispatcher worker observer reader"},
		{bus.SubjectDemand, "dispatcher", "watcher"},
		{bus.SubjectRead, "worker", "watcher"},
		{bus.SubjectHistory, "dispatcher worker", "watcher"},
		{bus.SubjectIndex, "worker", "watcher"},
		{bus.SubjectHeartbeat, "worker", "dispatcher"},
		{bus.SubjectForget, "worker", "dispatcher"},
		{bus.SubjectStatus, "worker observer reader", "dispatcher"},
		{bus.WorkSubject(kind, "w"), "dispatcher", "worker"},
		{bus.RouteSubject("w"), "dispatcher", "worker"},
		{held, "dispatcher", "reader"},
		{bus.InboxPrefix("worker") + ".x", "watcher dispatcher", "worker"},
		{bus.InboxPrefix("dispatcher") + ".x", "watcher", "dispatcher"},
		{"$JS.API.STREAM.PURGE." + bus.StreamHeld, "dispatcher", ""},
		{"$JS.API.STREAM.MSG.GET." + bus.StreamHeld, "dispatcher reader", ""},
		{"$JS.API.CONSUMER.CREATE." + bus.StreamHeld + ".c", "dispatcher reader", ""},
		{"$JS.API.STREAM.PURGE." + bus.StreamEvents, "watcher", ""},
		{"$JS.API.CONSUMER.CREATE." + bus.StreamEvents + ".c", "reader", ""},
		{"$JS.API.STREAM.DELETE." + bus.StreamEvents, "", ""},
		{"$JS.API.STREAM.CREATE.OTHER", "", ""},
	} {
		for role := range bus.RolePermissions() {
			try := func(verb, allowed string, action func(*nats.Conn) error) {
				conn := connectPlain(t, node.URL(), set, role)
				defer conn.Close()
				noError(t, action(conn))
				noError(t, conn.FlushTimeout(nodePatience)) // a refusal arrives before the answer to this
				refused := errors.Is(conn.LastError(), nats.ErrPermissionViolation)
				if refused == strings.Contains(allowed, role) {
					t.Errorf("%s %s %s: refused is %t", role, verb, c.subject, refused)
				}
			}
			try("publishes to", c.publishers, func(conn *nats.Conn) error { return conn.Publish(c.subject, nil) })
			try("subscribes to", c.subscribers, func(conn *nats.Conn) error {
				_, err := conn.SubscribeSync(c.subject)
				return err
			})
		}
	}
}

func TestAWorkerCannotHaveAReplySentToTheFeed(t *testing.T) {
	t.Parallel()
	set := newCertificates(t)
	node, _ := startNode(t, set, broker.NodeOptions{Name: "alone"})
	watcher := connectRole(t, node.URL(), set, "watcher")
	_, err := bus.Subscribe(watcher, bus.SubjectCatalog, func(_ protocol.None, msg *nats.Msg) { bus.Respond(watcher, msg, protocol.None{}) })
	noError(t, errors.Join(err, watcher.Flush(nodePatience)))
	reader := connectPlain(t, node.URL(), set, "reader")
	feed, err := reader.SubscribeSync(bus.SubjectPulse)
	noError(t, errors.Join(err, reader.FlushTimeout(nodePatience)))

	worker := connectPlain(t, node.URL(), set, "worker")
	noError(t, worker.PublishRequest(bus.SubjectCatalog, bus.SubjectPulse, protocol.Encode(protocol.None{})))
	_, err = worker.Request(bus.SubjectCatalog, protocol.Encode(protocol.None{}), nodePatience) // answered after the first
	noError(t, errors.Join(err, reader.FlushTimeout(nodePatience)))
	if count, _, _ := feed.Pending(); count != 0 {
		t.Fatal("the watcher published where a worker told it to")
	}
}

func TestPermissionsAllowEveryUseOfTheStreams(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithTimeout(t.Context(), nodePatience)
	defer cancel()
	set := newCertificates(t)
	node, _ := startNode(t, set, broker.NodeOptions{Name: "alone"})
	watcher, dispatcher := connectRole(t, node.URL(), set, "watcher"), connectRole(t, node.URL(), set, "dispatcher")
	ensureStream(t, watcher, bus.StreamEvents, 1)
	ensureStream(t, watcher, bus.StreamKinds, 1)
	ensureStream(t, dispatcher, bus.StreamHeld, 1)

	kind := protocol.KindID{Version: "v1", Resource: "pods"}
	for range 2 {
		noError(t, watcher.RewriteKinds(ctx, func() bool {
			bus.Publish(watcher, bus.KindSubject(kind), protocol.None{})
			return true
		}))
	}
	bus.Publish(watcher, bus.EventSubject(kind, protocol.Lifecycle), protocol.None{})

	record := protocol.KeyRecord{Controller: "c", Key: protocol.Key{Name: "k"}, State: protocol.KeyParked}
	noError(t, dispatcher.WriteHeld(ctx, protocol.Stored{Forgotten: []string{"old"}, Keys: []protocol.KeyRecord{record}}))
	_, err := dispatcher.LoadCheckpoints(ctx)
	noError(t, err)
	stored, err := dispatcher.LoadHeld(ctx)
	noError(t, err)
	if len(stored.Keys) != 1 {
		t.Errorf("read back %+v", stored)
	}

	following, seen := context.WithCancel(ctx)
	defer seen()
	reader := connectRole(t, node.URL(), set, "reader")
	noError(t, reader.FollowFeed(following, []string{bus.AllEvents}, time.Now().Add(-time.Hour), func(jetstream.Msg) { seen() }))
	noError(t, ctx.Err())
}

func ensureStream(t *testing.T, conn *bus.Conn, name string, replicas int) {
	t.Helper()
	waitFor(t, func() error {
		_, err := conn.EnsureStream(t.Context(), name, replicas)
		return err
	})
}

func TestAClusterKeepsItsStreamsWhenANodeLeavesAndAdmitsNoClientAsANode(t *testing.T) {
	t.Parallel()
	set := newCertificates(t)
	routes := freeRoutes(t, 3)
	var urls []string
	var nodes []*broker.Node
	var stops []func()
	for i, route := range routes {
		node, stop := startNode(t, set, broker.NodeOptions{Name: fmt.Sprint("n", i), RouteListen: route, Routes: routes})
		if i == 0 && node.Ready(t.Context()) == nil {
			t.Error("a node is ready before it has found the others")
		}
		urls, nodes, stops = append(urls, node.URL()), append(nodes, node), append(stops, stop)
	}
	for _, node := range nodes {
		waitFor(t, func() error { return node.Ready(t.Context()) })
	}

	for role, admitted := range map[string]bool{"server": true, "dispatcher": false} {
		conn, err := (&tls.Dialer{Config: identity(t, set, set, role)}).DialContext(t.Context(), "tcp", routes[0])
		if err == nil {
			_, err = conn.Read(make([]byte, 1)) // the greeting, or the alert
			_ = conn.Close()
		}
		if (err == nil) != admitted {
			t.Errorf("a route with the %s certificate: %v", role, err)
		}
	}

	first := connectRole(t, urls[0], set, "dispatcher")
	ensureStream(t, first, bus.StreamHeld, 3)
	record := protocol.KeyRecord{Controller: "c", Key: protocol.Key{Name: "k"}, State: protocol.KeyParked}
	waitFor(t, func() error { return first.WriteHeld(t.Context(), protocol.Stored{Keys: []protocol.KeyRecord{record}}) })
	stops[0]()
	second := connectRole(t, urls[1], set, "dispatcher")
	waitFor(t, func() error {
		stored, err := second.LoadHeld(t.Context())
		if err == nil && len(stored.Keys) != 1 {
			t.Fatalf("read back %+v", stored)
		}
		return err
	})
}
