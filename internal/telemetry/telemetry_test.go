package telemetry

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"
)

func TestThrottleLogsADayLongFaultRarelyButNeverStops(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var throttle Throttle
		allowed := 0
		for range 24 * 60 * 60 {
			if throttle.Allow("fault") {
				allowed++
			}
			time.Sleep(time.Second)
		}
		if allowed < 140 || allowed > 150 {
			t.Errorf("%d lines in a day; want about one in ten minutes", allowed)
		}
		if !throttle.Allow("another") {
			t.Error("one fault silenced another")
		}
		for i := range 10 * throttleKeys {
			throttle.Allow(fmt.Sprint(i))
		}
		if kept := throttle.keys.Len(); kept > throttleKeys {
			t.Errorf("keeps %d keys", kept)
		}
	})
}

func TestTracingIsOffWithoutAnEndpoint(t *testing.T) {
	t.Setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "")
	t.Setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "")
	shutdown := Start(t.Context(), "test")
	if Tracing() {
		t.Fatal("tracing is on")
	}
	shutdown(t.Context())
}

func TestTransportPassesOnOnlyAnExistingTrace(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Got", r.Header.Get(traceparentHeader))
	}))
	defer server.Close()
	const valid = "00-0123456789abcdef0123456789abcdef-0123456789abcdef-01"
	for traceparent, want := range map[string]string{valid: valid, "": "", "00-nonsense": ""} {
		request, err := http.NewRequestWithContext(Extract(t.Context(), traceparent), http.MethodPost, server.URL, nil)
		if err != nil {
			t.Fatal(err)
		}
		response, err := Transport(server.Client().Transport).RoundTrip(request)
		if err != nil {
			t.Fatal(err)
		}
		_ = response.Body.Close()
		if got := response.Header.Get("Got"); got != want {
			t.Errorf("within %q, the server got %q", traceparent, got)
		}
	}
}
