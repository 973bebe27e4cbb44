package check

import (
	"fmt"
	"maps"
	"slices"

	"github.com/crdbus/crdbus/integration/chaos/history"
)

// noLostDeletion requires that each controller of tickets has found every deleted one gone.
func noLostDeletion(r record) error {
	round := len(r.rounds) - 1
	if r.rounds[round].mayLoseDeletions() {
		return nil
	}
	type finding struct{ controller, ticket string }
	found := map[finding]bool{}
	for i := range r.events {
		if event := &r.events[i]; event.Type == history.Missed {
			found[finding{event.Run.Controller, event.Run.Key}] = true
		}
	}
	unseen := r.mayBeUnseenByAStandby(round)
	for _, ticket := range r.deletedTickets(round) {
		for _, controller := range []string{history.Tickets, history.RoutedTickets} {
			if !found[finding{controller, ticket}] && !unseen[ticket] {
				return fmt.Errorf("%s never found that %s is gone", controller, ticket)
			}
		}
	}
	return nil
}

// deletedTickets gives the tickets that went in a round. It leaves out any that came and went unseen.
func (r record) deletedTickets(round int) []string {
	deleted := map[string]bool{}
	if round > 0 {
		for _, name := range r.rounds[round-1].checkpoint.Tickets {
			deleted[name] = true
		}
	}
	for _, event := range r.rounds[round].events {
		if name := ticketReadIn(&event); name != "" {
			deleted[name] = true
		}
	}
	for _, name := range r.rounds[round].checkpoint.Tickets {
		delete(deleted, name)
	}
	return slices.Sorted(maps.Keys(deleted))
}

func ticketReadIn(event *history.Event) (name string) {
	if event.Type == history.Read && len(event.Objects) == 1 && event.Objects[0].Kind == history.KindTicket {
		return event.Objects[0].Name
	}
	return ""
}

// mayBeUnseenByAStandby has the round's new tickets that came while a watch expired, and around a fault of a
// watcher. One may have come and gone between two lists of the standby, which then knows of no deletion when it leads.
func (r record) mayBeUnseenByAStandby(round int) map[string]bool {
	unseen := map[string]bool{}
	if round > 0 {
		for _, name := range r.rounds[round-1].checkpoint.Tickets {
			unseen[name] = false
		}
	}
	for _, event := range r.rounds[round].events {
		name := ticketReadIn(&event)
		if _, known := unseen[name]; name != "" && !known {
			around := r.rounds[round].faults.felt(event.At, event.At+aftermath)
			unseen[name] = around.have(history.ExpiresWatches) &&
				slices.ContainsFunc(around, func(fault *history.Event) bool { return isWatcher(string(fault.Fault)) })
		}
	}
	return unseen
}

// mayLoseDeletions reports whether every record of a deletion may have been lost: the dispatcher's
// place in the events, or both the watchers' memory and the API server's.
func (r round) mayLoseDeletions() bool {
	restarted := map[string]bool{}
	for host := range stopsOf(r.events) {
		if isWatcher(host.Replica) {
			restarted[host.Replica] = true
		}
	}
	return r.mayForget() || (len(restarted) >= history.Watchers && r.faults.have(history.ExpiresWatches))
}

// countDeletions has a case for each deleted ticket.
func countDeletions(r record) (cases Cases) {
	for i, round := range r.rounds {
		all, unseen := round.mayLoseDeletions(), r.mayBeUnseenByAStandby(i)
		for _, ticket := range r.deletedTickets(i) {
			cases.add(1, all || unseen[ticket])
		}
	}
	return cases
}
