package check

import (
	"slices"
	"strings"
	"testing"

	"github.com/crdbus/crdbus/integration/chaos/history"
	"github.com/crdbus/crdbus/internal/bus"
)

// story builds a history in which each event takes ten ticks, and its call began nine before.
type story struct{ events history.History }

func (s *story) add(event history.Event) *history.Event {
	event.At = history.Time(10 * (len(s.events) + 1))
	event.Since = event.At - 9
	s.events = append(s.events, event)
	return &s.events[len(s.events)-1]
}

// do records a step of a run, named "controller key id", or by its id alone for the first widget.
func (s *story) do(name string, typ history.Type, objects ...history.Object) *history.Event {
	words := strings.Fields(name)
	if len(words) == 1 {
		words = []string{history.Widgets, "one", name}
	}
	return s.add(history.Event{Type: typ, Run: history.Run{Host: history.Host{PID: 1}, Controller: words[0], Key: words[1], ID: name}, Objects: objects})
}

// leased starts a run and gives proof of its lease.
func (s *story) leased(name string) {
	s.do(name, history.Began)
	s.do(name, history.Admitted)
}

// confirmed records a step that the run is known to have taken under its lease.
func (s *story) confirmed(name string, typ history.Type, objects ...history.Object) {
	s.do(name, typ, objects...)
	s.do(name, history.Admitted)
}

func (s *story) fault(fault history.Fault) {
	s.add(history.Event{Type: history.FaultEnded, Fault: fault})
}

func (s *story) without(controller string, typ history.Type) {
	s.events = slices.DeleteFunc(s.events, func(e history.Event) bool { return e.Run.Controller == controller && e.Type == typ })
}

func widgetAt(version uint64) history.Object {
	return history.Object{Kind: history.KindWidget, Name: "one", Version: version}
}

func childBy(run string) history.Object {
	return history.Object{Kind: history.KindChild, Name: "child-" + run, Creator: run}
}

func goodCheckpoint() *history.Checkpoint {
	widget := func(name string, hasGadget bool) history.Widget {
		return history.Widget{
			Name: name, Spec: history.Spec{Value: "2", HasGadget: hasGadget}, Status: history.Status{Value: "2"},
			Children: []history.Object{{Value: "2"}},
		}
	}
	searched := history.Found{Bytes: 1}
	return &history.Checkpoint{
		Widgets:  []history.Widget{widget("one", true), widget(history.BystanderKey, false)},
		Deferred: map[string]string{"late": "3"},
		Bundles:  []history.Bundle{{Name: "one", Spec: "4", Status: "4", Annotation: "4", Child: "4"}},
		Waits: map[string]history.Wait{
			history.Stranded: {State: "Waiting", Reason: "phantoms." + history.Group},
			history.Gated:    {State: "Waiting", Reason: "gadgets." + history.Group},
			"deferred/late":  {State: "Waiting", Reason: "no such kind"},
			"widgets/one":    {State: "Parked", Reason: "Gadget"},
			failing:          {State: "Retrying", Reason: "it failed", Attempts: 9},
			alarm:            {State: "Timed", Reason: "soon"},
		},
		Held:      map[string]int{failing: 9, alarm: 0, "widgets/one": 0},
		Streams:   []string{bus.StreamEvents, bus.StreamKinds, bus.StreamHeld},
		Processes: []history.Process{{Name: "worker", PID: 1, Goroutines: 50, HeapGoal: 10 << 20}},
		Searches: map[history.Place]history.Found{
			history.BusTraffic: searched, history.BusStore: searched, history.Logs: searched, history.Traces: searched, history.Statuses: searched,
		},
	}
}

type change func(*story, *history.Checkpoint)

// judge applies a change to the last round of a good history.
func judge(change change) (history.History, error) {
	s, last := &story{}, goodCheckpoint()
	for range minSamples {
		s.add(history.Event{Type: history.Checked, Checkpoint: goodCheckpoint()})
	}
	s.leased("widgets hanging h")
	s.do("alarm alarm t", history.Began)
	for _, widget := range last.Widgets {
		s.do("observer "+widget.Name+" o", history.Read, history.Object{Value: "2"})
	}
	change(s, last)
	s.add(history.Event{Type: history.Checked, Checkpoint: last})
	return s.events, Run(s.events, Converged, AtRest, Always)
}

