package strain_test

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/workers"
)

// operatorVariable holds the JSON of an operator, and makes the test binary run as that operator.
const operatorVariable = "STRAIN_OPERATOR"

// controllerName is that of the operator's controller.
const controllerName = "widgets"

// operator describes a worker with one controller, which does with each widget what its spec.do says.
type operator struct {
	Build string
	// Concurrency defaults to 8.
	Concurrency int
	Lease       time.Duration
	// Routed puts a predicate on the For kind, which passes every change of generation.
	Routed bool
	// StampsBuild writes the build's name to the status of each widget that has another.
	StampsBuild bool

	// The fixture sets these.
	Kind          schema.GroupVersionKind
	Name, Journal string
}

// The values of a widget's spec.do. With none, the reconcile only reads the widget.
const (
	doWrite = "write" // Write the generation to the status.
	doHold  = "hold"  // Run until the fixture's release, or until cancelled. Then write.
	doHang  = "hang"  // Run until the fixture's release, whatever happens to the context.
	doFail  = "fail"  // Return an error.
	doExit  = "exit"  // End the process.
)

// entry is a line of the journal, a file that all of a test's operators append to.
type entry struct {
	// Ended is false for the line that a reconcile writes once it has read its widget.
	Ended               bool
	Worker, Build, Name string
	Generation          int64
	Gone, Cancelled     bool
	Error               string
}

func runOperatorProcess(settings string) error {
	var o operator
	if err := json.Unmarshal([]byte(settings), &o); err != nil {
		return err
	}
	w, err := workers.New(workers.Options{Scheme: testbed.Scheme, Build: o.Build})
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	if err := o.declare(w); err != nil {
		return err
	}
	return w.Run(ctx)
}

func (o operator) declare(w *workers.Worker) error {
	var predicates []predicate.Predicate
	if o.Routed {
		predicates = append(predicates, predicate.GenerationChangedPredicate{})
	}
	builder := w.Controller(controllerName).For(o.emptyWidget(), predicates...).Concurrency(cmp.Or(o.Concurrency, 8))
	if o.Lease != 0 {
		builder.Lease(o.Lease)
	}
	return builder.Complete(reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
		return reconcile.Result{}, o.reconcile(ctx, w.Client(), request.NamespacedName)
	}))
}

func (o operator) emptyWidget() *unstructured.Unstructured {
	widget := &unstructured.Unstructured{}
	widget.SetGroupVersionKind(o.Kind)
	return widget
}

func (o operator) reconcile(ctx context.Context, c client.Client, key client.ObjectKey) error {
	widget := o.emptyWidget()
	readErr := c.Get(ctx, key, widget)
	err := client.IgnoreNotFound(readErr)
	line := entry{Worker: o.Name, Build: o.Build, Name: key.Name, Generation: widget.GetGeneration(), Gone: readErr != nil && err == nil}
	o.record(line)
	if readErr == nil {
		err = o.act(ctx, c, widget)
	}
	line.Ended, line.Cancelled = true, ctx.Err() != nil
	if err != nil {
		line.Error = err.Error()
	}
	o.record(line)
	return err
}

func (o operator) act(ctx context.Context, c client.Client, widget *unstructured.Unstructured) error {
	setStatus := func(field, value string) error {
		if stored, _, _ := unstructured.NestedString(widget.Object, "status", field); stored == value {
			return nil
		}
		return c.Status().Patch(ctx, widget, client.RawPatch(types.MergePatchType, fmt.Appendf(nil, `{"status":{%q:%q}}`, field, value)))
	}
	switch do, _, _ := unstructured.NestedString(widget.Object, "spec", "do"); do {
	case doHold:
		o.awaitRelease(ctx)
		fallthrough
	case doWrite:
		return setStatus("generation", fmt.Sprint(widget.GetGeneration()))
	case doHang:
		o.awaitRelease(context.WithoutCancel(ctx))
	case doFail:
		return errors.New("told to fail")
	case doExit:
		os.Exit(3)
	}
	if o.StampsBuild {
		return setStatus("build", o.Build)
	}
	return nil
}

// releaseFile is the file whose existence ends the reconciles that hold or hang.
func releaseFile(journal string) string { return journal + ".released" }

func (o operator) awaitRelease(ctx context.Context) {
	for ctx.Err() == nil {
		if _, err := os.Stat(releaseFile(o.Journal)); err == nil {
			return
		}
		time.Sleep(25 * time.Millisecond)
	}
}

// record appends with one write, so the journal has the lines of all processes whole and in order.
func (o operator) record(line entry) {
	file, err := os.OpenFile(o.Journal, os.O_APPEND|os.O_WRONLY, 0)
	if err == nil {
		err = errors.Join(json.NewEncoder(file).Encode(line), file.Close())
	}
	if err != nil {
		panic(err)
	}
}
