package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
)

// builder compiles crdbus from nothing, again and again, and leaves the user's build cache alone.
type builder struct {
	dir     string
	current *process.Process
	started int
}

// keepGoing starts a build unless one is running.
func (b *builder) keepGoing(t testbed.T) {
	switch {
	case b.current == nil:
		b.dir = t.TempDir()
		t.Cleanup(b.stop)
	case !b.current.Exited():
		return
	case b.current.Wait(t.Context()) != nil:
		t.Fatalf("the Go build failed:\n%s", process.Tail(b.current.Log()))
	}
	cache := filepath.Join(b.dir, "cache")
	testbed.Must(t, os.RemoveAll(cache))
	root, err := process.Root()
	testbed.Must(t, err)
	cmd := exec.Command("go", "-C", root, "build", "./...")
	cmd.Env = append(os.Environ(), "GOCACHE="+cache, "GOTMPDIR="+b.dir)
	b.current, err = process.Start(cmd, filepath.Join(b.dir, "log"))
	testbed.Must(t, err)
	b.started++
}

// stop kills the build's whole process group, since the compilers would outlive the go command.
func (b *builder) stop() {
	if b.current != nil && !b.current.Exited() {
		_ = syscall.Kill(-b.current.PID(), syscall.SIGKILL) // fails only if they have just ended
		b.current.Kill()
	}
}
