package core_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/dispatcher/internal/core"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	lease     = 2 * time.Second
	beatEvery = lease / 4
	step      = 50 * time.Millisecond
	claimPath = "spec.provider"
)

var start = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

// world plays the watcher, the workers and HELD around a core, on a clock of its own.
type world struct {
	now   time.Time
	core  *core.Core
	epoch uint64

	kinds             map[string]*simKind
	revision, watches uint64
	lastUID           int

	workers []*simWorker
	// With lossy set, grants stay in transit until the test delivers or drops them.
	lossy   bool
	transit []*core.Delivery

	heldKeys        map[string]protocol.KeyRecord
	heldControllers map[string]protocol.ControllerRecord

	runs []*run
	log  []string
}

type simKind struct {
	record   protocol.Kind
	sequence uint64
	objects  map[string]protocol.Object
}

type simWorker struct {
	reconnected bool
	id          string
	spec        protocol.Controller
	silent      bool
	dead        bool // it has no subscription either
	sequence    uint64
	sentAt      map[uint64]time.Time
	runs        []*run
}

// run is one reconcile, as its worker lived it.
type run struct {
	protocol.Task
	worker  string
	began   time.Time
	saw     protocol.Object
	pending bool
	// writable are the times in which the worker would have let it write.
	writable  []span
	report    *protocol.Report
	succeeded bool
}

type span struct{ from, to time.Time }

func newWorld() *world {
	w := &world{
		now: start, kinds: map[string]*simKind{}, revision: 1,
		heldKeys: map[string]protocol.KeyRecord{}, heldControllers: map[string]protocol.ControllerRecord{},
	}
	w.elect(protocol.Handover{})
	return w
}

func refTo(kind string) protocol.Ref {
	return protocol.Ref{Group: "example.com", Version: "v1", Kind: kind}
}

func (w *world) say(format string, args ...any) {
	w.log = append(w.log, fmt.Sprintf("%6.2fs ", w.now.Sub(start).Seconds())+fmt.Sprintf(format, args...))
}

func (w *world) pulse() protocol.Pulse {
	pulse := protocol.Pulse{Catalog: protocol.Position{Epoch: 1, Count: w.revision}, Sequences: map[uint64]uint64{}}
	for _, kind := range w.kinds {
		pulse.Sequences[kind.record.Watch] = kind.sequence
	}
	return pulse
}

// elect starts a new leader from what HELD has.
func (w *world) elect(handover protocol.Handover) {
	w.core = core.New(core.Term{Epoch: w.epoch + 1, Previous: w.epoch, Handover: handover}, w.now)
	w.epoch++
	catalog := protocol.Catalog{Pulse: w.pulse()}
	for _, kind := range w.kinds {
		catalog.Kinds = append(catalog.Kinds, kind.record)
	}
	w.core.Catalog(catalog)
	var stored protocol.Stored
	for _, name := range slices.Sorted(maps.Keys(w.heldControllers)) {
		stored.Controllers = append(stored.Controllers, w.heldControllers[name])
	}
	for _, name := range slices.Sorted(maps.Keys(w.heldKeys)) {
		stored.Keys = append(stored.Keys, w.heldKeys[name])
	}
	w.core.Restore(stored)
}

func (w *world) saveHeld() {
	change := w.core.TakeHeld(1 << 20)
	for _, name := range change.Forgotten {
		delete(w.heldControllers, name)
		maps.DeleteFunc(w.heldKeys, func(_ string, r protocol.KeyRecord) bool { return r.Controller == name })
	}
	for _, record := range change.Controllers {
		w.heldControllers[record.Name] = record
	}
	for _, record := range change.Keys {
		name := record.Controller + " " + record.Key.Name
		if w.heldKeys[name] = record; record.State == protocol.KeyIdle {
			delete(w.heldKeys, name)
		}
	}
}

func (w *world) setKind(name string, state protocol.State) {
	kind := w.kinds[name]
	if kind == nil {
		w.watches++
		kind = &simKind{objects: map[string]protocol.Object{}, record: protocol.Kind{
			KindID: protocol.KindID{Group: "example.com", Version: "v1", Resource: strings.ToLower(name) + "s"},
			Kind:   name, Watch: w.watches, Paths: []string{claimPath},
		}}
		w.kinds[name] = kind
	}
	if kind.record.State = state; state == protocol.Absent {
		for _, object := range slices.Sorted(maps.Keys(kind.objects)) {
			w.change(name, object, nil, false)
		}
		delete(w.kinds, name)
	}
	w.revision++
	w.core.KindChanged(protocol.KindEvent{Kind: kind.record, Epoch: 1, Revision: w.revision, Removed: state == protocol.Absent})
}

// change edits or creates an object, or deletes it if edit is nil.
func (w *world) change(kindName, name string, edit func(*protocol.Object), lost bool) {
	kind := w.kinds[kindName]
	object, exists := kind.objects[name]
	old := object
	kind.sequence++
	event := protocol.Event{Type: protocol.Modified, Epoch: 1, Watch: kind.record.Watch, Sequence: kind.sequence, Old: &old}
	if !exists {
		w.lastUID++
		object = protocol.Object{Key: protocol.Key{Name: name}, UID: types.UID(fmt.Sprint("uid", w.lastUID))}
		event.Type, event.Old = protocol.Added, nil
	}
	if edit == nil {
		event.Type = protocol.Deleted
		delete(kind.objects, name)
	} else {
		object.Generation++
		edit(&object)
		kind.objects[name] = object
	}
	if event.Object = object; !lost {
		w.core.Event(event)
	}
}

