// Package testbed is the harness of the integration tests, the demo and the benchmarks: a real
// cluster, a real NATS server, the pipeline's roles, and proxies that misbehave on request.
//
// Whatever a function starts is stopped when its T ends, and a failure to set up is fatal. Names,
// API groups, ports and buses are unique, so tests on one cluster can run in parallel.
//
//	func TestMain(m *testing.M) { testbed.Main(m) }
//
//	func TestSomething(t *testing.T) {
//		t.Parallel()
//		cluster := testbed.Shared(t)
//		widgets := testbed.NewCRD("Widget")
//		cluster.Install(t, widgets)
//		cluster.Apply(t, widgets.Object(cluster.Namespace(t), "one", nil))
//	}
package testbed

import (
	"context"
	"crypto/rand"
	"strings"
	"time"
)

// T is the part of testing.TB that the harness needs. Run provides one outside tests.
type T interface {
	Helper()
	Context() context.Context
	Cleanup(func())
	TempDir() string
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Failed() bool
}

// Patience is how long Eventually waits. It allows for an overloaded machine.
const Patience = 60 * time.Second

// Must fails t on an error.
func Must(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// Eventually waits until check returns nil, and otherwise fails t with its last error.
func Eventually(t T, check func() error) {
	t.Helper()
	EventuallyWithin(t, Patience, check)
}

// EventuallyWithin is Eventually with a limit other than Patience.
func EventuallyWithin(t T, limit time.Duration, check func() error) {
	t.Helper()
	start := time.Now()
	for err := check(); err != nil; err = check() {
		waited := time.Since(start)
		if waited > limit || t.Context().Err() != nil {
			t.Fatalf("after %s: %v", waited.Round(time.Millisecond), err)
		}
		time.Sleep(min(5*time.Millisecond+waited/10, 250*time.Millisecond))
	}
}

// Consistently fails t if check returns an error at any time during period.
func Consistently(t T, period time.Duration, check func() error) {
	t.Helper()
	for end := time.Now().Add(period); time.Now().Before(end); time.Sleep(50 * time.Millisecond) {
		Must(t, check())
	}
	Must(t, check())
}

// Unique returns prefix with a random ending that is valid in a DNS label.
func Unique(prefix string) string {
	return prefix + "-" + strings.ToLower(rand.Text()[:8])
}
