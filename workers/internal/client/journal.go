package client

import (
	"context"
	"runtime/pprof"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/catalog"
	"github.com/crdbus/crdbus/workers/internal/secrets"
	"github.com/crdbus/crdbus/workers/internal/writes"
)

// These bounds keep a report small.
const (
	maxMissing    = 32
	maxErrorBytes = 1024
)

// Permit is all that the client knows of a task's lease.
type Permit interface {
	// Confirm returns nil once the task may write, and an error if it never will.
	Confirm(context.Context) error
	// Idle runs a wait during which the task does nothing, and then returns as Confirm does.
	Idle(ctx context.Context, wait func()) error
}

// Task is what the client needs to know of a task.
type Task struct {
	protocol.Task
	// Revision and Floors are those of the message that granted the task.
	Revision protocol.CatalogRevision
	Floors   protocol.Floors
	Permit   Permit
	// For is the kind that the task's controller reconciles.
	For protocol.Ref
	// ReadAhead is nil unless the task's object is being fetched with those of other tasks.
	ReadAhead *ReadAhead
	// ArrivedAt is when the grant reached the worker.
	ArrivedAt time.Time
}

// Journal is what the client has done for one task. It is safe for concurrent use.
type Journal struct {
	task    Task
	began   time.Time
	scheme  *runtime.Scheme
	catalog *catalog.Copy
	// leave undoes what Begin set up: calls that lack the task's context no longer count as this task's.
	leave             func()
	backgroundSecrets *secrets.Handled

	// requests counts the task's reads, and all that it sends to the API server.
	requests  atomic.Int64
	batchWait atomic.Int64
	// lastNews is how long after began the task was last shown something that the cache may lack, or zero.
	lastNews  atomic.Int64
	writes    writes.Log
	secrets   secrets.Handled
	object    ownObject
	interests interests

	mu        sync.Mutex
	missing   []protocol.Ref
	readError error
}

type journalKey struct{}

// journalIn gives nil for a context that is not a task's.
func journalIn(ctx context.Context) *Journal {
	journal, _ := ctx.Value(journalKey{}).(*Journal)
	return journal
}

// Begin opens a task's journal, and gives the context for the user's code. Call it, and later Close,
// on the goroutine that runs that code: this is how calls without the context are traced to the task.
func (c *Client) Begin(ctx context.Context, task Task) (context.Context, *Journal) {
	j := &Journal{task: task, began: time.Now(), scheme: c.scheme, catalog: c.catalog, backgroundSecrets: c.callers.backgroundSecrets}
	ctx, j.leave = c.callers.running.Enter(ctx, pprof.Labels("controller", task.Controller), j)
	return context.WithValue(ctx, journalKey{}, j), j
}

// Close ends the task's writes, and gives the part of its report that the client knows.
//
// A Secret that was handled without a context while the task ran counts as the task's, whichever
// goroutine handled it. It may have been fetched for the task, and a leak is worse than a withheld error.
func (j *Journal) Close() protocol.Report {
	j.leave()
	j.secrets.Include(j.backgroundSecrets, j.began)
	unmarked := j.writes.Close()

	j.mu.Lock()
	defer j.mu.Unlock()
	return protocol.Report{Unmarked: unmarked, Missing: j.missing, Interests: j.interests.all(), Finalizers: j.object.addedFinalizers()}
}

// Marks gives what the watcher must have seen before the task is reported.
func (j *Journal) Marks() []protocol.Mark { return j.writes.Marks() }

// BatchWait is how long the task waited for requests that served its whole batch of grants: the one for
// the keys' objects, and those that confirmed the cache.
func (j *Journal) BatchWait() time.Duration {
	return min(time.Duration(j.batchWait.Load()), time.Since(j.began)) // Waits on several goroutines may overlap.
}

// ReadError is the task's last failed read, not counting a missing object or kind. A map function
// cannot return an error, so this is the only sign that it may have missed some keys.
func (j *Journal) ReadError() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.readError
}

// ObjectGone reports whether the object that the task reconciled no longer exists, as far as the task knows.
func (j *Journal) ObjectGone() bool {
	state := j.object.lastSeen()
	return state == objectAbsent || (state == objectUnseen && j.task.Deleting)
}

// PublicText is what the bus, traces and status may say of an error. No search could find every
// way of quoting a Secret, so after one has been handled they get none of the text. Call it after Close.
func (j *Journal) PublicText(err error) string {
	if j.secrets.Any() {
		if OnlyNoMatch(err) {
			return "a kind that it needs is missing"
		}
		return strings.TrimSpace(string(apierrors.ReasonForError(err)) + " (the reconcile handled a Secret, so its error is only in the worker's log)")
	}
	text := err.Error()
	if len(text) > maxErrorBytes {
		text = strings.ToValidUTF8(text[:maxErrorBytes], "") + "..."
	}
	return text
}

// Scrub removes the values of the task's Secrets from a line for the worker's own log.
func (j *Journal) Scrub(text string) string { return j.secrets.Scrub(text) }

func (j *Journal) noteMissing(ref protocol.Ref) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if len(j.missing) < maxMissing && !slices.Contains(j.missing, ref) {
		j.missing = append(j.missing, ref)
	}
}

func (j *Journal) noteFailedRead(err error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.readError = err
}
