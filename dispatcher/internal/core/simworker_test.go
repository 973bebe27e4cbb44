package core_test

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/crdbus/crdbus/dispatcher/internal/core"
	"github.com/crdbus/crdbus/internal/leaseholder"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/routing"
)

// targetLabel holds the key that the handler of a Watches source maps an object to.
const targetLabel = "target"

// simWorker runs one controller. It holds its leases by the same rules as a real worker.
type simWorker struct {
	id          string
	spec        protocol.Controller
	declaration uint64
	leases      leaseholder.Table
	runs        []*run
	// A silent worker sends and receives nothing, as in a pause. A dead one has no subscription either, nor
	// has one that is cut off, which goes on running. A stranded one reaches only the deposed leader.
	silent, dead, cutOff, stranded bool
	// A stopped worker reports a problem that keeps it from taking keys.
	stopped bool
	// reconnected makes the next heartbeat disown the grants that it does not list.
	reconnected bool
	// heardAt is when a dispatcher last got its heartbeat.
	heardAt time.Time
}

// run is one task, as its worker lived it.
type run struct {
	protocol.Task
	worker string
	lease  *leaseholder.Lease
	// began is zero until the lease is first in force. saw is every object at that time, by kind and key.
	began time.Time
	saw   map[string]map[string]protocol.Object
	// ended is when it returned. If it hangs, it does not return when it is cancelled.
	ended time.Time
	hangs bool
	// version is the cluster's at that time.
	version uint64
	// pending says that the last reply neither renewed nor refused the lease.
	pending bool
	// writable are the times in which the worker would have let it write.
	writable  []span
	report    *protocol.Report
	succeeded bool
}

type span struct{ from, to time.Time }

func (s *simWorker) connected() bool { return !s.dead && !s.cutOff && !s.stranded }

func (w *world) addWorker(id string, spec protocol.Controller) *simWorker {
	worker := &simWorker{id: id}
	w.workers = append(w.workers, worker)
	w.declare(worker, spec)
	return worker
}

func (w *world) declare(worker *simWorker, spec protocol.Controller) {
	spec.Lease, spec.MinBackoff, spec.MaxBackoff = lease, time.Second, time.Minute
	spec.Digest += fmt.Sprint(spec.Sources, spec.Claim, spec.Namespaces)
	spec.DeclaredAt = w.now.Add(time.Duration(len(w.workers))) // Workers that start in one step are still in order.
	worker.spec = spec
	worker.declaration++
	w.heartbeat(worker, false)
}

func (w *world) worker(id string) *simWorker {
	return w.workers[slices.IndexFunc(w.workers, func(worker *simWorker) bool { return worker.id == id })]
}

// greet has every worker that is not silent send a heartbeat and its reports.
func (w *world) greet() {
	for _, worker := range w.workers {
		if !worker.silent {
			w.heartbeat(worker, false)
			w.sendReports(worker, false)
		}
	}
}

func (w *world) heartbeat(worker *simWorker, replyLost bool) {
	declared := worker.spec
	if w.planted == undeclaredClaim && len(worker.spec.Claim.Values) == 1 && worker.spec.Name == "red" {
		declared.Claim = &protocol.Claim{Path: claimPath, Values: []string{"red", "green"}}
	}
	heartbeat := protocol.Heartbeat{
		Worker: worker.id, Protocol: protocol.Revision, Declaration: worker.declaration, Declares: true, Controllers: []protocol.Controller{declared},
		Offers: map[string]protocol.KindID{worker.spec.Name: {Resource: "any"}}, DisownsUnlisted: worker.reconnected,
	}
	if worker.stopped {
		heartbeat.Offers = nil
		heartbeat.Problems = map[string][]protocol.Problem{worker.spec.Name: {{Effect: protocol.ProblemStops}}}
	}
	worker.reconnected = false
	worker.leases.Send(&heartbeat, w.now)
	slices.SortFunc(heartbeat.Leases, func(a, b protocol.HeldLease) int { return a.Token.Compare(b.Token) })
	reply, err := w.carry(worker, heartbeat)
	switch {
	case err != nil:
		worker.leases.Unanswered(err)
		return
	case replyLost || !worker.leases.Answered(heartbeat, reply, w.now):
		return
	case reply.Epoch != heartbeat.Epoch:
		w.heartbeat(worker, false)
		return
	}
	for _, r := range worker.runs {
		pending := slices.Contains(reply.Pending, r.Token)
		switch {
		case r.Route != nil || r.lease.Err() != nil:
		case pending && !r.pending:
			w.say("%s waits to keep %s", worker.id, keyText(r.Key))
		case !pending && r.pending && r.report == nil:
			w.say("%s keeps %s", worker.id, keyText(r.Key))
		}
		r.pending = pending
		w.proceed(r)
	}
}

// leave stops a worker in good order.
func (w *world) leave(worker *simWorker) {
	w.dropRuns(worker)
	heartbeat := protocol.Heartbeat{Worker: worker.id, Protocol: protocol.Revision, Leaving: true}
	worker.leases.Send(&heartbeat, w.now)
	_, _ = w.carry(worker, heartbeat) // It leaves whether or not anybody hears.
	worker.silent, worker.dead, worker.heardAt = true, true, time.Time{}
}

// dropRuns makes a worker forget its tasks without a report.
func (w *world) dropRuns(worker *simWorker) {
	for _, r := range worker.runs {
		r.end(w.now)
		worker.leases.Release(r.Token)
	}
	worker.runs = nil
}

