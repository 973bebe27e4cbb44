// Package hooks tests CompositeControllers and DecoratorControllers from outside: a crdbus process,
// a real cluster, and hooks that answer over HTTP.
package hooks

import (
	"context"
	"fmt"
	"os"
	"testing"

	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/testbed"
)

// What the tests share.
var (
	cluster    *testbed.Cluster
	crdbus     *engine // on its defaults
	serverSide *engine
	parts      = testbed.NewCRDIn("example.com", "Part")
)

func TestMain(m *testing.M) {
	err := testbed.Run(context.Background(), func(t testbed.T) {
		cluster = testbed.NewCluster(t, devcluster.Options{})
		cluster.Install(t, parts)
		crdbus = startCrdbus(t, testbed.Unique("engine"))
		serverSide = startCrdbus(t, testbed.Unique("engine"), "--apply-strategy=server-side-apply")
		if m.Run() != 0 {
			t.Errorf("tests failed")
		}
	})
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// engine is a process that runs the controllers labelled with its name.
type engine struct {
	testbed.HookRunner
	name string
	api  *testbed.APIProxy
	peer bool // it is Metacontroller
}

func startCrdbus(t testbed.T, name string, flags ...string) *engine {
	t.Helper()
	e := &engine{name: name, api: testbed.NewAPIProxy(t, cluster.Access)}
	e.HookRunner = testbed.StartHookRunner(t, e.api.Access, name, append(flags, "--target-label-selector", "engine="+name)...)
	return e
}

func (e *engine) stop(t testbed.T) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
	defer cancel()
	testbed.Must(t, e.Terminate(ctx))
}