func grown(grow func(*history.Process)) change {
	return func(s *story, at *history.Checkpoint) {
		grow(&at.Processes[0])
		s.events[minSamples-1].Checkpoint.Processes = at.Processes
	}
}

// grownOverEdits lets a replica's heap goal grow by some bytes over 1,000 edits.
func grownOverEdits(replica string, bytes int) change {
	return func(s *story, at *history.Checkpoint) {
		grown(func(p *history.Process) { p.HeapGoal += bytes })(s, at)
		at.Processes[0].Name = replica
		for i := range minSamples {
			s.events[i].Checkpoint.Processes[0].Name = replica
		}
		s.events = slices.Insert(s.events, 2, slices.Repeat(history.History{{Type: history.Edited}}, 1000)...)
	}
}

var badHistories = []struct {
	promise, name string
	change        change
}{
	{"P1 order", "a stale status", func(_ *story, at *history.Checkpoint) { at.Widgets[0].Status.Value = "1" }},
	{"P1 order", "a missing child", func(_ *story, at *history.Checkpoint) { at.Widgets[0].Children = nil }},
	{"P1 order", "a stranded finalizer", func(_ *story, at *history.Checkpoint) { at.Widgets[0].Deleting = true }},
	{"P1 order", "a late kind's child is not made", func(_ *story, at *history.Checkpoint) {
		at.Gadgets = map[string]history.Gadget{"late": {Spec: "3", Status: "3"}}
	}},
	{"P1 order", "a deferred object is not made", func(_ *story, at *history.Checkpoint) {
		at.Gadgets = map[string]history.Gadget{"one": {Spec: "2", Status: "2"}}
	}},
	{"P1 order", "a hook's child is stale", func(_ *story, at *history.Checkpoint) { at.Bundles[0].Child = "3" }},
	{"P1 order", "a hook's finalizer stays", func(_ *story, at *history.Checkpoint) { at.Bundles[0].Deleting = true }},
	{"P1 no restart", "a crash", func(s *story, _ *history.Checkpoint) { s.add(history.Event{Type: history.Crashed}) }},
	{"P2 no lost wake-up", "a new ticket is never seen", func(_ *story, at *history.Checkpoint) { at.Tickets = []string{"new"} }},
	{"P2 no lost wake-up", "only an older value is seen", func(s *story, _ *history.Checkpoint) {
		s.without(history.Observer, history.Read)
		s.do("observer one o", history.Read, history.Object{Value: "1"})
	}},
	{"P3 no write", "a former holder writes", func(s *story, _ *history.Checkpoint) {
		s.leased("a")
		s.leased("b")
		s.do("a", history.Admitted)
	}},
	{"P3 a lost lease", "a former holder goes on", func(s *story, _ *history.Checkpoint) { s.leased("widgets hanging i") }},
	{"P4 no stale", "a run misses its own write", func(s *story, _ *history.Checkpoint) {
		s.leased("a")
		s.do("a", history.Wrote, widgetAt(5))
		s.do("a", history.Read, widgetAt(4))
	}},
	{"P4 no stale", "a run misses the previous run's write", func(s *story, _ *history.Checkpoint) {
		s.fault(history.EtcdRestored)
		s.leased("a")
		s.confirmed("a", history.Wrote, widgetAt(5))
		s.leased("b")
		s.confirmed("b", history.Read, widgetAt(4))
	}},
	{"P4 no duplicate", "two runs create a child each", func(s *story, _ *history.Checkpoint) {
		for _, run := range []string{"a", "b"} {
			s.leased(run)
			s.confirmed(run, history.Wrote, childBy(run))
		}
		s.do("c", history.Read, childBy("a"), childBy("b"))
	}},
	{"P5 timers", "the alarm stops", func(s *story, _ *history.Checkpoint) { s.without(history.Alarm, history.Began) }},
	{"P5 attempts", "attempts start over", func(_ *story, at *history.Checkpoint) {
		at.Waits[failing] = history.Wait{State: "Retrying", Reason: "it failed", Attempts: 2}
	}},
	{"P6", "a stream stays missing", func(_ *story, at *history.Checkpoint) { at.Streams = at.Streams[1:] }},
	{"P6", "a parked key is not stored again", func(_ *story, at *history.Checkpoint) { delete(at.Held, "widgets/one") }},
	{"P7", "a healthy key stalls", func(_ *story, at *history.Checkpoint) { at.Widgets[1].Spec.Value = "3" }},
	{"P8", "a leak", func(_ *story, at *history.Checkpoint) {
		at.Searches[history.Traces] = history.Found{Bytes: 9, Leak: "x"}
	}},
	{"P8", "a place is not searched", func(_ *story, at *history.Checkpoint) { delete(at.Searches, history.BusTraffic) }},
	{"P9", "a parked key shows as idle", func(_ *story, at *history.Checkpoint) { at.Waits["widgets/one"] = history.Wait{State: "Idle"} }},
	{"P9", "a controller names no kind", func(_ *story, at *history.Checkpoint) { at.Waits[history.Gated] = history.Wait{State: "Waiting"} }},
	{"goroutines", "goroutines grow", grown(func(p *history.Process) { p.Goroutines += 20 })},
	{"goroutines", "a watcher's heap outgrows its history", grownOverEdits("watcher-1", 12<<20)},
	{"goroutines", "a dispatcher's heap grows with the edits", grownOverEdits("dispatcher-1", 10<<20)},
	{"goroutines", "the heap grows", grown(func(p *history.Process) { p.HeapGoal *= 2 })},
}

