package observe_test

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	collector "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	commonpb "go.opentelemetry.io/proto/otlp/common/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

// tracedGroupVariable turns this test program into a worker for the kinds of an API group.
const tracedGroupVariable = "OBSERVE_TRACED_GROUP"

func runTracedWorker(group string) error {
	w, err := workers.New(workers.Options{})
	if err != nil {
		return err
	}
	widgets := testbed.NewCRDIn(group, "Widget")
	err = w.Controller("traced").For(widgets.Empty()).Requires(testbed.NewCRDIn(group, "Late").Empty()).Complete(
		reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
			log.FromContext(ctx).Info("at work")
			return reconcile.Result{}, w.Client().Status().Patch(ctx, widgets.Object(request.Namespace, request.Name, nil),
				client.RawPatch(client.Merge.Type(), []byte(`{"status":{"done":true}}`)))
		}))
	if err != nil {
		return err
	}
	return w.Run(context.Background())
}

type span struct {
	*tracepb.Span
	pid int64
}

func (s span) attribute(key string) string { return attribute(s.GetAttributes(), key).GetStringValue() }

func attribute(attributes []*commonpb.KeyValue, key string) *commonpb.AnyValue {
	if i := slices.IndexFunc(attributes, func(a *commonpb.KeyValue) bool { return a.GetKey() == key }); i >= 0 {
		return attributes[i].GetValue()
	}
	return nil
}

// receiver takes OTLP over gRPC and over HTTP.
type receiver struct {
	collector.UnimplementedTraceServiceServer
	overGRPC, overHTTP []string

	mu    sync.Mutex
	spans map[string]span
}

func newReceiver(t *testing.T) *receiver {
	t.Helper()
	r := &receiver{spans: map[string]span{}}
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	testbed.Must(t, err)
	rpc := grpc.NewServer()
	collector.RegisterTraceServiceServer(rpc, r)
	go func() { _ = rpc.Serve(listener) }()
	t.Cleanup(rpc.Stop)

	web := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		var export collector.ExportTraceServiceRequest
		if body, err := io.ReadAll(request.Body); err != nil || request.URL.Path != "/v1/traces" || proto.Unmarshal(body, &export) != nil {
			w.WriteHeader(http.StatusBadRequest)
			return
		}
		_, _ = r.Export(request.Context(), &export)
	}))
	t.Cleanup(web.Close)
	const soon = "OTEL_BSP_SCHEDULE_DELAY=100"
	r.overGRPC = []string{soon, "OTEL_EXPORTER_OTLP_PROTOCOL=grpc", "OTEL_EXPORTER_OTLP_ENDPOINT=http://" + listener.Addr().String()}
	r.overHTTP = []string{soon, "OTEL_EXPORTER_OTLP_ENDPOINT=" + web.URL}
	return r
}

func (r *receiver) Export(_ context.Context, request *collector.ExportTraceServiceRequest) (*collector.ExportTraceServiceResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, origin := range request.GetResourceSpans() {
		for _, scope := range origin.GetScopeSpans() {
			for _, s := range scope.GetSpans() {
				r.spans[string(s.GetSpanId())] = span{s, attribute(origin.GetResource().GetAttributes(), "process.pid").GetIntValue()}
			}
		}
	}
	return &collector.ExportTraceServiceResponse{}, nil
}

// ancestry returns the spans from a trace's root down to a wanted one, or nil while any is missing.
func (r *receiver) ancestry(wanted func(span) bool) []span {
	r.mu.Lock()
	defer r.mu.Unlock()
	var line []span
	for _, s := range r.spans {
		if wanted(s) && (line == nil || s.GetStartTimeUnixNano() < line[0].GetStartTimeUnixNano()) {
			line = []span{s}
		}
	}
	for line != nil && len(line[0].GetParentSpanId()) > 0 {
		parent, received := r.spans[string(line[0].GetParentSpanId())]
		if !received || !slices.Equal(parent.GetTraceId(), line[0].GetTraceId()) {
			return nil
		}
		line = slices.Insert(line, 0, parent)
	}
	return line
}

func (r *receiver) linked(s span) (names []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, link := range s.GetLinks() {
		names = append(names, r.spans[string(link.GetSpanId())].GetName())
	}
	return names
}

func spawnTraced(t *testing.T, p *testbed.Pipeline, otel []string, executable string, args ...string) *process.Process {
	t.Helper()
	return testbed.Spawn(t, testbed.Command(executable, append(p.Env(), otel...), args...))
}

