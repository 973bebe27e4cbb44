package rollout

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/crdbus/crdbus/workers/hooks/internal/api"
)

// Latest is the index of the latest revision in every list of revisions.
const Latest = 0

// Child is a child of a rolling kind that the latest revision's answer asks for.
type Child struct {
	Claim
	Strategy api.UpdateStrategy
	Observed *unstructured.Unstructured // nil if it does not exist
	UpToDate bool                       // with the latest answer
}

// Step is the outcome of one sync.
type Step struct {
	// Claims holds each revision's children. Every child is on exactly one.
	Claims [][]Claim
	// Condition is the parent's Updated condition.
	Condition map[string]any
}

// Plan moves at most one child that is not up to date to the latest revision. stored holds each
// revision's claims as they were read, and children are in the order of the hook's answer.
func Plan(latestName string, stored [][]Claim, children []Child) Step {
	on := map[Claim]int{}
	for revision, claims := range slices.Backward(stored) { // so that the latest wins duplicates
		for _, claim := range claims {
			on[claim] = revision
		}
	}
	var next *Child
	var obstacle string
	for i, child := range children {
		switch {
		case child.UpToDate || on[child.Claim] == Latest:
			on[child.Claim] = Latest
			if obstacle == "" {
				obstacle = child.obstacle()
			}
		case next == nil:
			next = &children[i]
		}
	}
	step := Step{Claims: make([][]Claim, len(stored))}
	switch {
	case next == nil:
		step.Condition = condition("True", "OnLatestRevision", "latest ControllerRevision: "+latestName)
	case obstacle != "":
		step.Condition = condition("False", "RolloutWaiting", obstacle)
	default:
		on[next.Claim] = Latest
		step.Condition = condition("False", "RolloutProgressing", "updating "+next.String())
	}
	for _, child := range children {
		revision := on[child.Claim]
		step.Claims[revision] = append(step.Claims[revision], child.Claim)
	}
	return step
}

func condition(status, reason, message string) map[string]any {
	return map[string]any{"type": "Updated", "status": status, "reason": reason, "message": message}
}

// obstacle says why a child on the latest revision holds the rollout back, or is empty.
func (c Child) obstacle() string {
	switch {
	case c.Observed == nil:
		return fmt.Sprintf("%s is missing", c.Claim)
	case c.Observed.GetDeletionTimestamp() != nil:
		return fmt.Sprintf("%s is being deleted", c.Claim)
	case !c.UpToDate:
		return fmt.Sprintf("%s is not up to date yet", c.Claim)
	}
	seen, _, _ := unstructured.NestedInt64(c.Observed.Object, "status", "observedGeneration")
	if c.Strategy.Method == api.RollingInPlace && seen > 0 && seen < c.Observed.GetGeneration() {
		return fmt.Sprintf("%s has not observed its latest generation", c.Claim)
	}
	for _, check := range c.Strategy.StatusChecks.Conditions {
		found := FindCondition(c.Observed.Object["status"], check.Type)
		switch {
		case found == nil:
			return fmt.Sprintf("%s has no condition %s", c.Claim, check.Type)
		case check.Status != nil && found["status"] != *check.Status:
			return fmt.Sprintf("%s: the status of condition %s is not %s", c.Claim, check.Type, *check.Status)
		case check.Reason != nil && found["reason"] != *check.Reason:
			return fmt.Sprintf("%s: the reason of condition %s is not %s", c.Claim, check.Type, *check.Reason)
		}
	}
	return ""
}

// FindCondition returns the condition of a type in an object's status, or nil.
func FindCondition(status any, conditionType string) map[string]any {
	fields, _ := status.(map[string]any)
	conditions, _ := fields["conditions"].([]any)
	for _, entry := range conditions {
		if found, _ := entry.(map[string]any); found["type"] == conditionType {
			return found
		}
	}
	return nil
}
