package check

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/crdbus/crdbus/integration/chaos/history"
)

const (
	needlessCancellation = "P10 no needless cancellation"
	needlessReconcile    = "P10 no needless reconcile"
	unrested             = "P10 every key runs on the new build"
	lostDeletion         = "P2 no lost deletion"
	stepBack             = "P10 no step back"
)

// The effects of some faults.
const (
	pause          = history.Silences
	dispatcherKill = history.Silences | history.Deposes
	linkCut        = history.Silences | history.Disconnects
	busOutage      = linkCut | history.StopsBus | history.StopsStorage
)

var (
	v1, v2 = history.Release{Rollout: 1, Build: "v1"}, history.Release{Rollout: 2, Build: "v2"}
	v1Back = history.Release{Rollout: 3, Build: "v1"}

	worker1, worker2 = history.Host{PID: 1, Replica: "worker-1", Release: v1}, history.Host{PID: 2, Replica: "worker-2", Release: v1}
	updated          = history.Host{PID: 3, Replica: "worker-1", Release: v2}
	rolledBack       = history.Host{PID: 4, Replica: "worker-1", Release: v1Back}

	untouched = history.UntouchedName(0)
)

// timeline builds a history from events with times in seconds. It has one round, from 10 s to 100 s.
// Before that, the untouched key has run, and the ticket "old" exists.
type timeline struct {
	events history.History
	last   history.Checkpoint
}

func seconds(s float64) history.Time { return history.Time(s * float64(time.Second)) }

func (l *timeline) add(at float64, event history.Event) {
	event.At = seconds(at)
	l.events = append(l.events, event)
}

// run records a reconcile, which never ends if to is zero.
func (l *timeline) run(host history.Host, key string, from, to float64) history.Run {
	run := history.Run{Host: host, ID: fmt.Sprint(len(l.events)), Controller: history.Relics, Key: key}
	l.add(from, history.Event{Type: history.Began, Run: run})
	if to != 0 {
		l.add(to, history.Event{Type: history.Ended, Run: run})
	}
	return run
}

// cancelled records a reconcile on worker 1 that is cancelled.
func (l *timeline) cancelled(from, at, waitingSince float64) {
	l.add(at, history.Event{Type: history.Cancelled, Run: l.run(worker1, "long", from, at), Since: seconds(waitingSince)})
}

func (l *timeline) fault(effects history.Effects, worker string, from, to float64) {
	l.add(to, history.Event{Type: history.FaultEnded, Effects: effects, Worker: worker, Since: seconds(from)})
}

// cancellation and outage hold the arguments of a timeline's cancelled and fault.
type (
	cancellation struct{ began, waitingSince, at float64 }
	outage       struct {
		effects  history.Effects
		worker   string
		from, to float64
	}
)

// amid gives the change that records some faults, and the cancellation.
func (c cancellation) amid(outages ...outage) func(*timeline) {
	return func(l *timeline) {
		for _, o := range outages {
			l.fault(o.effects, o.worker, o.from, o.to)
		}
		l.cancelled(c.began, c.at, c.waitingSince)
	}
}

// restoreEtcd may be given a time before the round.
func (l *timeline) restoreEtcd(at float64) {
	l.add(at, history.Event{Type: history.FaultEnded, Fault: history.EtcdRestored, Effects: history.Forgets, Since: seconds(at - 1)})
}

func (l *timeline) stop(host history.Host, at float64) {
	l.add(at, history.Event{Type: history.Stopping, Run: history.Run{Host: host}})
}

// deleteOld deletes the ticket, and lets some controllers find it gone.
func (l *timeline) deleteOld(finders ...string) {
	l.last.Tickets = nil
	for _, controller := range finders {
		l.add(60, history.Event{Type: history.Missed, Run: history.Run{Controller: controller, Key: "old"}})
	}
}

// readTicket has a controller see a ticket that is gone by the end of the round.
func (l *timeline) readTicket(name string, at float64) {
	l.add(at, history.Event{Type: history.Read, Objects: []history.Object{{Kind: history.KindTicket, Name: name}}})
}

// expireBesidePausedWatcher records both faults, from 50 s to 52 s.
func (l *timeline) expireBesidePausedWatcher() {
	l.fault(history.ExpiresWatches, "", 50, 51)
	l.add(52, history.Event{Type: history.FaultEnded, Fault: "watcher-pause", Since: seconds(50)})
}

func (l *timeline) restartWatchers(count int) {
	for i := range count {
		l.stop(history.Host{Replica: fmt.Sprint("watcher-", i)}, 50)
	}
}

// rollOut starts an update, in which the untouched key runs on the new build.
func (l *timeline) rollOut() {
	l.last.Release = v2
	l.run(updated, untouched, 50, 50.1)
}

type calmCase struct {
	promise, name string
	change        func(*timeline)
}

