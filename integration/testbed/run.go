package testbed

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
)

// Run gives a program that is not a test a T. It calls body, then the clean-ups, and returns the
// failures. As in a test, Fatalf must be called on body's own goroutine.
func Run(ctx context.Context, body func(T)) error {
	ctx, cancel := context.WithCancel(ctx)
	s := &scope{ctx: ctx}
	untilFatal(func() { body(s) })
	cancel()
	for cleanup := s.nextCleanup(); cleanup != nil; cleanup = s.nextCleanup() {
		untilFatal(cleanup)
	}
	return s.failure()
}

func untilFatal(f func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		f()
	}()
	<-done
}

type scope struct {
	ctx context.Context

	mu       sync.Mutex
	cleanups []func()
	err      error
}

func (s *scope) Helper()                  {}
func (s *scope) Context() context.Context { return s.ctx }
func (s *scope) Failed() bool             { return s.failure() != nil }

func (s *scope) Cleanup(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cleanups = append(s.cleanups, f)
}

func (s *scope) TempDir() string {
	dir, err := os.MkdirTemp("", "crdbus-")
	Must(s, err)
	s.Cleanup(func() { Must(s, os.RemoveAll(dir)) })
	return dir
}

func (s *scope) Logf(format string, args ...any) {
	fmt.Fprintln(os.Stderr, fmt.Sprintf(format, args...))
}

func (s *scope) Errorf(format string, args ...any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = errors.Join(s.err, fmt.Errorf(format, args...))
}

func (s *scope) Fatalf(format string, args ...any) {
	s.Errorf(format, args...)
	runtime.Goexit()
}

func (s *scope) failure() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

func (s *scope) nextCleanup() func() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.cleanups) == 0 {
		return nil
	}
	last := s.cleanups[len(s.cleanups)-1]
	s.cleanups = s.cleanups[:len(s.cleanups)-1]
	return last
}