func (w *world) addWorker(id string, spec protocol.Controller) *simWorker {
	spec.Lease, spec.MinBackoff, spec.MaxBackoff = lease, time.Second, time.Minute
	spec.Digest += fmt.Sprint(spec.Sources, spec.Claim)
	worker := &simWorker{id: id, spec: spec, sentAt: map[uint64]time.Time{}}
	w.workers = append(w.workers, worker)
	w.beat(worker, false)
	return worker
}

func (w *world) beat(worker *simWorker, ackLost bool) {
	worker.sequence++
	worker.sentAt[worker.sequence] = w.now
	beat := protocol.Heartbeat{
		Worker: worker.id, Sequence: worker.sequence, Declaration: 1, Declares: true, Controllers: []protocol.Controller{worker.spec},
		Offers: map[string]protocol.KindID{worker.spec.Name: {Resource: "any"}},
	}
	if beat.DisownsUnlisted, worker.reconnected = worker.reconnected, false; beat.DisownsUnlisted {
		clear(worker.sentAt)
		worker.sentAt[worker.sequence] = w.now
	}
	for _, r := range worker.runs {
		beat.Leases = append(beat.Leases, r.Lease)
	}
	ack := w.core.Beat(beat)
	if ackLost {
		return
	}
	worker.runs = slices.DeleteFunc(worker.runs, func(r *run) bool {
		refused, pending := slices.Contains(ack.Refused, r.Token), slices.Contains(ack.Pending, r.Token)
		switch {
		case refused:
			w.say("%s loses %s", worker.id, r.Key)
			r.stopWriting(w.now)
		case pending && !r.pending:
			w.say("%s waits to keep %s", worker.id, r.Key)
		case !pending && r.report == nil:
			if r.writable = append(r.writable, span{w.now, w.now.Add(lease * 9 / 10)}); r.pending {
				w.say("%s keeps %s", worker.id, r.Key)
			}
		}
		r.pending = pending
		return refused
	})
}

func (r *run) stopWriting(now time.Time) {
	for i := range r.writable {
		if r.writable[i].to.After(now) {
			r.writable[i].to = now
		}
	}
}

func (w *world) worker(id string) *simWorker {
	return w.workers[slices.IndexFunc(w.workers, func(worker *simWorker) bool { return worker.id == id })]
}

func (w *world) deliver(delivery *core.Delivery) {
	worker := w.worker(delivery.Worker)
	for _, task := range delivery.Grants.Tasks {
		r := &run{Task: task, worker: worker.id, began: w.now}
		if kind := w.kinds[worker.spec.Sources[0].Ref.Kind]; kind != nil {
			r.saw = kind.objects[task.Key.Name]
		}
		r.writable = []span{{w.now, worker.sentAt[delivery.Grants.Heartbeat].Add(lease * 9 / 10)}}
		worker.runs, w.runs = append(worker.runs, r), append(w.runs, r)
		notes := ""
		if task.Attempts > 0 {
			notes += fmt.Sprintf(", attempt %d", task.Attempts+1)
		}
		if task.Deleting {
			notes += ", deleting"
		}
		if task.Fence.Count > 0 {
			notes += ", fenced"
		}
		w.say("%s gets %s%s", worker.id, task.Key, notes)
	}
}

func (w *world) finish(r *run, report protocol.Report) {
	report.Lease = r.Lease
	r.report, r.succeeded = &report, report.Outcome == protocol.Done
	r.stopWriting(w.now)
}

func (w *world) sendReports(worker *simWorker, ackLost bool) {
	reports := protocol.Reports{Worker: worker.id}
	for _, r := range worker.runs {
		if r.report != nil {
			reports.Reports = append(reports.Reports, *r.report)
		}
	}
	if len(reports.Reports) > 0 && w.core.Reports(reports) && !ackLost {
		worker.runs = slices.DeleteFunc(worker.runs, func(r *run) bool { return r.report != nil })
	}
}

// settle carries out the core's actions until it has none.
func (w *world) settle() {
	for {
		actions := w.core.Ready()
		for _, delivery := range actions.Deliveries {
			switch {
			case w.lossy:
				w.transit = append(w.transit, delivery)
			case w.worker(delivery.Worker).dead:
				w.core.Undelivered(delivery.Grants.Tasks[0].Token)
			case !w.worker(delivery.Worker).silent:
				w.deliver(delivery)
			}
		}
		for _, scan := range actions.Scans {
			w.core.Scanned(scan.ID, w.page(scan.Request))
		}
		if len(actions.Deliveries)+len(actions.Scans) == 0 {
			return
		}
	}
}

// page is small, so that scans take several.
func (w *world) page(request protocol.KeysRequest) protocol.KeysPage {
	for _, kind := range w.kinds {
		if kind.record.Watch != request.Watch.Count {
			continue
		}
		var page protocol.KeysPage
		for _, name := range slices.Sorted(maps.Keys(kind.objects)) {
			if len(page.Objects) == 2 {
				page.Next = page.Objects[1].Name
				break
			}
			if name > request.After {
				page.Objects = append(page.Objects, kind.objects[name])
			}
		}
		return page
	}
	return protocol.KeysPage{Refused: true}
}

// pass lets time go by, with the watcher and every worker that is not silent doing their part.
func (w *world) pass(d time.Duration, eachStep func()) {
	for end := w.now.Add(d); w.now.Before(end); {
		w.now = w.now.Add(step)
		w.core.SetTime(w.now)
		if w.now.Sub(start)%beatEvery == 0 {
			w.core.Pulse(w.pulse())
			w.greet()
		}
		w.settle()
		eachStep()
	}
}

func (w *world) greet() {
	for _, worker := range w.workers {
		if !worker.silent {
			w.beat(worker, false)
			w.sendReports(worker, false)
		}
	}
}