func (c calmCase) history() history.History {
	l := &timeline{last: history.Checkpoint{Release: v1, Tickets: []string{"old"}}}
	l.run(worker1, untouched, 1, 1.1)
	l.add(10, history.Event{Type: history.Checked, Checkpoint: &history.Checkpoint{Release: v1, Tickets: []string{"old"}}})
	c.change(l)
	l.add(100, history.Event{Type: history.Checked, Checkpoint: &l.last})
	slices.SortStableFunc(l.events, func(a, b history.Event) int { return cmp.Compare(a.At, b.At) })
	return l.events
}

// judge runs only the checkers of calm, since a timeline has nothing that the others need.
func (c calmCase) judge() error {
	return Run(c.history(), slices.DeleteFunc(slices.Concat(Converged, AtRest, Always), func(checker Checker) bool {
		return !strings.HasPrefix(checker.Promise, "P10") && checker.Promise != lostDeletion
	}))
}

var uncalmHistories = []calmCase{
	{needlessCancellation, "there is no fault", cancellation{began: 40, at: 50}.amid()},
	{needlessCancellation, "a young run's worker pauses for 8 s", cancellation{began: 49, at: 58}.amid(outage{pause, "worker-1", 50, 58})},
	{needlessCancellation, "two pauses have a lull between them", cancellation{began: 30, at: 55}.amid(outage{pause, "", 40, 48}, outage{pause, "", 51, 59})},
	{needlessCancellation, "the API server is slow for long", cancellation{began: 30, at: 50}.amid(outage{history.Slows, "", 20, 60})},
	{needlessCancellation, "another worker is cut off", cancellation{began: 39, at: 50}.amid(outage{linkCut, "worker-2", 40, 60})},
	{needlessCancellation, "a long silence is well past", cancellation{began: 40, at: 50}.amid(outage{pause, "", 20, 36})},
	{needlessCancellation, "a mature run, and NATS is away for 10 s", cancellation{began: 34, at: 59}.amid(outage{busOutage, "", 50, 60})},
	{needlessCancellation, "a young run waits to write while NATS is away", cancellation{began: 49, waitingSince: 52, at: 55}.amid(outage{busOutage, "", 50, 60})},
	{needlessCancellation, "a paused worker's key starts elsewhere", func(l *timeline) {
		l.fault(pause, "worker-1", 50, 53)
		l.run(worker1, "long", 40, 70)
		l.run(worker2, "long", 52, 54)
	}},

	{needlessReconcile, "a dispatcher is killed", func(l *timeline) {
		l.fault(dispatcherKill, "", 50, 51)
		l.run(worker2, untouched, 52, 52.1)
	}},
	{needlessReconcile, "NATS restarts", func(l *timeline) {
		l.fault(busOutage, "", 50, 60)
		l.run(worker2, untouched, 61, 61.1)
	}},
	{needlessReconcile, "a rollout runs a key twice", func(l *timeline) {
		l.rollOut()
		l.fault(dispatcherKill, "", 55, 56)
		l.run(updated, untouched, 60, 60.1)
	}},
	{needlessReconcile, "a rollout runs a key on the old build first", func(l *timeline) {
		l.run(worker2, untouched, 49, 49.1)
		l.rollOut()
	}},
	{unrested, "a rollout leaves a key out", func(l *timeline) { l.last.Release = v2 }},
	{unrested, "a resync is still under way", func(l *timeline) {
		l.fault(history.Forgets, "", 90, 91)
		l.run(worker1, untouched, 99, 99.1)
	}},

	{lostDeletion, "one controller misses it", func(l *timeline) {
		l.fault(dispatcherKill, "", 50, 51)
		l.deleteOld(history.Tickets)
	}},
	{lostDeletion, "etcd was restored just before the round", func(l *timeline) {
		l.restoreEtcd(5)
		l.deleteOld()
	}},
	{lostDeletion, "a ticket comes and goes in one round", func(l *timeline) { l.readTicket("new", 20) }},
	{lostDeletion, "a new ticket comes as a watch expires, and no watcher fails", func(l *timeline) {
		l.fault(history.ExpiresWatches, "", 50, 51)
		l.readTicket("new", 50.5)
	}},
	{lostDeletion, "the standby has had time to see a new ticket", func(l *timeline) {
		l.expireBesidePausedWatcher()
		l.readTicket("new", 20)
		l.readTicket("new", 50.5)
	}},
	{lostDeletion, "the standby saw the ticket in an earlier round", func(l *timeline) {
		l.expireBesidePausedWatcher()
		l.readTicket("old", 50.5)
		l.deleteOld()
	}},
	{lostDeletion, "a watch expires, and one watcher lives on", func(l *timeline) {
		l.fault(history.ExpiresWatches, "", 50, 51)
		l.restartWatchers(history.Watchers - 1)
		l.deleteOld()
	}},
	{lostDeletion, "every watcher restarts, and no watch expires", func(l *timeline) {
		l.restartWatchers(history.Watchers)
		l.deleteOld()
	}},

	{stepBack, "the old build runs a key after the new", func(l *timeline) {
		l.rollOut()
		l.stop(worker1, 51)
		l.run(updated, "edited", 52, 53)
		l.run(worker2, "edited", 54, 55)
	}},
	{stepBack, "the new build only pauses", func(l *timeline) {
		l.rollOut()
		l.run(updated, "edited", 52, 53)
		l.fault(pause, "worker-1", 53, 61)
		l.run(worker2, "edited", 60, 61)
	}},
	{stepBack, "a rollback is undone", func(l *timeline) {
		l.run(rolledBack, "edited", 52, 53)
		l.run(updated, "edited", 54, 55)
	}},
}

