package inspect

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/xlab/treeprint"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/metadata"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/controllerstatus"
	"github.com/crdbus/crdbus/internal/protocol"
)

// Explanation is the output of `crdbus why`.
type Explanation struct {
	Resource string `json:"resource"`
	protocol.Key
	// Notes are about the object or the bus as a whole.
	Notes       []string   `json:"notes,omitempty"`
	Controllers []Handling `json:"controllers"`
}

// Handling is what one controller is doing with an object.
type Handling struct {
	protocol.KeyRecord
	ControllerState protocol.ControllerState `json:"controllerState"`
	// WaitingFor lists the kinds that hold the object back.
	WaitingFor []protocol.Kind `json:"waitingFor,omitempty"`
	// Problems are those of the controller as a whole.
	Problems []protocol.Problem `json:"problems,omitempty"`
}

// Why explains one object. The namespace is ignored for a cluster-scoped kind.
func (s *Session) Why(ctx context.Context, kindName string, key protocol.Key) (Explanation, error) {
	status, err := ask[protocol.Status](ctx, s, bus.SubjectStatus, protocol.None{})
	if err != nil {
		return Explanation{}, err
	}
	kind, err := s.resolve(kindName, status)
	if err != nil {
		return Explanation{}, err
	}
	if scopeKnown := kind.Served() || kind.UID != ""; scopeKnown && !kind.Namespaced {
		key.Namespace = ""
	}
	answer, err := ask[protocol.Explanation](ctx, s, bus.SubjectExplain, protocol.Explain{Group: kind.Group, Resource: kind.Resource, Key: key})
	if err != nil {
		return Explanation{}, err
	}

	explanation := Explanation{Resource: kind.GroupResource().String(), Key: key, Controllers: []Handling{}}
	if !status.WatcherUp {
		explanation.Notes = append(explanation.Notes, "the watcher is down, so changes go unnoticed; "+startWatcher)
	}
	var object metav1.Object // nil unless the API server has shown it
	if kind.State.Usable() && s.cluster != nil {
		found, err := s.cluster.metadata(ctx, kind.KindID, key)
		if err == nil {
			object = found
		} else if apierrors.IsNotFound(err) {
			explanation.Notes = append(explanation.Notes, "the object does not exist")
		}
	}
	for _, controller := range status.Controllers {
		record := protocol.KeyRecord{Controller: controller.Name, Key: key, State: protocol.KeyIdle}
		if i := slices.IndexFunc(answer.Keys, func(r protocol.KeyRecord) bool { return r.Controller == controller.Name }); i >= 0 {
			record = answer.Keys[i]
		} else if !misnames(controller, kind) {
			continue
		}
		described := controllerstatus.Describe(controller, status.WatcherUp)
		if left := leftFinalizer(described); left != "" && object != nil && !slices.Contains(object.GetFinalizers(), left) {
			continue // the controller has gone, and has no hold on this object
		}
		if described.State == protocol.ControllerStopped && record.State == protocol.KeyQueued {
			record.State = protocol.KeyGated
		}
		explanation.Controllers = append(explanation.Controllers, Handling{
			KeyRecord: record, ControllerState: described.State, WaitingFor: awaited(controller, record), Problems: described.Problems,
		})
	}
	if len(explanation.Controllers) == 0 {
		explanation.Notes = append(explanation.Notes, "no controller reconciles it; for a child, ask about its owner")
	}
	return explanation, nil
}

// misnames reports whether a controller means to reconcile a kind, but has the wrong word for it.
func misnames(controller protocol.ControllerStatus, kind protocol.Kind) bool {
	return slices.ContainsFunc(controller.Kinds, func(used protocol.KindStatus) bool {
		return used.Role == protocol.For && used.Reason == protocol.ReasonMisnamed && used.Group == kind.Group && kind.IsCalled(used.Resource)
	})
}