func (w *world) deliver(delivery *core.Delivery) {
	worker := w.worker(delivery.Worker)
	for _, task := range delivery.Grants.Tasks {
		r := &run{Task: task, worker: worker.id}
		grant := leaseholder.Grant{Lease: task.Lease, Heartbeat: delivery.Grants.Heartbeat, Length: lease, Cancel: func(error) { w.cancel(r) }}
		if w.planted == slowWorkerClock {
			grant.Length *= 2
		}
		if w.planted == fickleWorker {
			worker.leases.AcceptEpoch(task.Token.Epoch, w.now.Add(time.Hour))
		}
		r.lease = worker.leases.Accept(grant, w.now)
		if r.lease == nil {
			continue
		}
		worker.runs = append(worker.runs, r)
		w.proceed(r)
		if task.Route == nil {
			w.runs = append(w.runs, r)
			w.say("%s gets %s%s", worker.id, keyText(task.Key), notesOn(task))
		} else if !w.lossy && !r.began.IsZero() {
			w.finish(r, w.route(worker, task.Route))
			w.sendReports(worker, false)
		}
	}
}

func notesOn(task protocol.Task) (notes string) {
	if task.Attempts > 0 {
		notes += fmt.Sprintf(", attempt %d", task.Attempts+1)
	}
	if task.Deleting {
		notes += ", deleting"
	}
	if task.Fence.Count > 0 {
		notes += ", fenced"
	}
	return notes
}

// proceed starts a task, or lets it go on writing, if its lease is in force.
func (w *world) proceed(r *run) {
	if r.report != nil || r.lease.State(w.now) != leaseholder.InForce {
		return
	}
	if r.began.IsZero() {
		r.began, r.saw = w.now, map[string]map[string]protocol.Object{}
		r.version = w.watcher.version + 1
		for name, kind := range w.watcher.kinds {
			r.saw[name] = maps.Clone(kind.objects)
		}
	}
	r.writable = append(r.writable, span{w.now, r.lease.Deadline()})
}

// cancel ends a task whose lease is lost.
func (w *world) cancel(r *run) {
	if r.Route == nil {
		w.say("%s loses %s", r.worker, keyText(r.Key))
	}
	switch {
	case r.report != nil:
	case r.hangs:
		r.stopWriting(w.now)
	case r.began.IsZero():
		w.finish(r, protocol.Report{Outcome: protocol.Returned})
	default:
		w.finish(r, protocol.Report{Outcome: protocol.Failed, Error: "cancelled"})
	}
}

func (r *run) stopWriting(now time.Time) {
	for i := range r.writable {
		if r.writable[i].to.After(now) {
			r.writable[i].to = now
		}
	}
}

func (r *run) underWay() bool { return !r.began.IsZero() && r.report == nil }

func (w *world) finish(r *run, report protocol.Report) {
	report.Lease = r.Lease
	if w.onFinish != nil && r.Route == nil {
		w.onFinish(r, &report)
	}
	r.report, r.succeeded = &report, report.Outcome == protocol.Done
	r.end(w.now)
	w.worker(r.worker).leases.End(r.Token)
}

func (r *run) end(now time.Time) {
	r.stopWriting(now)
	if r.ended.IsZero() {
		r.ended = now
	}
}

func (w *world) sendReports(worker *simWorker, replyLost bool) {
	reports := protocol.Reports{Worker: worker.id}
	for _, r := range worker.runs {
		if r.report != nil {
			reports.Reports = append(reports.Reports, *r.report)
		}
	}
	if len(reports.Reports) == 0 || !w.carryReports(worker, reports) || replyLost {
		return
	}
	for _, report := range reports.Reports {
		worker.leases.Release(report.Token)
	}
	worker.runs = slices.DeleteFunc(worker.runs, func(r *run) bool { return r.report != nil })
}

// route does a routing task, with predicates that pass everything.
func (w *world) route(worker *simWorker, task *protocol.RoutingTask) protocol.Report {
	source := worker.spec.Sources[task.Source]
	rules := routing.Rules{Namespaces: worker.spec.Namespaces, Claim: worker.spec.Claim, Finalizers: task.Finalizers}
	rules.Kind.Group, rules.Kind.Kind = "example.com", worker.spec.Sources[0].Ref.Kind
	routed := &protocol.Routed{Presented: true}
	present := func(change routing.Change, cause protocol.Wake) {
		routed.Wakes = rules.AppendWakes(routed.Wakes, source.Role, change, cause)
		if target, ok := change.Object.Labels[targetLabel]; ok && source.Role == protocol.Watches {
			cause.Key = keyOf(target)
			routed.Wakes = append(routed.Wakes, cause)
		}
	}
	history := w.watcher.replay(protocol.HistoryRequest{
		Watch: task.Watch, AfterSequence: task.AfterSequence, AfterVersion: task.AfterVersion, AfterChecksum: task.AfterChecksum,
	})
	switch {
	case history == nil || (task.Scan && w.watcher.watched(task.Watch) == nil):
		return protocol.Report{Outcome: protocol.Failed}
	case task.Scan:
		page := w.watcher.page(protocol.KeysRequest{Watch: task.Watch, After: task.AfterKey})
		routed.NextKey = page.Next
		for i := range page.Objects {
			present(routing.Change{Object: &page.Objects[i]}, protocol.Wake{Resync: true})
		}
	default:
		w.shareOf(history, task.Share)
		routed.Through, routed.Version, routed.Checksum = history.Sequence, history.Version, history.Checksum
		routed.Expired, routed.DeletionsMissed = history.Expired, history.DeletionsMissed
		for _, event := range history.Events {
			if w.onRoute != nil {
				w.onRoute(worker, task, event)
			}
			present(routing.Change{Object: &event.Object, Old: event.Old, Gone: event.Type == protocol.Deleted}, protocol.Wake{})
		}
	}
	return protocol.Report{Routed: routed}
}
