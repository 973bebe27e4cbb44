package buscerts_test

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/cmd/crdbus/internal/buscerts"
	"github.com/crdbus/crdbus/internal/broker"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/protocol"
)

var routesTried atomic.Int32

// freeRoutes gives ports below the ephemeral range, so that no other socket takes one before its node does.
func freeRoutes(t *testing.T, count int) (routes []string) {
	t.Helper()
	for tries := 0; len(routes) < count; tries++ {
		route := fmt.Sprint("127.0.0.1:", 10000+(os.Getpid()*50+int(routesTried.Add(1)))%2000)
		listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", route)
		if err != nil && tries < 100 {
			continue
		}
		noError(t, err)
		noError(t, listener.Close())
		routes = append(routes, route)
	}
	return routes
}

// carriesWork checks that two nodes become ready, and that roles which start on them reach each other.
func carriesWork(t *testing.T, set buscerts.Set, first, second *broker.Node) {
	t.Helper()
	waitFor(t, func() error { return first.Ready(t.Context()) })
	waitFor(t, func() error { return second.Ready(t.Context()) })
	watcher, dispatcher := connectRole(t, first.URL(), set, "watcher"), connectRole(t, second.URL(), set, "dispatcher")
	noError(t, watcher.Verify(t.Context()))
	noError(t, dispatcher.Verify(t.Context()))
	_, err := bus.Subscribe(watcher, bus.SubjectCatalog, func(_ protocol.None, msg *nats.Msg) { bus.Respond(watcher, msg, protocol.None{}) })
	noError(t, err)
	waitFor(t, func() error {
		_, err := bus.Request[protocol.None](t.Context(), dispatcher, bus.SubjectCatalog, protocol.None{}, time.Second)
		return err
	})
}

// brokenStore gives a store directory in which a file stands where a directory is needed. Unlike a
// directory without rights, that stops root too.
func brokenStore(t *testing.T, name string) string {
	t.Helper()
	dir := t.TempDir()
	noError(t, os.WriteFile(filepath.Join(dir, name), nil, 0o600))
	return dir
}

func TestANodeThatRestartsWithoutAQuorumCarriesWork(t *testing.T) {
	t.Parallel()
	set, routes := newCertificates(t), freeRoutes(t, 3)
	var options []broker.NodeOptions
	var nodes []*broker.Node
	var stops []func()
	for i, route := range routes {
		options = append(options, broker.NodeOptions{Name: fmt.Sprint("n", i), StoreDir: t.TempDir(), RouteListen: route, Routes: routes})
		node, stop := startNode(t, set, options[i])
		nodes, stops = append(nodes, node), append(stops, stop)
	}
	ensureStream(t, connectRole(t, nodes[0].URL(), set, "dispatcher"), bus.StreamHeld, 3)
	for _, stop := range stops {
		stop()
	}
	alone, _ := startNode(t, set, options[0])
	carriesWork(t, set, alone, alone)
}

func TestANodeWithoutADiskCarriesWork(t *testing.T) {
	t.Parallel()
	for name, dir := range map[string]string{
		"no directory for the store":   filepath.Join(brokenStore(t, "store"), "store"),
		"no directory for the streams": brokenStore(t, "jetstream"),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			set := newCertificates(t)
			node, _ := startNode(t, set, broker.NodeOptions{Name: "alone", StoreDir: dir})
			carriesWork(t, set, node, node)
		})
	}
}

func TestANodeWithoutADiskJoinsItsClusterAndReachesItsStreams(t *testing.T) {
	t.Parallel()
	set, routes := newCertificates(t), freeRoutes(t, 3)
	var nodes []*broker.Node
	for i, dir := range []string{brokenStore(t, "jetstream"), t.TempDir(), t.TempDir()} {
		node, _ := startNode(t, set, broker.NodeOptions{Name: fmt.Sprint("n", i), StoreDir: dir, RouteListen: routes[i], Routes: routes})
		nodes = append(nodes, node)
	}
	carriesWork(t, set, nodes[0], nodes[1])
	ensureStream(t, connectRole(t, nodes[0].URL(), set, "dispatcher"), bus.StreamHeld, 1)
}
