package held_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/crdbus/crdbus/dispatcher/internal/held"
	"github.com/crdbus/crdbus/internal/protocol"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// fixture is both the stream and the state. It notes what the store does to either.
type fixture struct {
	t     *testing.T
	store *held.Store
	// replaced tells the store that it has found a stream.
	replaced chan struct{}
	stop     func()

	mu            sync.Mutex
	down, deposed bool
	unsaved       []protocol.KeyRecord
	happened      []string
}

// run starts a store in a bubble, whose time passes only when every goroutine waits.
func run(t *testing.T, test func(*fixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{t: t, replaced: make(chan struct{})}
		leading := func() (leading bool) {
			f.locked(func() { leading = !f.deposed })
			return leading
		}
		f.store = held.New(held.Options{Stream: f, Leading: leading, Logger: slog.New(slog.DiscardHandler)})
		ctx, cancel := context.WithCancel(t.Context())
		var running sync.WaitGroup
		running.Go(func() {
			f.store.Run(ctx, f, func(_ context.Context, use func()) bool {
				f.locked(use)
				return true
			})
		})
		f.stop = func() {
			cancel()
			running.Wait()
		}
		defer f.stop()
		test(f)
	})
}

func (f *fixture) locked(do func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	do()
}

func (f *fixture) change(count int) {
	f.locked(func() { f.unsaved = append(f.unsaved, make([]protocol.KeyRecord, count)...) })
}

// expect lets some time pass, and checks what has happened since the last call.
func (f *fixture) expect(after time.Duration, want ...string) {
	f.t.Helper()
	time.Sleep(after)
	synctest.Wait()
	var got []string
	f.locked(func() { got, f.happened = f.happened, nil })
	if !slices.Equal(got, want) {
		f.t.Fatalf("got %q, want %q", got, want)
	}
}

func (f *fixture) request(what string) (err error) {
	f.locked(func() {
		if f.down {
			err = errors.New("JetStream is away")
		} else {
			f.happened = append(f.happened, what)
		}
	})
	return err
}

func (f *fixture) KeepStream(ctx context.Context, _ string, _ int, found func()) {
	for {
		select {
		case <-f.replaced:
			found()
		case <-ctx.Done():
			return
		}
	}
}

func (f *fixture) LoadCheckpoints(context.Context) (protocol.Stored, error) {
	return protocol.Stored{}, f.request("load checkpoints")
}

func (f *fixture) LoadHeld(context.Context) (protocol.Stored, error) {
	return protocol.Stored{}, f.request("load keys")
}

func (f *fixture) WriteHeld(_ context.Context, change protocol.Stored) error {
	return f.request(fmt.Sprint("write ", len(change.Keys)))
}

func (f *fixture) Restore(protocol.Stored)          { f.happened = append(f.happened, "restore") }
func (f *fixture) RestoreKeys([]protocol.KeyRecord) {}
func (f *fixture) KeysRestored()                    { f.happened = append(f.happened, "keys restored") }
func (f *fixture) HurryCheckpoints()                {}
func (f *fixture) HeldLost()                        { f.happened = append(f.happened, "lost") }

func (f *fixture) TakeHeld(limit int) (change protocol.Stored) {
	count := min(limit, len(f.unsaved))
	change.Keys, f.unsaved = f.unsaved[:count], f.unsaved[count:]
	return change
}

func TestNothingIsWrittenBeforeTheStoredIsRestored(t *testing.T) {
	run(t, func(f *fixture) {
		f.change(1)
		f.locked(func() { f.down = true })
		f.replaced <- struct{}{}
		f.expect(time.Minute)
		f.locked(func() { f.down = false })
		f.expect(2*time.Second, "load checkpoints", "restore", "load keys", "keys restored", "write 1")
	})
}

func TestABacklogIsWrittenWithoutPauses(t *testing.T) {
	run(t, func(f *fixture) {
		f.change(2500)
		f.replaced <- struct{}{}
		f.expect(0, "load checkpoints", "restore", "load keys", "keys restored", "write 1000", "write 1000", "write 500")
	})
}

func TestAFailedWriteIsRepeatedBeforeTheNext(t *testing.T) {
	run(t, func(f *fixture) {
		f.replaced <- struct{}{}
		f.expect(0, "load checkpoints", "restore", "load keys", "keys restored")
		f.locked(func() { f.down = true })
		f.change(1)
		f.expect(time.Minute)
		f.change(2)
		f.locked(func() { f.down = false })
		f.expect(2*time.Second, "write 1", "write 2")
		f.replaced <- struct{}{}
		f.expect(time.Second, "lost")
	})
}

func TestSteppingDownWritesWhatIsLeftOnlyWhileLeading(t *testing.T) {
	for deposed, want := range map[bool][]string{false: {"write 1", "write 2"}, true: nil} {
		run(t, func(f *fixture) {
			f.replaced <- struct{}{}
			f.expect(0, "load checkpoints", "restore", "load keys", "keys restored")
			f.locked(func() { f.down = true })
			f.change(1)
			f.expect(time.Second)
			f.stop()
			f.change(2)
			f.down, f.deposed = false, deposed
			f.store.StepDown(f.t.Context(), f)
			f.expect(0, want...)
		})
	}
}

func TestAChangeWaitsWhileTheTermIsNotValid(t *testing.T) {
	run(t, func(f *fixture) {
		f.locked(func() { f.deposed = true })
		f.change(1)
		f.replaced <- struct{}{}
		f.expect(time.Minute, "load checkpoints", "restore", "load keys", "keys restored")
		f.locked(func() { f.deposed = false })
		f.expect(2*time.Second, "write 1")
	})
}
