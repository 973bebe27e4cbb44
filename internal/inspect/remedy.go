package inspect

import (
	"fmt"
	"slices"
	"strings"

	"github.com/crdbus/crdbus/internal/controllerstatus"
	"github.com/crdbus/crdbus/internal/protocol"
)

const startWatcher = "check that `crdbus watcher` runs, and that it reaches NATS and the API server"

// Remedy says what would end one wait.
type Remedy struct {
	// Resource is the kind concerned, as plural.group, or empty for the controller as a whole.
	Resource string `json:"resource,omitempty"`
	Reason   string `json:"reason"`
	Action   string `json:"action"`
}

func remedies(object *controllerstatus.Object) (all []Remedy) {
	status := object.Status
	switch status.State {
	case protocol.ControllerNoWorker:
		all = append(all, Remedy{Reason: string(status.State), Action: "start a worker that runs it, or retire it with `crdbus forget`"})
	case protocol.ControllerRefused:
		all = append(all, Remedy{Reason: string(status.State), Action: "make the claims differ, or retire the other controller with `crdbus forget`"})
	case protocol.ControllerRunning, protocol.ControllerWaiting:
	}
	if status.Keys.Unclaimed > 0 && status.Claim != nil {
		all = append(all, Remedy{Reason: string(protocol.KeyUnclaimed), Action: fmt.Sprintf(
			"start a controller that claims %s = %s, or correct those objects", status.Claim.Path, quoted(status.UnclaimedValues))})
	}
	for _, kind := range status.Kinds {
		remedy := Remedy{Resource: kind.GroupResource().String(), Reason: reasonOf(kind.Condition), Action: kindRemedy(kind.KindID, kind.Condition)}
		if remedy.Action != "" && !slices.Contains(all, remedy) {
			all = append(all, remedy)
		}
	}
	return all
}

func kindRemedy(kind protocol.KindID, condition protocol.Condition) string {
	name := kind.GroupResource().String()
	if condition.State == protocol.Terminating {
		return "let its objects' finalizers finish; `kubectl get " + name + " -A` shows what remains"
	}
	switch condition.Reason {
	case protocol.ReasonNotInstalled:
		return "install the CRD " + name
	case protocol.ReasonNotEstablished:
		return "if this lasts, see the conditions in `kubectl describe crd " + name + "`"
	case protocol.ReasonListing:
		return "wait: the watcher is reading its objects"
	case protocol.ReasonVersionNotServed:
		return "serve " + kind.Version + " in the CRD, or move the controller to a version that is served"
	case protocol.ReasonForbidden:
		return fmt.Sprintf("add to the watcher's ClusterRole: {apiGroups: [%q], resources: [%q], verbs: [list, watch]}", kind.Group, kind.Resource)
	case protocol.ReasonConversionFailing:
		return "repair the conversion webhook that the CRD " + name + " names"
	case protocol.ReasonTooLarge:
		return "raise the watcher's --max-kind-bytes and its memory, or delete objects"
	case protocol.ReasonNotWatchable:
		return "take the kind out of the controller's sources, and read it with APIReader"
	case protocol.ReasonUnreachable:
		return "check the API server, or the APIService that serves this group"
	case protocol.ReasonNoWatcher:
		return startWatcher
	}
	return ""
}

func reasonOf(condition protocol.Condition) string {
	if condition.Reason == "" {
		return string(condition.State)
	}
	return string(condition.Reason)
}

func quoted(values []string) string {
	texts := make([]string, len(values))
	for i, value := range values {
		texts[i] = fmt.Sprintf("%q", value)
	}
	return strings.Join(texts, ", ")
}
