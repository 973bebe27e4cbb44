package dispatcher

import (
	"context"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/crdbus/crdbus/internal/protocol"
)

// inLoop lets other goroutines use the core. Once ctx has ended, its methods return zero values.
type inLoop struct{ *leader }

func (l inLoop) Status(ctx context.Context) (status protocol.Status) {
	l.call(ctx, func() { status = l.core.Status() })
	return status
}

func (l inLoop) Remember(ctx context.Context, controller string, finalizers []string) {
	l.call(ctx, func() { l.core.Remember(controller, finalizers) })
}

func (l inLoop) Forget(ctx context.Context, controller string) (answer protocol.Forgotten) {
	l.call(ctx, func() { answer = l.forget(protocol.Forget{Controller: controller}) })
	return answer
}

// forget retires a controller from the core and from the cluster. After a wipe of the bus, only
// the cluster may know of it.
func (l *leader) forget(request protocol.Forget) protocol.Forgotten {
	answer := l.core.Forget(request.Controller)
	if answer.Running {
		return answer
	}
	if object := l.status.Retire(request.Controller); object != nil {
		if answer.Error != "" {
			answer = protocol.Forgotten{Kind: protocol.Kind{KindID: object.Status.ForKind()}}
		}
		answer.Finalizers = sets.List(sets.New(answer.Finalizers...).Insert(object.Status.Finalizers...))
	}
	return answer
}
