package workers

import (
	"context"
	"log/slog"
	"sync"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	eventsv1client "k8s.io/client-go/kubernetes/typed/events/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/events"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/controller-runtime/pkg/recorder"
)

// recorders has a broadcaster for each of the two Event APIs. Each writes Events in the background,
// from when its first recorder is made until Run ends.
type recorders struct {
	core    func() record.EventBroadcaster
	current func() events.EventBroadcaster
	stop    context.CancelFunc
}

func newRecorders(config *rest.Config, log *slog.Logger) (*recorders, error) {
	core, err := corev1client.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	current, err := eventsv1client.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(logr.NewContextWithSlogLogger(context.Background(), log))
	return &recorders{
		stop: stop,
		core: sync.OnceValue(func() record.EventBroadcaster {
			broadcaster := record.NewBroadcaster(record.WithContext(ctx))
			broadcaster.StartRecordingToSink(&corev1client.EventSinkImpl{Interface: core.Events("")})
			return broadcaster
		}),
		current: sync.OnceValue(func() events.EventBroadcaster {
			broadcaster := events.NewBroadcaster(&events.EventSinkImpl{Interface: current})
			_ = broadcaster.StartRecordingToSinkWithContext(ctx) // It fails only after Shutdown.
			context.AfterFunc(ctx, broadcaster.Shutdown)
			return broadcaster
		}),
	}, nil
}

// Events records events.k8s.io Events in the name of a controller, like a manager's GetEventRecorder.
func (w *Worker) Events(controller string) recorder.EventRecorder {
	return w.recorders.current().NewRecorder(w.opts.Scheme, controller).(recorder.EventRecorder)
}

// EventRecorder records core Events in the name of a component, like a manager's GetEventRecorderFor.
func (w *Worker) EventRecorder(component string) record.EventRecorder {
	return w.recorders.core().NewRecorder(w.opts.Scheme, corev1.EventSource{Component: component})
}