func TestEachCheckerRejectsABadHistory(t *testing.T) {
	untested := slices.Concat(Converged, AtRest, Always)
	for _, bad := range badHistories {
		if _, err := judge(bad.change); err == nil || !strings.Contains(err.Error(), bad.promise) {
			t.Errorf("%s: want %s broken, got %v", bad.name, bad.promise, err)
		}
		untested = slices.DeleteFunc(untested, func(c Checker) bool { return strings.HasPrefix(c.Promise, bad.promise) })
	}
	for _, bad := range uncalmHistories {
		if err := bad.judge(); err == nil || !strings.Contains(err.Error(), bad.promise) {
			t.Errorf("%s: want %s broken, got %v", bad.name, bad.promise, err)
		}
		untested = slices.DeleteFunc(untested, func(c Checker) bool { return strings.HasPrefix(c.Promise, bad.promise) })
	}
	for _, checker := range untested {
		t.Errorf("no bad history for %s", checker.Promise)
	}
}

func TestWhatThePromisesAllowPasses(t *testing.T) {
	for name, change := range map[string]change{
		"nothing goes wrong": func(*story, *history.Checkpoint) {},
		"a write is frozen on its way out": func(s *story, _ *history.Checkpoint) {
			s.leased("a")
			calledAt := s.do("a", history.Read).At
			s.leased("b")
			s.do("a", history.Admitted).Since = calledAt
		},
		"a run is frozen before it begins": func(s *story, _ *history.Checkpoint) {
			s.leased("b")
			s.confirmed("b", history.Wrote, widgetAt(5))
			s.do("a", history.Began)
			s.do("a", history.Read, widgetAt(4))
			s.do("b", history.Admitted)
		},
		"etcd goes back": func(s *story, _ *history.Checkpoint) {
			s.leased("a")
			s.confirmed("a", history.Wrote, widgetAt(5))
			s.fault(history.EtcdRestored)
			s.confirmed("a", history.Read, widgetAt(4))
		},
		"attempts start over after a wipe": func(s *story, at *history.Checkpoint) {
			s.fault(history.NATSWiped)
			at.Waits[failing] = history.Wait{State: "Retrying", Reason: "it failed", Attempts: 2}
		},
		"a watcher's history grows": grownOverEdits("watcher-1", 10<<20),
		"one sample is high":        func(_ *story, at *history.Checkpoint) { at.Processes[0].Goroutines *= 2 },
	} {
		if _, err := judge(change); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestAChildFromARequestAlreadySentIsCountedApart(t *testing.T) {
	events, err := judge(func(s *story, _ *history.Checkpoint) {
		s.leased("a")
		s.leased("b")
		s.confirmed("b", history.Wrote, childBy("b"))
		s.do("a", history.Wrote, childBy("a"))
		s.do("b", history.Read, childBy("a"), childBy("b"))
		s.do("b", history.Read, childBy("b"), childBy("a"))
	})
	if totals := Count(events); err != nil || totals.ExcusedDuplicates != 1 || totals.Overtaken != 1 {
		t.Errorf("got %+v and %v", totals, err)
	}
}
