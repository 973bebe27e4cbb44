// Package observe_test checks how crdbus starts, stops and fails over, and what it shows of itself.
package observe_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"

	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/install"
	"github.com/crdbus/crdbus/internal/kube"
	"github.com/crdbus/crdbus/workers"
)

func TestMain(m *testing.M) {
	if group := os.Getenv(tracedGroupVariable); group != "" {
		if err := runTracedWorker(group); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	testbed.Main(m)
}

var installation struct {
	sync.Once
	err error
}

// installed returns the shared cluster, with crdbus's CRDs in it.
func installed(t *testing.T) *testbed.Cluster {
	t.Helper()
	cluster := testbed.Shared(t)
	installation.Do(func() {
		_, installation.err = install.Run(t.Context(), install.Options{Config: cluster.Config, Namespace: kube.DefaultNamespace})
	})
	testbed.Must(t, installation.err)
	return cluster
}

var idle = reconcile.Func(func(context.Context, reconcile.Request) (reconcile.Result, error) { return reconcile.Result{}, nil })

// kubeconfigOnly is the environment of a person who has no way to the bus.
func kubeconfigOnly(access testbed.Access, namespace string) []string {
	return []string{"KUBECONFIG=" + access.Kubeconfig, "CRDBUS_NAMESPACE=" + namespace}
}

// crdbus runs a command to its end. Its error holds what it wrote to standard error.
func crdbus(t *testing.T, env []string, args ...string) (string, error) {
	t.Helper()
	cmd := testbed.Command(testbed.Crdbus(t), env, args...)
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("crdbus %s: %w: %s", strings.Join(args, " "), err, &stderr)
	}
	return string(out), err
}

func mustPrint(t *testing.T, env, args []string, parts ...string) string {
	t.Helper()
	var out string
	testbed.Eventually(t, func() (err error) {
		if out, err = crdbus(t, env, args...); err != nil {
			return err
		}
		return contains(out, parts...)
	})
	return out
}

func mustFail(t *testing.T, env, args []string, parts ...string) {
	t.Helper()
	out, err := crdbus(t, env, args...)
	if err == nil {
		t.Fatalf("crdbus %v succeeded: %s", args, out)
	}
	testbed.Must(t, contains(err.Error(), append(parts, "exit status 1")...))
}

func contains(text string, parts ...string) error {
	for _, part := range parts {
		if !strings.Contains(text, part) {
			return fmt.Errorf("%q is missing from:\n%s", part, text)
		}
	}
	return nil
}

func awaitController(t *testing.T, p *testbed.Pipeline, name string, condition func(testbed.ReportedController) bool) (found testbed.ReportedController) {
	t.Helper()
	testbed.AwaitStatus(t, p.Access, p.Namespace, func(report testbed.StatusReport) bool {
		for _, found = range report.Controllers {
			if found.Name == name {
				return found.Status != nil && condition(found)
			}
		}
		return false
	})
	return found
}

func awaitBus(t *testing.T, p *testbed.Pipeline, state string) testbed.StatusReport {
	t.Helper()
	return testbed.AwaitStatus(t, p.Access, p.Namespace, func(report testbed.StatusReport) bool { return report.Buses[0].State == state })
}

// awaitHTTP waits until a path answers with a code, and a body that has parts.
func awaitHTTP(t *testing.T, address, path string, code int, parts ...string) (body string) {
	t.Helper()
	testbed.Eventually(t, func() error {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+address+path, nil)
		testbed.Must(t, err)
		response, err := http.DefaultClient.Do(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		data, err := io.ReadAll(response.Body)
		if body = string(data); err != nil || response.StatusCode != code {
			return fmt.Errorf("%s answers %d %q, error %v", path, response.StatusCode, body, err) //nolint:errorlint // may be nil
		}
		return contains(body, parts...)
	})
	return body
}

// runWorker runs a worker with the controllers that define adds.
func runWorker(t *testing.T, p *testbed.Pipeline, define func(*workers.Worker)) *testbed.Role {
	t.Helper()
	worker := p.NewWorker(t)
	define(worker)
	return p.RunWorker(t, worker)
}

func receive[V any](t *testing.T, values <-chan V) V {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
	defer cancel()
	select {
	case value := <-values:
		return value
	case <-ctx.Done():
		t.Fatal("nothing came")
		panic("unreachable")
	}
}
