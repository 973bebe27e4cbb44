package controllerstatus

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/crdbus/crdbus/internal/protocol"
)

// The types of an object's conditions.
const (
	ConditionReady    = "Ready"
	ConditionDegraded = "Degraded"
)

var noWatcher = protocol.Condition{State: protocol.Unknown, Reason: protocol.ReasonNoWatcher, Message: "no watcher answers on the bus"}

// Describe gives the status that a controller's object would have, so that other views agree with it.
func Describe(controller protocol.ControllerStatus, watcherUp bool) Status {
	return describe(controller, watcherUp, Status{}, time.Now())
}

// describe gives the status that follows before. Times carry over while what they date is unchanged.
func describe(controller protocol.ControllerStatus, watcherUp bool, before Status, now time.Time) Status {
	keys := controller.Keys
	status := Status{
		State: controller.State, Message: controller.Message, Workers: controller.Workers,
		Held: keys.Gated + keys.Parked + keys.Unclaimed, Keys: keys,
		Claim: controller.Claim, UnclaimedValues: controller.UnclaimedValues,
		Finalizers: sets.List(sets.New(before.Finalizers...).Insert(controller.Finalizers...)),
		Conditions: slices.Clone(before.Conditions),
	}
	if !watcherUp && status.State == protocol.ControllerRunning {
		status.State = protocol.ControllerWaiting
	}
	needed := sets.New[string]()
	for _, problem := range controller.Problems {
		if problem.Effect == protocol.ProblemWaits {
			needed.Insert(problem.Resource) // the kind's own state explains it
		} else {
			status.Problems = append(status.Problems, problem)
		}
	}
	for _, used := range controller.Kinds {
		if !watcherUp {
			used.Condition, used.Since = noWatcher, time.Time{}
		}
		kind := Kind{Role: used.Role, KindID: used.KindID, Kind: used.Kind.Kind, Condition: used.Condition}
		kind.Since = since(kind, before.Kinds, cmp.Or(used.Since, now))
		status.Kinds = append(status.Kinds, kind)
		name := kind.GroupResource().String()
		if (kind.holdsKeys() || needed.Has(name)) && !slices.Contains(status.WaitingFor, name) {
			status.WaitingFor = append(status.WaitingFor, name)
		}
	}
	for _, failure := range controller.Failures {
		if failure.Attempts == 0 && failure.State != protocol.KeyFailed {
			continue // its error only said that a kind is missing, so it counts as held
		}
		status.Failures = append(status.Failures, Failure{Key: failure.Key.String(), Attempts: failure.Attempts, Error: failure.Error})
	}
	for _, condition := range []metav1.Condition{status.ready(), status.degraded()} {
		condition.LastTransitionTime = metav1.NewTime(now.Truncate(time.Second))
		meta.SetStatusCondition(&status.Conditions, condition)
	}
	return status
}

// remembered stands in for a controller that has an object, but of which the bus knows nothing.
func remembered(status Status) protocol.ControllerStatus {
	controller := protocol.ControllerStatus{State: protocol.ControllerNoWorker, Claim: status.Claim}
	for _, kind := range status.Kinds {
		if kind.Role == protocol.For {
			controller.Kinds = append(controller.Kinds, protocol.KindStatus{Role: protocol.For, Kind: protocol.Kind{
				KindID: kind.KindID, Kind: kind.Kind,
				Condition: protocol.Condition{State: protocol.Unknown, Message: "no worker has asked for it since the bus was emptied"},
			}})
		}
	}
	return controller
}

func since(kind Kind, before []Kind, otherwise time.Time) metav1.Time {
	for _, old := range before {
		if old.KindID == kind.KindID && old.State == kind.State && old.Reason == kind.Reason {
			return old.Since
		}
	}
	return metav1.NewTime(otherwise.Truncate(time.Second))
}

func (k Kind) holdsKeys() bool {
	return !k.State.Usable() && (k.Role.Gates() || k.Role == protocol.Touched)
}

