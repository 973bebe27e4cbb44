package hooks

import (
	"fmt"
	"sync"
	"time"

	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/hooks/internal/syncer"
)

// foreignWriteMemory is how long status speaks of another program after its last write. Nothing
// says that it has stopped.
const foreignWriteMemory = 5 * time.Minute

// foreignWrites keeps the latest sign that another program serves a controller at the same time as
// this one. What that program wrote before a takeover is no such sign.
type foreignWrites struct {
	mu           sync.Mutex
	servingSince time.Time // zero while this process does not serve the controller
	latest       syncer.ForeignWrite

	reported bool // whether recent last returned a write; only the runner's goroutine uses it
}

func (f *foreignWrites) startServing() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.servingSince.IsZero() {
		f.servingSince = time.Now()
	}
}

func (f *foreignWrites) stopServing() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.servingSince, f.latest, f.reported = time.Time{}, syncer.ForeignWrite{}, false
}

// note reports whether a write is news.
func (f *foreignWrites) note(write syncer.ForeignWrite) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.servingSince.IsZero() || !write.At.After(f.servingSince) || !write.At.After(f.latest.At) {
		return false
	}
	f.latest = write
	return true
}

// recent returns the write that status should name, if any, and whether the last call returned none.
func (f *foreignWrites) recent() (write *syncer.ForeignWrite, began bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if time.Since(f.latest.At) >= foreignWriteMemory {
		f.reported = false
		return nil, false
	}
	began, f.reported = !f.reported, true
	return new(f.latest), began
}

func otherWriterProblem(write syncer.ForeignWrite) workers.Problem {
	return workers.Problem{
		Reason: "OtherWriter",
		Message: fmt.Sprintf("another program, such as Metacontroller, seems to serve this controller too: %q wrote %s at %s",
			write.Manager, write.Object, write.At.UTC().Format(time.RFC3339)),
		Remedy: fmt.Sprintf("stop that program, or give each its own controllers with --target-label-selector; "+
			"this clears %.0f minutes after its last write, or when the workers restart", foreignWriteMemory.Minutes()),
	}
}
