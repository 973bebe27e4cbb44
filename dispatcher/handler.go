package dispatcher

import (
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/crdbus/crdbus/internal/controllerstatus"
	"github.com/crdbus/crdbus/internal/election"
	"github.com/crdbus/crdbus/internal/protocol"
)

// handler passes each message from the bus to the core. It runs in the leader's loop.
type handler struct {
	term    *election.Term
	state   *sharedCore
	watcher *watcherRequests
	status  *controllerstatus.Writer
}

func (h *handler) Leading() bool { return h.term.Valid() }

func (h *handler) Event(event protocol.Event)           { h.state.now().Event(event) }
func (h *handler) KindChanged(event protocol.KindEvent) { h.state.now().KindChanged(event) }
func (h *handler) Undelivered(message protocol.Token)   { h.state.now().Undelivered(message) }

func (h *handler) Pulse(pulse protocol.Pulse) {
	h.watcher.hearPulse()
	h.state.now().Pulse(pulse)
}

func (h *handler) Heartbeat(heartbeat protocol.Heartbeat) protocol.HeartbeatReply {
	return h.state.now().Heartbeat(heartbeat)
}

func (h *handler) Report(reports protocol.Reports) protocol.Verdict {
	accepted := h.state.now().Reports(reports)
	if !accepted {
		return protocol.Verdict{Error: "the dispatcher has had no heartbeat from this worker"}
	}
	return protocol.Verdict{}
}

func (h *handler) Wake(wakes protocol.Wakes) protocol.Verdict { return h.state.now().Wake(wakes) }

func (h *handler) Status(protocol.None) protocol.Status { return h.state.now().Status() }

func (h *handler) Explain(question protocol.Explain) protocol.Explanation {
	return h.state.now().Explain(question)
}

// Forget retires a controller from the core and from the cluster. After a wipe of the bus, its object
// in the cluster may be all that is left of it.
func (h *handler) Forget(request protocol.Forget) protocol.Forgotten {
	answer := h.state.now().Forget(request.Controller)
	if answer.Running {
		return answer
	}
	object := h.status.Retire(request.Controller)
	if object == nil {
		return answer
	}
	if answer.Error != "" {
		answer = protocol.Forgotten{Kind: protocol.Kind{KindID: object.Status.ForKind()}}
	}
	answer.Finalizers = sets.List(sets.New(answer.Finalizers...).Insert(object.Status.Finalizers...))
	return answer
}
