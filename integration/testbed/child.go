package testbed

import (
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/crdbus/crdbus/integration/process"
)

var builds sync.Map // package directory -> func() (string, error)

// buildAside leaves an executable alone unless it has changed. Go touches even one that is up to date, and
// a worker that another package's test then starts again from it would count as a new build.
const buildAside = `dir=$1 out=$2
shift 2
scripts/go-build "$dir" build -o "$out.built" "$@" && { cmp -s "$out.built" "$out" || install "$out.built" "$out"; }`

// Build returns the executable of a main package, such as "cmd/crdbus" or "integration/demo". It is
// built into bin/, with the race detector if this program has it.
func Build(t T, dir string) string {
	t.Helper()
	build, _ := builds.LoadOrStore(dir, sync.OnceValues(func() (string, error) {
		name, flags := path.Base(dir), []string{}
		if raceDetector {
			name, flags = name+"-race", []string{"-race"}
		}
		root, err := process.Root()
		if err != nil {
			return "", err
		}
		command := []string{"sh", "-c", buildAside, "sh", dir, filepath.Join(root, "bin", name)}
		return process.Build(name, append(command, flags...)...)
	}))
	executable, err := build.(func() (string, error))()
	Must(t, err)
	return executable
}

// Command prepares a child with env added to this process's environment. It cannot find the user's
// own cluster, bus or trace collector: only those that env names.
func Command(executable string, env []string, args ...string) *exec.Cmd {
	inherited := slices.DeleteFunc(os.Environ(), func(variable string) bool {
		return strings.HasPrefix(variable, "NATS_") || strings.HasPrefix(variable, "KUBERNETES_") || strings.HasPrefix(variable, "OTEL_")
	})
	cmd := exec.Command(executable, args...)
	cmd.Env = slices.Concat(inherited, []string{"KUBECONFIG=" + os.DevNull}, env)
	return cmd
}

// Spawn starts cmd, and kills it when t ends. A data race in the child fails t, and the end of the
// child's log is shown if t has failed.
func Spawn(t T, cmd *exec.Cmd) *process.Process {
	t.Helper()
	child, err := process.Start(cmd, filepath.Join(t.TempDir(), "log"))
	Must(t, err)
	t.Cleanup(func() {
		child.Kill()
		log := child.Log()
		if _, report, raced := strings.Cut(log, "WARNING: DATA RACE"); raced {
			t.Errorf("data race in %s:%s", cmd, report)
		} else if t.Failed() {
			t.Logf("log of %s:\n%s", cmd, process.Tail(log))
		}
	})
	return child
}

// FreePort returns a loopback port for a server that t is about to start.
func FreePort(t T) int {
	t.Helper()
	port, err := process.FreePort()
	Must(t, err)
	return port
}

// awaitFree waits for the port of a server that has stopped.
func awaitFree(t T, address string) {
	t.Helper()
	Eventually(t, func() error { return process.CheckFree(address) })
}

// FreeAddress is FreePort as host:port.
func FreeAddress(t T) string {
	t.Helper()
	return fmt.Sprintf("127.0.0.1:%d", FreePort(t))
}
