// Package sdk tests the workers package as an operator's author uses it.
package sdk

import (
	"context"
	"fmt"
	"os"
	"testing"

	"github.com/crdbus/crdbus/dispatcher"
	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/workers"
)

// roleVariable makes the test binary play a part that a test will kill.
const roleVariable = "SDK_TEST_ROLE"

var roles = map[string]func(ctx context.Context, argument string) error{
	"dispatcher": func(ctx context.Context, namespace string) error {
		d, err := dispatcher.New(dispatcher.Options{Namespace: namespace})
		if err != nil {
			return err
		}
		return d.Run(ctx)
	},
	"counter":   workerRole(workers.Options{}, addChildCounter),
	"singleton": workerRole(workers.Options{Singleton: "proxy"}, addStoreFillers),
}

func workerRole(options workers.Options, setup func(w *workers.Worker, group string) error) func(context.Context, string) error {
	return func(ctx context.Context, group string) error {
		w, err := workers.New(options)
		if err == nil {
			err = setup(w, group)
		}
		if err != nil {
			return err
		}
		return w.Run(ctx)
	}
}

func TestMain(m *testing.M) {
	if role := os.Getenv(roleVariable); role != "" {
		fmt.Fprintln(os.Stderr, role, "ended:", roles[role](context.Background(), os.Args[1]))
		os.Exit(1)
	}
	testbed.Main(m)
}

func (r *rig) spawn(role, argument string) *process.Process {
	r.t.Helper()
	self, err := os.Executable()
	r.must(err)
	return testbed.Spawn(r.t, testbed.Command(self, append(r.Env(), roleVariable+"="+role), argument))
}
