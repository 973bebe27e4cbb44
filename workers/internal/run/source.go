package run

import (
	"context"

	"k8s.io/client-go/util/workqueue"
	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Source is a declared kind with its Go code.
type Source struct {
	protocol.Source
	// Prototype has the Go type that predicates and the handler are given.
	Prototype ctrlclient.Object
	// Handler is set only for Watches. The keys of For and Owns come from package routing.
	Handler    handler.EventHandler
	Predicates []predicate.Predicate
}

// HasUserCode reports whether the source's events must be decoded for the user's code.
func (s Source) HasUserCode() bool { return s.Handler != nil || len(s.Predicates) > 0 }

type queue = workqueue.TypedRateLimitingInterface[reconcile.Request]

// onAnyEvent is a handler that does the same for every event.
type onAnyEvent func()

func (f onAnyEvent) Create(context.Context, event.CreateEvent, queue)   { f() }
func (f onAnyEvent) Update(context.Context, event.UpdateEvent, queue)   { f() }
func (f onAnyEvent) Delete(context.Context, event.DeleteEvent, queue)   { f() }
func (f onAnyEvent) Generic(context.Context, event.GenericEvent, queue) { f() }
