package main

import (
	"context"
	"crypto/rand"
	"net/http"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/chaos/history"
)

// probePath is a write that the wire answers itself, to learn cheaply whether writes get through.
const probePath = "/lease-probe"

type operator struct {
	history *history.File
	host    history.Host
	client  client.Client
	// guarded is the worker's transport, which holds back a write that has no lease.
	guarded http.RoundTripper
}

// run is one reconcile. It makes one call at a time.
type run struct {
	*operator
	id       history.Run
	calledAt history.Time
	// waitingSince is when awaitLease was called, or zero once it has got through.
	waitingSince atomic.Int64
}

type runKey struct{}

func (o *operator) recorded(controller string, body func(context.Context, *run) (reconcile.Result, error)) reconcile.Func {
	return func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
		r := &run{operator: o, id: history.Run{Host: o.host, ID: rand.Text()[:10], Controller: controller, Key: request.Name}}
		r.record(history.Began)
		defer r.record(history.Ended)
		stop := context.AfterFunc(ctx, func() {
			o.history.Record(history.Event{
				Type: history.Cancelled, Run: r.id, Since: history.Time(r.waitingSince.Load()), Detail: context.Cause(ctx).Error(),
			})
		})
		defer stop()
		return body(context.WithValue(ctx, runKey{}, r), r)
	}
}

func (r *run) record(typ history.Type, objects ...history.Object) {
	r.history.Record(history.Event{Type: typ, Run: r.id, Since: r.calledAt, Objects: objects})
}

// get reads the run's own object.
func (r *run) get(ctx context.Context, kind string) (*unstructured.Unstructured, error) {
	object := empty(kind)
	r.calledAt = history.Now()
	err := r.client.Get(ctx, client.ObjectKey{Namespace: history.Namespace, Name: r.id.Key}, object)
	if apierrors.IsNotFound(err) {
		r.record(history.Missed)
	}
	if err != nil {
		return nil, err
	}
	r.record(history.Read, history.Describe(object))
	return object, nil
}

// write makes a call that fills in object. It ignores the end of the reconcile's context, as
// careless code might, so that only the lease stands in its way.
func (r *run) write(ctx context.Context, object *unstructured.Unstructured, call func(context.Context) error) error {
	r.calledAt = history.Now()
	if err := call(context.WithoutCancel(ctx)); err != nil {
		return err
	}
	r.record(history.Wrote, history.Describe(object))
	r.probe(ctx)
	return nil
}

// probe leaves proof in the history if the run may write now.
func (r *run) probe(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Millisecond)
	defer cancel()
	r.sendProbe(ctx)
}

// awaitLease is a probe that waits, as a real write does, until the run may write or is cancelled.
func (r *run) awaitLease(ctx context.Context) {
	r.waitingSince.Store(int64(history.Now()))
	r.sendProbe(ctx)
	if ctx.Err() == nil {
		r.waitingSince.Store(0)
	}
}

func (r *run) sendProbe(ctx context.Context) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, probePath, nil)
	if err != nil {
		panic(err)
	}
	r.calledAt = history.Now()
	if response, err := r.guarded.RoundTrip(request); err == nil {
		_ = response.Body.Close()
	}
}

// work stands for a call to the outside that ignores its context.
func (r *run) work(ctx context.Context, length time.Duration) {
	const step = 150 * time.Millisecond
	for ; length > 0; length -= step {
		time.Sleep(min(length, step))
		r.probe(ctx)
	}
}

// wire lies beneath the worker's transport, and so sees only the writes that were let through.
type wire struct{ next http.RoundTripper }

func (w wire) RoundTrip(request *http.Request) (*http.Response, error) {
	if r, ok := request.Context().Value(runKey{}).(*run); ok && request.Method != http.MethodGet {
		r.record(history.Admitted)
	}
	if request.URL.Path == probePath {
		return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody, Request: request}, nil
	}
	return w.next.RoundTrip(request)
}

func empty(kind string) *unstructured.Unstructured {
	object := &unstructured.Unstructured{}
	object.SetGroupVersionKind(schema.GroupVersionKind{Group: history.Group, Version: "v1", Kind: kind})
	return object
}
