package observe_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

func TestNoTracingSettingEndsAProcess(t *testing.T) {
	t.Parallel()
	const asProtobuf, asJSON = "application/x-protobuf", "application/json"
	for name, c := range map[string]struct {
		env []string
		// The collector must receive each of exported, and the log must have each of logged.
		exported, logged []string
	}{
		"JSON":             {env: []string{"OTEL_EXPORTER_OTLP_PROTOCOL=http/json"}, exported: []string{asJSON, `"resourceSpans"`}},
		"JSON in capitals": {env: []string{"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL= HTTP/JSON"}, exported: []string{asJSON}},
		"unknown protocol": {[]string{"OTEL_EXPORTER_OTLP_PROTOCOL=smoke"}, []string{asProtobuf}, []string{"smoke", "http/protobuf"}},
		"trailing comma":   {[]string{"OTEL_RESOURCE_ATTRIBUTES=team=payments,"}, []string{"payments"}, []string{"OTEL_RESOURCE_ATTRIBUTES"}},
		"other nonsense": {env: []string{
			"OTEL_TRACES_SAMPLER=often", "OTEL_EXPORTER_OTLP_HEADERS=novalue", "OTEL_EXPORTER_OTLP_TIMEOUT=soon",
			"OTEL_EXPORTER_OTLP_COMPRESSION=zip", "OTEL_BSP_MAX_QUEUE_SIZE=-1", "OTEL_EXPORTER_OTLP_CERTIFICATE=/no/such/file",
		}, exported: []string{asProtobuf}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			received := &testbed.Log{}
			collector := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				fmt.Fprintln(received, r.Header.Get("Content-Type"))
				_, _ = io.Copy(received, r.Body)
			}))
			t.Cleanup(collector.Close)
			cluster := testbed.Shared(t)
			p := testbed.NewPipeline(t, cluster)
			env := slices.Concat(p.Env(), c.env, []string{"OTEL_BSP_SCHEDULE_DELAY=100", "OTEL_EXPORTER_OTLP_ENDPOINT=" + collector.URL})
			watcher := testbed.Spawn(t, testbed.Command(testbed.Crdbus(t), env, "watcher"))
			p.StartDispatcher(t)
			widgets := testbed.NewCRD("Widget")
			runWorker(t, p, func(w *workers.Worker) { testbed.Must(t, w.Controller("widgets").For(widgets.Empty()).Complete(idle)) })
			p.WaitController(t, "widgets", func(c protocol.ControllerStatus) bool { return c.Kinds[0].State == protocol.Absent })
			cluster.Install(t, widgets)

			testbed.Eventually(t, func() error { return contains(received.String(), c.exported...) })
			testbed.Must(t, contains(watcher.Log(), c.logged...))
			testbed.Must(t, watcher.Terminate(t.Context()))
		})
	}
}
