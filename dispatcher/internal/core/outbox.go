package core

import (
	"slices"

	"github.com/crdbus/crdbus/dispatcher/internal/leases"
	"github.com/crdbus/crdbus/dispatcher/internal/queue"
	"github.com/crdbus/crdbus/internal/protocol"
)

// maxTasksPerMessage keeps a message of the longest keys under the bus's payload limit.
const maxTasksPerMessage = 256

// Actions is what the caller must do.
type Actions struct {
	Deliveries []*Delivery
	Scans      []Scan
	Replays    []Replay
	Demand     *protocol.Demand
	// Resyncs have begun, and are only to be logged.
	Resyncs []Resync
}

// Resync says why all of a controller's keys run again.
type Resync struct{ Controller, Reason string }

// Delivery is one message of grants: keys of Kind, or routing tasks if Kind is zero.
type Delivery struct {
	Worker string
	Kind   protocol.KindID
	Grants protocol.Grants
	// Waits tells how each key came to be granted, in the order of the tasks. Routing tasks have none.
	Waits []queue.Wait
}

// Scan asks for a page of keys. The answer, or the lack of one, must be passed to Scanned with the ID.
type Scan struct {
	ID      uint64
	Request protocol.KeysRequest
}

// Replay asks for missed changes. The answer, or the lack of one, must be passed to Replayed with the ID.
type Replay struct {
	ID      uint64
	Request protocol.HistoryRequest
}

// outbox collects the Actions of one call of Ready.
type outbox struct {
	actions Actions
	// pages names the controller that asked for each page of keys or of history which has yet to come.
	pages    map[uint64]string
	lastPage uint64
}

func (o *outbox) take() Actions {
	actions := o.actions
	o.actions = Actions{}
	return actions
}

func (o *outbox) askForPage(controller string, request protocol.KeysRequest) (id uint64) {
	o.lastPage++
	o.pages[o.lastPage] = controller
	o.actions.Scans = append(o.actions.Scans, Scan{ID: o.lastPage, Request: request})
	return o.lastPage
}

func (o *outbox) askForHistory(controller string, request protocol.HistoryRequest) (id uint64) {
	o.lastPage++
	o.pages[o.lastPage] = controller
	o.actions.Replays = append(o.actions.Replays, Replay{ID: o.lastPage, Request: request})
	return o.lastPage
}

// answered names the controller that asked for a page.
func (o *outbox) answered(id uint64) (controller string) {
	controller = o.pages[id]
	delete(o.pages, id)
	return controller
}

// deliveryTo gives a message to a worker that has room for another task.
func (o *outbox) deliveryTo(w *leases.Worker, kind protocol.KindID, catalog protocol.CatalogRevision) *Delivery {
	for _, d := range slices.Backward(o.actions.Deliveries) {
		if d.Worker == w.ID && d.Kind == kind && len(d.Grants.Tasks) < maxTasksPerMessage {
			return d
		}
	}
	d := &Delivery{Worker: w.ID, Kind: kind, Grants: protocol.Grants{Heartbeat: w.Heartbeat, Catalog: catalog}}
	o.actions.Deliveries = append(o.actions.Deliveries, d)
	return d
}

func (d *Delivery) add(l *leases.Lease, task protocol.Task) {
	task.Lease = l.Lease
	d.Grants.Tasks = append(d.Grants.Tasks, task)
	l.Message = d.Grants.Tasks[0].Token
}
