package inspect

import (
	"fmt"
	"slices"
	"strings"

	"github.com/crdbus/crdbus/internal/builtin"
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

// remedies has at most one for each of the controller's kinds.
func remedies(status controllerstatus.Status) (all []Remedy) {
	if remedy, ok := stateRemedy(status.State); ok {
		all = append(all, remedy)
	}
	for _, problem := range status.Problems {
		all = append(all, Remedy{Resource: problem.Resource, Reason: problem.Reason, Action: problem.Remedy})
	}
	if status.Keys.Unclaimed > 0 && status.Claim != nil {
		all = append(all, unclaimedRemedy(status))
	}
	for _, use := range kindUses(status) {
		if use.remedy != "" {
			all = append(all, Remedy{Resource: use.GroupResource().String(), Reason: reasonOf(use.Condition), Action: use.remedy})
		}
	}
	return all
}

func stateRemedy(state protocol.ControllerState) (remedy Remedy, ok bool) {
	remedy.Reason = string(state)
	switch state {
	case protocol.ControllerNoWorker:
		remedy.Action = "start a worker that runs it, or retire it with `crdbus forget`"
	case protocol.ControllerRefused:
		remedy.Action = "make the claims differ, or stop the other controller's workers and retire it with `crdbus forget`"
	case protocol.ControllerRunning, protocol.ControllerWaiting, protocol.ControllerStopped:
	}
	return remedy, remedy.Action != ""
}

func unclaimedRemedy(status controllerstatus.Status) Remedy {
	return Remedy{Reason: string(protocol.KeyUnclaimed), Action: fmt.Sprintf(
		"start a controller that claims %s = %s, or correct those objects", status.Claim.Path, quoted(status.UnclaimedValues))}
}

// kindUse is a kind with all the roles that it has in one controller.
type kindUse struct {
	controllerstatus.Kind
	roles []string
	// optional says that the kind is not installed, and that nothing waits for it. It has no remedy.
	optional bool
	remedy   string
}

func kindUses(status controllerstatus.Status) (uses []kindUse) {
	for _, kind := range status.Kinds {
		i := slices.IndexFunc(uses, func(use kindUse) bool { return use.KindID == kind.KindID && use.Reason == kind.Reason })
		if i < 0 {
			i = len(uses)
			use := kindUse{Kind: kind, optional: kind.Reason == protocol.ReasonNotInstalled && !status.Awaits(kind)}
			if !use.optional {
				use.remedy = kindRemedy(kind.KindID, kind.Condition)
			}
			uses = append(uses, use)
		}
		uses[i].roles = append(uses[i].roles, string(kind.Role))
	}
	return uses
}

// watcherRole is a whole ClusterRole, because the chart's own is aggregated, which undoes any edit.
func watcherRole(kind protocol.KindID) string {
	return fmt.Sprintf(`{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, `+
		`metadata: {name: %q, labels: {crdbus.dev/aggregate-to-watcher: "true"}}, rules: [{apiGroups: [%q], resources: [%q], verbs: [list, watch]}]}`,
		"crdbus-watch-"+kind.GroupResource().String(), kind.Group, kind.Resource)
}

func kindRemedy(kind protocol.KindID, condition protocol.Condition) string {
	name := kind.GroupResource().String()
	if condition.State == protocol.Terminating {
		return "let its objects' finalizers finish; `kubectl get " + name + " -A` shows what remains"
	}
	switch condition.Reason {
	case protocol.ReasonNotInstalled:
		if builtin.IsGroup(kind.Group) {
			return "correct its group and name in the controller (`kubectl api-resources` lists them), or enable that API"
		}
		return "install the CRD " + name
	case protocol.ReasonMisnamed:
		return "correct its name in the controller: " + condition.Message
	case protocol.ReasonNotEstablished:
		return "if this lasts, see the conditions in `kubectl describe crd " + name + "`"
	case protocol.ReasonListing:
		return "wait: the watcher is reading its objects"
	case protocol.ReasonVersionNotServed:
		if builtin.IsGroup(kind.Group) {
			return "move the controller to a version that is served"
		}
		return "serve " + kind.Version + " in the CRD, or move the controller to a version that is served"
	case protocol.ReasonForbidden:
		return "apply this role (without the chart, also bind it to the watcher): " + watcherRole(kind)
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
