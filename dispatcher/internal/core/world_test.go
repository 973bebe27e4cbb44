package core_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/crdbus/crdbus/dispatcher/internal/core"
	"github.com/crdbus/crdbus/internal/protocol"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	lease          = 2 * time.Second
	heartbeatEvery = lease / 4
	step           = 50 * time.Millisecond
	claimPath      = "spec.provider"
	crdKind        = "CRD"
)

var start = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

// world plays the watcher, the workers and HELD around a core, on a clock of its own.
type world struct {
	now   time.Time
	core  *core.Core
	epoch uint64
	election

	watcher simWatcher
	workers []*simWorker
	// With lossy set, grants and scans stay in transit until the test delivers or drops them.
	lossy   bool
	transit []*core.Delivery
	scans   []core.Scan
	replays []core.Replay
	// planted is a fault that the checks should catch, or "".
	planted fault

	heldKeys        map[string]protocol.KeyRecord
	heldControllers map[string]protocol.ControllerRecord
	checkpoints     map[string]protocol.Checkpoint
	// With slowHeld set, a new leader gets the keys' records only at the next saveHeld.
	slowHeld, loading bool

	// onGrant, if set, is shown each task at the moment that the core grants it.
	onGrant func(*simWorker, protocol.Task)
	// onRoute, if set, is shown each change that a worker routes.
	onRoute func(*simWorker, *protocol.RoutingTask, protocol.Event)
	// onFinish, if set, may change the report of each reconcile.
	onFinish func(*run, *protocol.Report)
	runs     []*run
	log      []string
}

func newWorld() *world {
	w := &world{
		now: start, watcher: simWatcher{epoch: 1, revision: 1, kinds: map[string]*simKind{}},
		heldKeys: map[string]protocol.KeyRecord{}, heldControllers: map[string]protocol.ControllerRecord{},
		checkpoints: map[string]protocol.Checkpoint{},
	}
	w.elect(w.now)
	return w
}

func refTo(kind string) protocol.Ref {
	if kind == crdKind {
		return protocol.CRDs.Ref()
	}
	return protocol.Ref{Group: "example.com", Version: "v1", Kind: kind}
}

// keyOf reads a key as keyText writes it.
func keyOf(text string) protocol.Key {
	if namespace, name, ok := strings.Cut(text, "/"); ok {
		return protocol.Key{Namespace: namespace, Name: name}
	}
	return protocol.Key{Name: strings.Trim(text, `"`)}
}

func keyText(key protocol.Key) string {
	if key == (protocol.Key{}) {
		return `""`
	}
	return key.String()
}

func (w *world) say(format string, args ...any) {
	w.log = append(w.log, fmt.Sprintf("%6.2fs ", w.now.Sub(start).Seconds())+fmt.Sprintf(format, args...))
}

// elect starts a new leader from what the Lease and HELD have.
func (w *world) elect(previousEnds time.Time) {
	w.core = core.New(w.nextTerm(previousEnds), w.now)
	w.epoch++
	w.scans, w.replays = nil, nil
	w.core.Catalog(w.watcher.catalog())
	var stored protocol.Stored
	for _, name := range slices.Sorted(maps.Keys(w.heldControllers)) {
		stored.Controllers = append(stored.Controllers, w.heldControllers[name])
		if checkpoint, ok := w.checkpoints[name]; ok {
			stored.Checkpoints = append(stored.Checkpoints, checkpoint)
		}
	}
	w.core.Restore(stored)
	w.loading = true
	if !w.slowHeld {
		w.loadKeys()
	}
}

func (w *world) loadKeys() {
	if !w.loading {
		return
	}
	w.loading = false
	for _, name := range slices.Sorted(maps.Keys(w.heldKeys)) {
		w.core.RestoreKeys([]protocol.KeyRecord{w.heldKeys[name]})
	}
	w.core.KeysRestored()
}

func (w *world) saveHeld() {
	w.loadKeys()
	w.core.HurryCheckpoints()
	change := w.core.TakeHeld(1 << 20)
	for _, name := range change.Forgotten {
		delete(w.heldControllers, name)
		delete(w.checkpoints, name)
		maps.DeleteFunc(w.heldKeys, func(_ string, r protocol.KeyRecord) bool { return r.Controller == name })
	}
	for _, record := range change.Controllers {
		w.heldControllers[record.Name] = record
	}
	for _, checkpoint := range change.Checkpoints {
		if w.planted == checkpointWithoutKeys {
			checkpoint.Owed = nil
		}
		if w.planted != noCheckpoints {
			w.checkpoints[checkpoint.Controller] = checkpoint
		}
	}
	for _, record := range change.Keys {
		name := record.Controller + " " + keyText(record.Key)
		if w.planted == forgetfulHeld {
			record.Attempts = 0
		}
		if record.Blank() {
			delete(w.heldKeys, name)
		} else {
			w.heldKeys[name] = record
		}
	}
}

func (w *world) wipeHeld() {
	clear(w.heldKeys)
	clear(w.heldControllers)
	clear(w.checkpoints)
}

// settle carries out the core's actions until it has none.
func (w *world) settle() {
	for {
		actions := w.core.Ready()
		for _, delivery := range actions.Deliveries {
			w.send(delivery)
		}
		w.probe()
		rosterStored := w.takeRoster()
		w.scans, w.replays = append(w.scans, actions.Scans...), append(w.replays, actions.Replays...)
		if !w.lossy {
			w.answerScans()
		}
		if len(actions.Deliveries)+len(actions.Scans)+len(actions.Replays) == 0 && !rosterStored {
			return
		}
	}
}

func (w *world) send(delivery *core.Delivery) {
	if w.onGrant != nil {
		for _, task := range delivery.Grants.Tasks {
			w.onGrant(w.worker(delivery.Worker), task)
		}
	}
	switch {
	case w.lossy:
		w.transit = append(w.transit, delivery)
	case !w.worker(delivery.Worker).connected():
		w.core.Undelivered(delivery.Grants.Tasks[0].Token)
	case !w.worker(delivery.Worker).silent:
		w.deliver(delivery)
	}
}

func (w *world) answerScans() {
	for _, scan := range w.scans {
		w.core.Scanned(scan.ID, w.watcher.page(scan.Request))
	}
	for _, replay := range w.replays {
		w.core.Replayed(replay.ID, w.watcher.replay(replay.Request))
	}
	w.scans, w.replays = nil, nil
}

// pass lets time go by, with the watcher and every worker that is not silent doing their part.
func (w *world) pass(d time.Duration, eachStep func()) {
	for end := w.now.Add(d); w.now.Before(end); {
		w.now = w.now.Add(step)
		w.core.SetTime(w.now)
		w.runDeposed()
		w.expireLeases()
		w.storeRoster()
		if w.now.Sub(start)%heartbeatEvery == 0 {
			w.pulse()
			w.greet()
		}
		w.answerScans()
		w.settle()
		eachStep()
	}
}

func (w *world) explain(key string) []protocol.KeyRecord {
	return w.core.Explain(protocol.Explain{Group: "example.com", Resource: "sites", Key: keyOf(key)}).Keys
}