// Awaits reports whether the controller, or some of its keys, cannot go on without a kind.
func (s Status) Awaits(kind Kind) bool {
	return !kind.State.Usable() && slices.Contains(s.WaitingFor, kind.GroupResource().String())
}

func (k Kind) explain(conditionType string, status metav1.ConditionStatus) metav1.Condition {
	return metav1.Condition{
		Type: conditionType, Status: status,
		Reason: cmp.Or(string(k.Reason), string(k.State)), Message: k.GroupResource().String() + ": " + k.Message,
	}
}

// ready is true while the controller gets work.
func (s Status) ready() metav1.Condition {
	condition := metav1.Condition{Type: ConditionReady, Status: metav1.ConditionFalse, Reason: string(s.State)}
	switch s.State {
	case protocol.ControllerRunning:
		condition.Status = metav1.ConditionTrue
	case protocol.ControllerRefused:
		condition.Message = s.Message
	case protocol.ControllerNoWorker:
		condition.Message = "no worker runs it"
	case protocol.ControllerStopped:
		s.explainStop(&condition)
	case protocol.ControllerWaiting:
		if i := slices.IndexFunc(s.Kinds, func(k Kind) bool { return k.Role.Gates() && k.holdsKeys() }); i >= 0 {
			return s.Kinds[i].explain(ConditionReady, metav1.ConditionFalse)
		}
		if i := slices.IndexFunc(s.Kinds, s.Awaits); i >= 0 {
			return s.Kinds[i].explain(ConditionReady, metav1.ConditionFalse)
		}
		condition.Message = "the watcher is about to serve its kinds"
		s.explainStop(&condition)
	}
	return condition
}

// explainStop gives a condition the reason of a problem that stops the controller, if it has one.
func (s Status) explainStop(condition *metav1.Condition) {
	if i := slices.IndexFunc(s.Problems, func(p protocol.Problem) bool { return p.Effect == protocol.ProblemStops }); i >= 0 {
		condition.Reason, condition.Message = cmp.Or(s.Problems[i].Reason, condition.Reason), s.Problems[i].Message
	}
}

// degraded is true while some of the controller's keys or sources make no progress.
func (s Status) degraded() metav1.Condition {
	condition := metav1.Condition{Type: ConditionDegraded, Status: metav1.ConditionTrue}
	troubled := slices.IndexFunc(s.Kinds, func(k Kind) bool {
		return k.State == protocol.Terminating || (!k.Role.Gates() && (k.holdsKeys() || k.State == protocol.Unavailable || k.Reason == protocol.ReasonMisnamed))
	})
	fault := slices.IndexFunc(s.Problems, func(p protocol.Problem) bool { return p.Effect != protocol.ProblemInforms })
	switch {
	case fault >= 0 && s.State != protocol.ControllerStopped:
		condition.Reason, condition.Message = cmp.Or(s.Problems[fault].Reason, "Problem"), s.Problems[fault].Message
	case troubled >= 0:
		return s.Kinds[troubled].explain(ConditionDegraded, metav1.ConditionTrue)
	case s.Message != "" && s.State != protocol.ControllerRefused:
		condition.Reason, condition.Message = "SourceFailing", s.Message
	case len(s.Failures) > 0:
		condition.Reason, condition.Message = "ReconcileFailing", "see status.failures"
	case s.Keys.Unclaimed > 0:
		condition.Reason, condition.Message = "Unclaimed", fmt.Sprintf("no controller claims: %s", strings.Join(s.UnclaimedValues, ", "))
	default:
		condition.Status, condition.Reason = metav1.ConditionFalse, "AsExpected"
	}
	return condition
}

// urgency says how soon a difference between two statuses is worth a write.
type urgency int

const (
	unchanged urgency = iota
	// traffic is the counts and samples that move all the time on a busy controller.
	traffic
	news
)

func compare(before, after Status) urgency {
	if equality.Semantic.DeepEqual(before, after) {
		return unchanged
	}
	after.Keys, after.Failures = before.Keys, before.Failures
	if equality.Semantic.DeepEqual(before, after) {
		return traffic
	}
	return news
}
