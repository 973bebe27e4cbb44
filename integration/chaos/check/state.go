package check

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/crdbus/crdbus/integration/chaos/history"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	failing = history.Widgets + "/" + history.FailingKey
	alarm   = history.Alarm + "/" + history.AlarmKey
)

func isBroken(widget history.Widget) bool {
	return widget.Name == history.FailingKey || widget.Name == history.HangingKey
}

// sameEndState requires the one state that the specs allow, whatever led to them.
func sameEndState(r record) error {
	for _, widget := range r.last.Widgets {
		if err := converged(r.last, widget); err != nil && !isBroken(widget) {
			return err
		}
	}
	for _, bundle := range r.last.Bundles {
		if want := bundle.Spec; bundle != (history.Bundle{Name: bundle.Name, Spec: want, Status: want, Annotation: want, Child: want}) {
			return fmt.Errorf("a bundle is %+v", bundle)
		}
	}
	for name, gadget := range r.last.Gadgets {
		if gadget.Status != gadget.Spec {
			return fmt.Errorf("gadget %s has %+v", name, gadget)
		}
	}
	for name, value := range r.last.Deferred {
		if got := r.last.Gadgets[name].Spec; r.last.Gadgets != nil && got != value {
			return fmt.Errorf("deferred gadget %s has value %q, not %q", name, got, value)
		}
	}
	return nil
}

func converged(at *history.Checkpoint, widget history.Widget) error {
	want := history.Status{Value: widget.Spec.Value}
	if widget.Spec.UsesSecret {
		want.SecretValue = at.SecretValue
	}
	switch {
	case widget.Deleting:
		return fmt.Errorf("widget %s keeps its finalizer", widget.Name)
	case widget.Status != want:
		return fmt.Errorf("widget %s has status %+v, not %+v", widget.Name, widget.Status, want)
	case len(widget.Children) != 1 || widget.Children[0].Value != want.Value:
		return fmt.Errorf("widget %s with value %s has children %+v", widget.Name, want.Value, widget.Children)
	case widget.Spec.HasGadget && at.Gadgets != nil && at.Gadgets[widget.Name].Spec != want.Value:
		return fmt.Errorf("widget %s with value %s has gadget %+v", widget.Name, want.Value, at.Gadgets[widget.Name])
	}
	return nil
}

func noCrash(r record) error {
	for i := range r.events {
		if r.events[i].Type == history.Crashed {
			return errors.New(r.events[i].Detail)
		}
	}
	return nil
}

func noLostWakeUp(r record) error {
	type sighting struct{ controller, key, value string }
	missing := map[sighting]bool{}
	for _, widget := range r.last.Widgets {
		missing[sighting{history.Observer, widget.Name, widget.Spec.Value}] = true
		if r.last.Gadgets != nil {
			missing[sighting{history.Gated, widget.Name, widget.Spec.Value}] = true
		}
	}
	for _, ticket := range r.last.Tickets {
		missing[sighting{history.Tickets, ticket, ""}], missing[sighting{history.RoutedTickets, ticket, ""}] = true, true
	}
	for i := len(r.events) - 1; i >= 0 && len(missing) > 0; i-- {
		if event := &r.events[i]; event.Type == history.Read && len(event.Objects) == 1 {
			delete(missing, sighting{event.Run.Controller, event.Run.Key, event.Objects[0].Value})
		}
	}
	for lost := range missing {
		return fmt.Errorf("%s never saw value %q of %s (%d missing in all)", lost.controller, lost.value, lost.key, len(missing))
	}
	return nil
}

// LosesHeld reports whether timers and attempts may start over after a fault.
func LosesHeld(fault history.Fault) bool {
	return fault == history.NATSWiped || fault == history.NATSDiskFull
}

func timersSurvive(r record) error {
	if slices.ContainsFunc(r.lastRound().events, func(e history.Event) bool {
		return e.Type == history.Began && e.Run.Controller == history.Alarm && e.At > r.last.HealedAt
	}) {
		return nil
	}
	return errors.New("the alarm has not rung since the faults ended")
}

func attemptsSurvive(r record) error {
	if len(r.rounds) < 2 || slices.ContainsFunc(r.lastRound().events, func(e history.Event) bool { return LosesHeld(e.Fault) }) {
		return nil
	}
	stored := r.rounds[len(r.rounds)-2].checkpoint.Held[failing]
	if now, asked := r.last.Waits[failing]; asked && now.Attempts < stored {
		return fmt.Errorf("%s had %d attempts stored, and now has %d", failing, stored, now.Attempts)
	}
	return nil
}

// busRebuilt goes with sameEndState, which shows that no desired state was lost.
func busRebuilt(r record) error {
	for _, stream := range []string{bus.StreamEvents, bus.StreamKinds, bus.StreamHeld} {
		if !slices.Contains(r.last.Streams, stream) {
			return fmt.Errorf("stream %s is missing", stream)
		}
	}
	waiting := []string{failing, alarm}
	for _, key := range append(waiting, parkedKeys(r.last)...) {
		if _, held := r.last.Held[key]; !held {
			return fmt.Errorf("%s waits, and is not in %s", key, bus.StreamHeld)
		}
	}
	return nil
}

func parkedKeys(at *history.Checkpoint) (keys []string) {
	for _, widget := range at.Widgets {
		if widget.Spec.HasGadget && at.Gadgets == nil {
			keys = append(keys, history.Widgets+"/"+widget.Name)
		}
	}
	return keys
}

func faultsStayLocal(r record) error {
	if len(r.hangingRuns()) == 0 || r.last.Waits[failing].Attempts == 0 {
		return errors.New("the hanging key is not running, or the failing key is not failing")
	}
	for _, widget := range r.last.Widgets {
		if widget.Name == history.BystanderKey {
			return converged(r.last, widget)
		}
	}
	return errors.New("the bystander is missing")
}

func waitsHaveReasons(r record) error {
	want := map[string]history.Wait{
		history.Stranded: {State: string(protocol.ControllerWaiting), Reason: "phantoms." + history.Group},
		failing:          {State: string(protocol.KeyRetrying)},
		alarm:            {State: string(protocol.KeyTimed)},
	}
	if r.last.Gadgets == nil {
		want[history.Gated] = history.Wait{State: string(protocol.ControllerWaiting), Reason: "gadgets." + history.Group}
		for name := range r.last.Deferred {
			want["deferred/"+name] = history.Wait{State: "Waiting"}
		}
	}
	for _, key := range parkedKeys(r.last) {
		want[key] = history.Wait{State: string(protocol.KeyParked), Reason: history.KindGadget}
	}
	for subject, wait := range want {
		if got := r.last.Waits[subject]; got.State != wait.State || got.Reason == "" || !strings.Contains(got.Reason, wait.Reason) {
			return fmt.Errorf("%s shows as %+v, not %+v", subject, got, wait)
		}
	}
	return nil
}

func noLeak(r record) error {
	for _, place := range []history.Place{history.BusTraffic, history.BusStore, history.Logs, history.Traces, history.Statuses} {
		found := r.last.Searches[place]
		if found.Leak != "" {
			return fmt.Errorf("the %s has %q", place, found.Leak)
		}
		if found.Bytes == 0 {
			return fmt.Errorf("none of the %s was searched", place)
		}
	}
	return nil
}
