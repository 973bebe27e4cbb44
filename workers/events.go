package workers

import (
	"sync"

	corev1 "k8s.io/api/core/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/record"
)

// eventSink writes Events in the background, from when the first recorder is made until Run ends.
type eventSink struct {
	client corev1client.CoreV1Interface

	mu          sync.Mutex
	broadcaster record.EventBroadcaster
}

func newEventSink(w *Worker) (*eventSink, error) {
	c, err := corev1client.NewForConfig(w.opts.Config)
	return &eventSink{client: c}, err
}

// EventRecorder records Kubernetes Events in the name of a component.
func (w *Worker) EventRecorder(component string) record.EventRecorder {
	s := w.recorder
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.broadcaster == nil {
		s.broadcaster = record.NewBroadcaster()
		s.broadcaster.StartRecordingToSink(&corev1client.EventSinkImpl{Interface: s.client.Events("")})
	}
	return s.broadcaster.NewRecorder(w.scheme, corev1.EventSource{Component: component})
}

func (s *eventSink) stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.broadcaster != nil {
		s.broadcaster.Shutdown()
	}
}