func TestWhatCalmAllowsPasses(t *testing.T) {
	for name, change := range map[string]func(*timeline){
		"a long run rides out a pause": func(l *timeline) {
			l.fault(pause, "", 50, 58)
			l.run(worker1, "long", 40, 70)
			l.run(worker2, "long", 70.1, 71)
		},
		"a run is cancelled by a shutdown": func(l *timeline) {
			l.stop(worker1, 49)
			l.cancelled(20, 50, 0)
		},
		"a killed worker's key starts elsewhere": func(l *timeline) {
			l.run(worker1, "long", 20, 0)
			l.stop(worker1, 49)
			l.run(worker2, "long", 52, 53)
		},
		"a pause outlasts the patience": func(l *timeline) {
			l.fault(pause, "worker-1", 40, 56)
			l.cancelled(20, 56, 0)
			l.run(worker2, "long", 55, 57)
		},
		"two pauses have no lull between them":                       cancellation{began: 20, at: 55}.amid(outage{pause, "worker-1", 40, 48}, outage{pause, "", 48.5, 56}),
		"a young run is busy while NATS is away":                     cancellation{began: 49, at: 52}.amid(outage{busOutage, "", 50, 60}),
		"a young run waits to write, and only its worker is cut off": cancellation{began: 49, waitingSince: 52, at: 54}.amid(outage{linkCut, "worker-1", 50, 54}),
		"a rollout and a rollback run a key once each": func(l *timeline) {
			l.rollOut()
			l.run(rolledBack, untouched, 70, 70.1)
			l.last.Release = v1Back
		},
		"a dispatcher dies before it has stored a run": func(l *timeline) {
			l.rollOut()
			l.fault(dispatcherKill, "", 50.2, 51)
			l.run(updated, untouched, 52, 52.1)
		},
		"a dispatcher takes over while nothing can be read": func(l *timeline) {
			l.fault(busOutage, "", 50, 52)
			l.fault(dispatcherKill, "", 51, 52)
			l.run(worker1, untouched, 55, 55.1)
			l.deleteOld()
		},
		"etcd was restored": func(l *timeline) {
			l.restoreEtcd(50)
			l.run(worker1, untouched, 55, 55.1)
			l.deleteOld()
		},
		"both controllers find a ticket gone": func(l *timeline) { l.deleteOld(history.Tickets, history.RoutedTickets) },
		"nobody is left who saw a ticket": func(l *timeline) {
			l.restartWatchers(history.Watchers)
			l.fault(history.ExpiresWatches, "", 50, 51)
			l.deleteOld()
		},
		"the standby may never have seen a ticket": func(l *timeline) {
			l.expireBesidePausedWatcher()
			l.readTicket("new", 50.5)
		},
		"the old build stands in for a new one that has died": func(l *timeline) {
			l.rollOut()
			l.run(updated, "edited", 52, 53)
			l.stop(updated, 54)
			l.run(worker2, "edited", 57, 58)
		},
	} {
		if err := (calmCase{change: change}).judge(); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestTotalsTellJudgedCasesFromExcusedOnes(t *testing.T) {
	totals := Count(calmCase{change: func(l *timeline) {
		l.run(worker2, "long", 15, 85)
		l.fault(pause, "", 20, 24)
		l.fault(pause, "worker-1", 30, 32)
		l.fault(pause, "worker-2", 64, 80)
		l.deleteOld(history.Tickets, history.RoutedTickets)
		l.rollOut()
		l.run(updated, "edited", 52, 53)
		l.run(updated, "edited", 54, 55)
		l.stop(worker2, 90)
		l.run(updated, "edited", 91, 92)
	}}.history())
	got := []Cases{totals.Cancellations, totals.UntouchedKeys, totals.Deletions, totals.StepsBack}
	if want := []Cases{{Judged: 1, Excused: 1}, {Judged: 1}, {Judged: 1}, {Judged: 1}}; !slices.Equal(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
