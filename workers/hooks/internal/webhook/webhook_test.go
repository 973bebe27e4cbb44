package webhook

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/crdbus/crdbus/workers/hooks/internal/api"
	"github.com/crdbus/crdbus/workers/hooks/internal/wire"
)

func serve(t *testing.T, webhook api.Webhook, handler http.HandlerFunc) *Hook {
	t.Helper()
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	webhook.URL = server.URL
	hook, err := New(t.Context(), "sync", &api.Hook{Version: api.V2, Webhook: &webhook}, Options{ControllerKind: "K", ControllerName: t.Name(), MaxReplyBytes: 100})
	if err != nil {
		t.Fatal(err)
	}
	return hook
}

func answer(code int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(code)
		_, _ = io.WriteString(w, body)
	}
}

func TestFailuresNameTheirCauseAndQuoteOnlyWhatIsNotConfidential(t *testing.T) {
	for want, handler := range map[string]http.HandlerFunc{
		"status 500":        answer(500, "hunter2"),
		"status 201":        answer(201, `{"status":{"a":"hunter2"}}`),
		"status 412":        answer(412, "hunter2"),
		"unknown or duplic": answer(200, `{"hunter2":1}`),
		"HTTP": func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			conn, _, _ := http.NewResponseController(w).Hijack()
			_, _ = io.WriteString(conn, "hunter2\r\n\r\n")
			_ = conn.Close()
		},
	} {
		hook := serve(t, api.Webhook{}, handler)
		for _, confidential := range []bool{false, true} {
			err := hook.Call(t.Context(), Call{Confidential: confidential}, &wire.CompositeReply{})
			if text := fmt.Sprint(err); !strings.Contains(text, want) || strings.Contains(text, "hunter2") == confidential {
				t.Errorf("%s, confidential %t: got %v", want, confidential, err)
			}
		}
	}
}

func TestAnEndlessOrStalledReplyIsCutOff(t *testing.T) {
	for _, c := range []struct {
		sent    int
		timeout time.Duration
		want    string
	}{{101, time.Minute, "too large"}, {1, 50 * time.Millisecond, "timed out after 50ms"}} {
		hook := serve(t, api.Webhook{Timeout: metav1.Duration{Duration: c.timeout}}, func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			_, _ = io.WriteString(w, strings.Repeat(" ", c.sent))
			_ = http.NewResponseController(w).Flush()
			<-r.Context().Done()
		})
		if err := hook.Call(t.Context(), Call{Confidential: true}, &wire.CompositeReply{}); !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}

func TestRetryAfter(t *testing.T) {
	inAnHour := time.Now().Add(time.Hour).UTC().Format(http.TimeFormat)
	for header, want := range map[string]time.Duration{"120": 2 * time.Minute, inAnHour: time.Hour, "": 0, "-1": 0, "soon": 0, "Mon, 02 Jan 2006 15:04:05 GMT": 0} {
		hook := serve(t, api.Webhook{}, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Retry-After", header)
			w.WriteHeader(http.StatusTooManyRequests)
		})
		err := hook.Call(t.Context(), Call{}, &wire.CompositeReply{})
		if busy, ok := errors.AsType[*BusyError](err); !ok || busy.After.Round(time.Minute) != want {
			t.Errorf("Retry-After %q: got %#v, want %s", header, busy, want)
		}
	}
}

func TestAStoredReplyIsReusedPerParentUntilItExpires(t *testing.T) {
	full := 0
	hook := serve(t, api.Webhook{ETag: api.ETag{Enabled: true, CacheTimeoutSeconds: 3600}}, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("If-None-Match") == `"v"` {
			w.WriteHeader(http.StatusNotModified)
			return
		}
		full++
		w.Header().Set("ETag", `"v"`)
		_, _ = fmt.Fprintf(w, `{"status":{"n":%d}}`, full)
	})
	expect := func(kind, name string, want int64) {
		t.Helper()
		parent := Parent{schema.GroupVersionKind{Kind: kind}, client.ObjectKey{Name: name}}
		var reply wire.CompositeReply
		if err := hook.Call(t.Context(), Call{Parent: parent}, &reply); err != nil || reply.Status["n"] != want {
			t.Errorf("%v: got %v, %v; want %d", parent, reply.Status, err, want)
		}
	}
	expect("Pod", "a", 1)
	expect("Pod", "b", 2)
	expect("Service", "a", 3)
	expect("Pod", "a", 1)
	hook.etagLifetime = time.Nanosecond
	expect("Pod", "a", 4)
}

