// Package process runs the child processes of tests, the demo and benchmarks.
//
// A child's output goes to a file, it does not get the terminal's Ctrl-C, and on Linux it is killed
// when this process dies, however that happens.
package process

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"time"
)

// Process is a started child. Its methods are safe for concurrent use.
type Process struct {
	cmd     *exec.Cmd
	logPath string
	done    chan struct{}
	err     error // set before done is closed
}

// Start runs cmd with its output in a new file at logPath.
func Start(cmd *exec.Cmd, logPath string) (*Process, error) {
	log, err := os.Create(logPath)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = attributes()

	p := &Process{cmd: cmd, logPath: logPath, done: make(chan struct{})}
	started := make(chan error)
	go func() {
		// The parent-death signal follows the thread that forked, so that thread must stay.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			p.err = cmd.Wait()
			close(p.done)
		}
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	return p, nil
}

// PID returns the child's process id.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Exited reports whether the child has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Wait returns once the child has ended, with an error unless it exited 0.
func (p *Process) Wait(ctx context.Context) error {
	select {
	case <-p.done:
		return p.err
	case <-ctx.Done():
		return fmt.Errorf("%s is still running: %w", p.cmd.Path, ctx.Err())
	}
}

// Kill sends SIGKILL and waits for the child to end.
func (p *Process) Kill() {
	p.Signal(syscall.SIGKILL)
	<-p.done
}

// Terminate sends SIGTERM and waits as Wait does.
func (p *Process) Terminate(ctx context.Context) error {
	p.Signal(syscall.SIGTERM)
	return p.Wait(ctx)
}

// Pause freezes the child with SIGSTOP.
func (p *Process) Pause() { p.Signal(syscall.SIGSTOP) }

// Resume undoes Pause.
func (p *Process) Resume() { p.Signal(syscall.SIGCONT) }

// Signal sends a signal to the child, unless it has ended.
func (p *Process) Signal(signal syscall.Signal) {
	_ = p.cmd.Process.Signal(signal) // fails only if the child has ended
}

// Log returns what the child has written so far.
func (p *Process) Log() string {
	output, err := os.ReadFile(p.logPath)
	if err != nil {
		return err.Error()
	}
	return string(output)
}

// WaitForLog returns once the child has written text, and fails if the child ends first.
func (p *Process) WaitForLog(ctx context.Context, text string) error {
	for {
		exited := p.Exited()
		log := p.Log()
		switch {
		case strings.Contains(log, text):
			return nil
		case exited || ctx.Err() != nil:
			return fmt.Errorf("%s did not write %q (exited: %t). Its last lines:\n%s", p.cmd.Path, text, exited, Tail(log))
		}
		time.Sleep(25 * time.Millisecond)
	}
}

// Tail returns as much of the end of a log as is worth showing with a failure.
func Tail(log string) string {
	lines := strings.SplitAfter(log, "\n")
	return strings.Join(lines[max(0, len(lines)-60):], "")
}
