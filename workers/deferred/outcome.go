package deferred

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crdbus/crdbus/internal/crdchange"
	"github.com/crdbus/crdbus/internal/serverside"
	"github.com/crdbus/crdbus/internal/submitter"
	"github.com/crdbus/crdbus/internal/wrapper"
	"github.com/crdbus/crdbus/workers"
)

const (
	reasonRetrying  = "Retrying"
	reasonInvalid   = "Invalid"
	maxMessageBytes = 4096
	// pollPeriod is for the waits that no event ends.
	pollPeriod = 10 * time.Second
)

// outcome is how a pass ended. The zero value means that nothing is left to do or to say.
type outcome struct {
	// condition is the one to make true; without it the status stays as it is.
	condition, reason, message string
	// retry asks for another pass after the back-off, and again for one after a fixed time.
	retry error
	again time.Duration
}

func waiting(reason, message string) outcome {
	return outcome{condition: wrapper.Waiting, reason: reason, message: message}
}

func rejected(reason, message string) outcome {
	return outcome{condition: wrapper.Rejected, reason: reason, message: message}
}

func (o outcome) retrying(err error) outcome {
	o.retry = err
	return o
}

func (o outcome) polling() outcome {
	o.again = pollPeriod
	return o
}

// kindError means that the object's kind cannot be written to now.
type kindError struct{ workers.Kind }

func (e kindError) Error() string {
	if e.State == workers.KindAbsent {
		return fmt.Sprintf("kind %s of %s is not installed", e.GroupVersionKind.Kind, e.GroupVersion())
	}
	return strings.TrimSuffix(fmt.Sprintf("kind %s of %s is %s: %s",
		e.GroupVersionKind.Kind, e.GroupVersion(), strings.ToLower(string(e.State)), e.Message), ": ")
}

// explain decides what a failure to write or remove the object means for the wrapper.
func explain(err error) outcome {
	if kind, ok := errors.AsType[kindError](err); ok {
		// The key is parked on the kind, except on one that is terminating, which counts as usable.
		o := waiting("Kind"+string(kind.State), kind.Error())
		if kind.State == workers.KindTerminating {
			o.again = time.Second
		}
		return o
	}
	text := err.Error()
	if _, refused := errors.AsType[*crdchange.LossError](err); refused {
		// Each try lists the kind's objects, so this waits for an edit or the next resync.
		return rejected("WouldLoseData", text+"; to go ahead, run `crdbus apply --force` on the CRD itself")
	}
	switch {
	case errors.Is(err, submitter.ErrUnsupported):
		return waiting("PolicyUnsupported", "Deferred is off: "+text).polling()
	case errors.Is(err, submitter.ErrNotEnforced):
		return waiting("PolicyMissing", text).polling()
	case errors.Is(err, errUnverified):
		return rejected("Unverified", text)
	case errors.Is(err, errNoIdentity):
		return rejected("NoSubmitter", text)
	case errors.Is(err, errAccountMissing):
		return rejected("ServiceAccountMissing", text).retrying(err)
	case errors.Is(err, errAccountHidden):
		return waiting("ServiceAccountUnreadable", text).retrying(err)
	case errors.Is(err, errOutOfBounds):
		return rejected("OutOfBounds", text).retrying(err)
	case apierrors.IsForbidden(err) && strings.Contains(text, "cannot impersonate"):
		return waiting("ImpersonationForbidden",
			"the worker may not act as the submitter; set the Helm chart value deferred.impersonate=true: "+text).retrying(err)
	case apierrors.IsForbidden(err):
		return rejected("Forbidden", text).retrying(err)
	case serverside.IsNamespaceMissing(err):
		return waiting("NamespaceMissing", text).retrying(err)
	case serverside.IsFieldConflict(err):
		return rejected("Conflict", "the object exists, and this wrapper did not create it: "+text)
	case serverside.IsInvalid(err):
		return rejected(reasonInvalid, text)
	}
	return waiting(reasonRetrying, text).retrying(err)
}

// report sets the conditions, and saves them.
func (p *pass) report(ctx context.Context, o outcome) error {
	if len(o.message) > maxMessageBytes {
		o.message = strings.ToValidUTF8(o.message[:maxMessageBytes], "") + "..."
	}
	p.d.Status.ObservedGeneration = p.d.Generation
	for _, name := range []string{wrapper.Waiting, wrapper.Applied, wrapper.Rejected} {
		c := metav1.Condition{Type: name, Status: metav1.ConditionFalse, Reason: o.reason, ObservedGeneration: p.d.Generation}
		if name == o.condition {
			c.Status, c.Message = metav1.ConditionTrue, o.message
		}
		meta.SetStatusCondition(&p.d.Status.Conditions, c)
	}
	return p.saveStatus(ctx)
}

// saveStatus writes the status, if it has changed.
func (p *pass) saveStatus(ctx context.Context) error {
	encoded, err := p.d.Unstructured()
	if err != nil || reflect.DeepEqual(encoded.Object["status"], p.stored.Object["status"]) {
		return err
	}
	p.stored.Object["status"] = encoded.Object["status"]
	return p.worker.Client().Status().Update(ctx, p.stored)
}