func TestOneTraceRunsThroughThreeProcesses(t *testing.T) {
	t.Parallel()
	cluster := installed(t)
	p, r, widgets := testbed.NewPipeline(t, cluster), newReceiver(t), testbed.NewCRD("Widget")
	cluster.Install(t, widgets)
	self, err := os.Executable()
	testbed.Must(t, err)
	watcher := spawnTraced(t, p, r.overHTTP, testbed.Crdbus(t), "watcher")
	dispatcher := spawnTraced(t, p, r.overGRPC, testbed.Crdbus(t), "dispatcher")
	worker := spawnTraced(t, p, append([]string{tracedGroupVariable + "=" + widgets.Spec.Group}, r.overHTTP...), self)

	// Once one key is held, the first scan is over, and the next object comes as an event.
	cluster.Apply(t, widgets.Object(p.Namespace, "first", nil))
	p.WaitController(t, "traced", func(status protocol.ControllerStatus) bool { return status.Keys.Gated == 1 })
	object := widgets.Object(p.Namespace, "edited", nil)
	cluster.Apply(t, object)
	cluster.Patch(t, object, `{"spec":{"size":2}}`)
	p.WaitController(t, "traced", func(status protocol.ControllerStatus) bool { return status.Keys.Gated == 2 })
	cluster.Install(t, testbed.NewCRDIn(widgets.Spec.Group, "Late"))

	events := func(resource string, kind protocol.EventType) string {
		return "publish " + bus.EventSubject(protocol.KindID{Group: widgets.Spec.Group, Version: "v1", Resource: resource}, kind)
	}
	var line []span
	want := []string{events("widgets", protocol.Added), "hold traced", "queue traced", "reconcile traced", "PATCH"}
	testbed.Eventually(t, func() error {
		line = r.ancestry(func(s span) bool { return strings.HasSuffix(s.attribute("url.path"), "/edited/status") })
		if !slices.EqualFunc(line, want, func(s span, name string) bool { return s.GetName() == name }) {
			return fmt.Errorf("the write's ancestry is %v, want %q", line, want)
		}
		return errors.Join(
			contains(strings.Join(r.linked(line[1]), "\n"), events("widgets", protocol.Modified), events("lates", protocol.Lifecycle)),
			contains(worker.Log(), "trace_id="+hex.EncodeToString(line[0].GetTraceId())))
	})
	for i, origin := range []*process.Process{watcher, dispatcher, dispatcher, worker, worker} {
		if line[i].pid != int64(origin.PID()) {
			t.Errorf("%s comes from process %d, not %d", line[i].GetName(), line[i].pid, origin.PID())
		}
	}
	for i, kind := range map[int]tracepb.Span_SpanKind{0: tracepb.Span_SPAN_KIND_PRODUCER, 2: tracepb.Span_SPAN_KIND_PRODUCER, 3: tracepb.Span_SPAN_KIND_CONSUMER} {
		if s := line[i]; s.GetKind() != kind || s.attribute("messaging.system") != "nats" || s.attribute("messaging.destination.name") == "" {
			t.Errorf("%s does not follow the messaging conventions: %v", s.GetName(), s.Span)
		}
	}
}

func TestADeadCollectorHoldsUpNeitherWorkNorShutdown(t *testing.T) {
	t.Parallel()
	cluster := installed(t)
	p := testbed.NewPipeline(t, cluster)
	silent := testbed.NewTCPProxy(t, testbed.NewNATS(t).Address)
	silent.Freeze()
	// With these time-outs, anything that waited for an export would outlast the test's patience.
	otel := []string{
		"OTEL_EXPORTER_OTLP_ENDPOINT=http://" + silent.Address, "OTEL_BSP_SCHEDULE_DELAY=10", "OTEL_BSP_MAX_QUEUE_SIZE=1",
		"OTEL_EXPORTER_OTLP_TIMEOUT=3600000", "OTEL_BSP_EXPORT_TIMEOUT=3600000",
	}
	watcher, dispatcher := spawnTraced(t, p, otel, testbed.Crdbus(t), "watcher"), spawnTraced(t, p, otel, testbed.Crdbus(t), "dispatcher")
	runWorker(t, p, func(w *workers.Worker) {
		testbed.Must(t, w.Controller("namespaces").For(workers.Resource("v1", "namespaces")).Complete(idle))
	})
	p.WaitController(t, "namespaces", func(status protocol.ControllerStatus) bool { return running(status) && status.Keys.Queued == 0 })
	ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
	defer cancel()
	testbed.Must(t, errors.Join(dispatcher.Terminate(ctx), watcher.Terminate(ctx)))
}

func TestAHookCallContinuesTheTrace(t *testing.T) {
	t.Parallel()
	// Any worker with hooks on would serve the controller, so it gets a cluster of its own.
	cluster := testbed.NewCluster(t, devcluster.Options{})
	p, r, widgets := testbed.NewPipeline(t, cluster), newReceiver(t), testbed.NewCRD("Widget")
	traceparents := make(chan string, 100)
	hook := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		traceparents <- request.Header.Get("traceparent")
		_, _ = io.WriteString(w, `{"status":{},"children":[]}`)
	}))
	t.Cleanup(hook.Close)
	spawnTraced(t, p, r.overHTTP, testbed.Crdbus(t), "run")
	awaitBus(t, p, "Up")

	cluster.Install(t, widgets)
	controller := &unstructured.Unstructured{}
	testbed.Must(t, controller.UnmarshalJSON(fmt.Appendf(nil, `{
		"apiVersion": "metacontroller.k8s.io/v1alpha1", "kind": "CompositeController", "metadata": {"name": "traced"},
		"spec": {
			"generateSelector": true, "parentResource": {"apiVersion": %q, "resource": "widgets"},
			"hooks": {"sync": {"webhook": {"url": %q}}}
		}}`, widgets.GVK().GroupVersion(), hook.URL+"/sync?token=hidden")))
	cluster.Apply(t, controller, widgets.Object(p.Namespace, "a", nil))

	traceparent := receive(t, traceparents)
	testbed.Eventually(t, func() error {
		called := func(leaf span) bool {
			return traceparent == fmt.Sprintf("00-%x-%x-01", leaf.GetTraceId(), leaf.GetSpanId())
		}
		line := r.ancestry(called)
		if len(line) < 3 {
			return fmt.Errorf("traceparent %q leads to %v", traceparent, line)
		}
		if call, parent := line[len(line)-1], line[len(line)-2]; !strings.HasPrefix(parent.GetName(), "reconcile ") || strings.Contains(call.String(), "hidden") {
			return fmt.Errorf("the call is %v, under %q", call.Span, parent.GetName())
		}
		return nil
	})
}