// awaited lists, once each, the kinds that hold one key back.
func awaited(controller protocol.ControllerStatus, record protocol.KeyRecord) (kinds []protocol.Kind) {
	for _, used := range controller.Kinds {
		touched := used.Role == protocol.Touched && slices.ContainsFunc(record.Missing, used.Is)
		needed := slices.ContainsFunc(controller.Problems, func(p protocol.Problem) bool {
			return p.Effect == protocol.ProblemWaits && p.Resource == used.GroupResource().String()
		})
		listed := slices.ContainsFunc(kinds, func(k protocol.Kind) bool { return k.KindID == used.KindID })
		if !used.State.Usable() && !listed && (touched || needed || used.Role.Gates()) {
			kinds = append(kinds, used.Kind)
		}
	}
	return kinds
}

func (c *Cluster) metadata(ctx context.Context, kind protocol.KindID, key protocol.Key) (*metav1.PartialObjectMetadata, error) {
	ctx, cancel := context.WithTimeout(ctx, busTimeout)
	defer cancel()
	client, err := metadata.NewForConfig(c.config)
	if err != nil {
		return nil, err
	}
	return client.Resource(schema.GroupVersionResource(kind)).Namespace(key.Namespace).Get(ctx, key.Name, metav1.GetOptions{})
}

// Explanation draws an object and what each controller is doing with it.
func (s Style) Explanation(explanation Explanation) string {
	tree := treeprint.NewWithRoot(columns(explanation.Resource, explanation.String()))
	for _, note := range explanation.Notes {
		tree.AddNode(note)
	}
	for _, handling := range explanation.Controllers {
		state, reason := s.describeKey(handling)
		branch := tree.AddBranch(columns(handling.Controller) + "  " + s.state(state) + detail(reason))
		if handling.ControllerState != protocol.ControllerRunning {
			branch.AddNode("its controller is " + s.state(string(handling.ControllerState)))
		}
		s.addTroubles(branch, handling.ControllerState, handling.Problems)
		for _, kind := range handling.WaitingFor {
			node := branch.AddBranch("waits for " + columns(kind.GroupResource().String(), kind.Version) + "  " +
				s.state(stateWithReason(kind.Condition)) + detail(kind.Message))
			addRemedy(node, kindRemedy(kind.KindID, kind.Condition))
		}
		if !handling.TimerAt.IsZero() {
			branch.AddNode("timer: runs again in " + s.until(handling.TimerAt))
		}
		if handling.Attempts > 0 {
			branch.AddNode(fmt.Sprintf("attempts: %d", handling.Attempts))
		}
		if handling.Error != "" {
			branch.AddNode("last error" + detail(handling.Error))
		}
	}
	return draw(tree)
}

func (s Style) describeKey(handling Handling) (state, reason string) {
	record := handling.KeyRecord
	switch record.State {
	case protocol.KeyGated:
		if handling.ControllerState == protocol.ControllerStopped {
			return "Held for " + s.age(record.Since), "its controller takes no work"
		}
		return "Held for " + s.age(record.Since), "its controller requires a kind that is not there"
	case protocol.KeyParked:
		return "Parked for " + s.age(record.Since), "its last reconcile touched a kind that is not there"
	case protocol.KeyQueued:
		return "Queued for " + s.age(record.Since), "it waits for a free worker"
	case protocol.KeyRunning:
		return "Running", s.describeRun(record)
	case protocol.KeyRetrying:
		return "Backing off", "the next attempt is in " + s.until(record.RetryAt)
	case protocol.KeyFailed:
		return "Failed", "the error is terminal, so it runs again only when something changes"
	case protocol.KeyTimed:
		return "Timed", "its last reconcile asked to be run again"
	case protocol.KeyUnclaimed:
		return "Unclaimed", "no controller claims its value; start one that does, or correct the object"
	case protocol.KeyIdle:
		return "Idle", "nothing is pending"
	}
	return string(record.State), ""
}

func (s Style) describeRun(record protocol.KeyRecord) string {
	text := "on worker " + record.Worker
	if !record.StartedAt.IsZero() {
		text += " for " + s.age(record.StartedAt)
	}
	switch {
	case record.WorkerSilent:
		text += "; that worker is silent, and keeps the key until it answers or the lease runs out"
	case record.Hung:
		text += "; it is hung: its context has ended, but it has not returned"
	}
	return text
}

func (s Style) until(due time.Time) string { return Style{Now: due}.age(s.Now) }