func TestRedirectsAreFollowedWithThePayload(t *testing.T) {
	hook := serve(t, api.Webhook{}, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/moved" {
			http.Redirect(w, r, "/moved", http.StatusTemporaryRedirect)
			return
		}
		if r.Header.Get("Content-Type") != "application/json" || r.ContentLength <= 0 || r.Header["Idempotency-Key"] != nil {
			t.Errorf("headers: %v", r.Header)
		}
		_, _ = io.Copy(w, r.Body)
	})
	var reply wire.CompositeReply
	if err := hook.Call(t.Context(), Call{Request: map[string]bool{"finalized": true}}, &reply); err != nil || !reply.Finalized {
		t.Errorf("got %+v, %v", reply, err)
	}
}

func TestMetricsLastAsLongAsTheirController(t *testing.T) {
	exported := func() (names []string) {
		families, err := metrics.Registry.Gather()
		if err != nil {
			t.Fatal(err)
		}
		for _, family := range families {
			if strings.Contains(family.String(), t.Name()) {
				names = append(names, strings.TrimPrefix(family.GetName(), "metacontroller_sync_"))
			}
		}
		return names
	}
	if err := serve(t, api.Webhook{}, answer(200, "{}")).Call(t.Context(), Call{}, &wire.CompositeReply{}); err != nil {
		t.Fatal(err)
	}
	const want = "[dns_duration_histogram_seconds in_flight_requests request_duration_histogram_seconds requests_total tls_duration_histogram_seconds]"
	if got := fmt.Sprint(exported()); got != want {
		t.Errorf("got %s", got)
	}
	ForgetMetrics("K", t.Name())
	if left := exported(); left != nil {
		t.Errorf("left behind: %v", left)
	}
}

func TestAServiceAndItsEndpointAreFound(t *testing.T) {
	webhook := &api.Webhook{Service: &api.Service{Name: "hook", Namespace: "ns"}, Path: new("/sync")}
	address, err := locate(webhook)
	if err != nil || address.String() != "http://hook.ns:80/sync" {
		t.Fatalf("got %v, %v", address, err)
	}
	shared := api.Credentials{BasicAuth: &api.BasicAuth{}}
	endpoints := []api.EndpointConfig{{Host: "hook.ns:8080"}, {Host: "HOOK.ns", Credentials: shared}, {Host: "hook.ns:80"}}
	if credentialsFor(webhook, address, endpoints) != shared {
		t.Error("the first endpoint with the host and port was not chosen")
	}
	webhook.CABundle = &api.CABundle{}
	if credentialsFor(webhook, address, endpoints) != webhook.Credentials {
		t.Error("an endpoint overrode the webhook's own credentials")
	}
}

func TestInvalidWebhooksAreRefused(t *testing.T) {
	const url = "https://hook.invalid"
	for want, webhook := range map[string]api.Webhook{
		"give either url": {Service: &api.Service{Name: "a", Namespace: "b"}},
		"must start with": {URL: "hook/sync"},
		"exactly one":     {URL: url, Credentials: api.Credentials{CABundle: &api.CABundle{}}},
		"no PEM":          {URL: url, Credentials: api.Credentials{CABundle: &api.CABundle{Inline: new("x")}}},
		"use basicAuth":   {URL: url, Credentials: api.Credentials{Authorization: &api.Authorization{Type: "basic"}}},
		"not both":        {URL: url, Credentials: api.Credentials{Authorization: &api.Authorization{}, BasicAuth: &api.BasicAuth{}}},
	} {
		if _, err := New(t.Context(), "sync", &api.Hook{Webhook: &webhook}, Options{}); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestAnErrorNeverQuotesTheHooksOwnCredentials(t *testing.T) {
	const basic = "Basic dXNlcjpodW50ZXIy" // user:hunter2
	for _, c := range []struct {
		authorization, body string
		quoted              bool
	}{
		{"Bearer hunter2", "bad token hunter2", false},
		{"Bearer hunter2", strings.Repeat("x", quotedBytes-4) + "hunter2", false},
		{basic, "bad header " + basic, false},
		{basic, "bad password hunter2", false},
		{basic, "unknown user", true},
	} {
		hook := serve(t, api.Webhook{}, answer(401, c.body))
		hook.authorization = c.authorization
		text := fmt.Sprint(hook.Call(t.Context(), Call{}, &wire.CompositeReply{}))
		if !strings.Contains(text, "status 401") || strings.Contains(text, c.body[:8]) != c.quoted {
			t.Errorf("%s: got %s", c.body, text)
		}
	}
}
