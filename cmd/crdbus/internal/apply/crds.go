package apply

import (
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crdbus/crdbus/internal/await"
	"github.com/crdbus/crdbus/internal/crdchange"
	"github.com/crdbus/crdbus/internal/manifest"
	"github.com/crdbus/crdbus/internal/serverside"
)

// establishPatience is how long the submission's own CRDs get before their objects are deferred.
const establishPatience = 10 * time.Second

func (a *Applier) applyCRD(ctx context.Context, object manifest.Object) (Result, error) {
	writer := serverside.CRDWriter{Writer: a.writer(a.dynamic.Resource(serverside.CRDResource)), Objects: a.dynamic, Force: a.options.Force}
	if a.dryRun() {
		writer.Rewritten = a.plan.rewrite
	}
	write := writer.Apply
	if a.options.DryRun == DryRunClient {
		write = writer.Preview
	}
	written, err := write(ctx, bodyOf(object, ""))
	if _, refused := errors.AsType[*crdchange.LossError](err); refused {
		return Result{}, fmt.Errorf("%w; --force goes ahead all the same", err)
	} else if err != nil {
		return Result{}, err
	}
	if a.dryRun() && written.Changed {
		if err := a.planCRD(written.CustomResourceDefinition); err != nil {
			return Result{}, err
		}
	} else if written.Changed && written.Generation > 1 {
		a.shaping.changed(definedKind(object))
	}
	return Result{Object: object, Action: Applied, Warnings: written.Warnings}, nil
}

// awaitCRD completes the result of a CRD that has been written. One that is only late is no failure:
// its objects are deferred.
func (a *Applier) awaitCRD(ctx context.Context, result Result, deadline time.Time) (Result, error) {
	if !a.dryRun() {
		if err := a.awaitServed(ctx, result.Object.GetName(), deadline); errors.Is(err, errNamesTaken) {
			return Result{}, err
		} else if err != nil {
			result.Detail = "not served yet: " + err.Error()
		}
		a.kinds.forget()
	}
	delete(a.pendingCRDs, definedKind(result.Object))
	return result, nil
}

var errNamesTaken = errors.New("it cannot be served, because another CRD has one of its names")

func (a *Applier) awaitServed(ctx context.Context, name string, deadline time.Time) error {
	// One CRD that uses up the time must not make the others look late.
	if least := time.Now().Add(time.Second); deadline.Before(least) {
		deadline = least
	}
	limited, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	late := await.Served(limited, a.extensions, name)
	if late == nil {
		return nil
	}
	if crd, err := a.extensions.ApiextensionsV1().CustomResourceDefinitions().Get(ctx, name, metav1.GetOptions{}); err == nil {
		if apihelpers.IsCRDConditionFalse(crd, apiextensionsv1.NamesAccepted) && !apihelpers.IsCRDConditionTrue(crd, apiextensionsv1.Established) {
			return fmt.Errorf("%w: %s", errNamesTaken, apihelpers.FindCRDCondition(crd, apiextensionsv1.NamesAccepted).Message)
		}
	}
	return late
}
