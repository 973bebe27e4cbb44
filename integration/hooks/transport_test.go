package hooks

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/crdbus/crdbus/integration/testbed"
)

func timers(f *fixture) {
	f.composite(``)
	f.setParent(`sync: {resyncAfterSeconds: 0.1}`)
	f.expectCalls(6)
	f.setParent(`sync: {}`)
	f.composite(`resyncPeriodSeconds: 0`)
	f.expectCall("sync", `controller: {spec: {resyncPeriodSeconds: 0}}, parent: {status: {observedGeneration: 2}}`)
	f.expectCalls(3)
}

// pastAnyBackoff is a number of failed calls that takes under ten seconds if no wait exceeds one,
// and minutes if the waits go on doubling from 5 ms.
const pastAnyBackoff = 16

func periodCapsBackoff(f *fixture) {
	f.answer(writing(http.StatusInternalServerError, ""))
	f.composite(`resyncPeriodSeconds: 1`)
	f.setParent(``)
	f.expectCalls(pastAnyBackoff)
}

func timerCapsBackoffOfAChild(f *fixture) {
	f.composite(``)
	f.setParent(`sync: {resyncAfterSeconds: 1, children: [{$PART, metadata: {name: Invalid}}]}`)
	f.expectCalls(pastAnyBackoff)
}

func TestATimerCapsTheBackoffOfAFailingHookOnAnyReplica(t *testing.T) {
	t.Parallel()
	i := newInstallation(t)
	f := newFixture(t, i.engine)
	f.composite(``)
	f.setParent(`sync: {resyncAfterSeconds: 1}`)
	f.sync()
	f.answer(writing(http.StatusInternalServerError, ""))
	// The new worker has never seen a reply.
	testbed.Must(t, i.worker.Terminate(t.Context()))
	i.spawnWorker(t)
	f.expectCalls(pastAnyBackoff)
}

// rotation has a hook that takes one token, and returns what gives it and the Secret another.
func rotation(f *fixture) (rotate func(token string)) {
	var accepted atomic.Value
	f.answer(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != accepted.Load() {
			http.Error(w, "wrong token", http.StatusUnauthorized)
			return
		}
		_, _ = io.WriteString(w, "{}")
	})
	rotate = func(token string) {
		accepted.Store("Bearer " + token)
		f.setParent(`token: ` + token)
		f.apply(secret + `, metadata: {name: token}, stringData: {k: ` + token + `}`)
	}
	cluster.Install(f, f.things)
	rotate("first")
	f.composite(`hooks: {sync: {webhook: {url: $URL/sync, authorization: {secretRef: {name: token, namespace: $ID, key: k}}}}}`)
	f.expect(f.parent, `status: {observedGeneration: 1}`)
	return rotate
}

func TestRotatedCredentialsAreTakenUpAndBrokenOnesAreNot(t *testing.T) {
	f := parallel(t)
	rotate := rotation(f)
	rotate("second")
	f.expect(f.parent, `status: {observedGeneration: 2}`)

	testbed.Mentions(t, f.engine.Metrics(t), `metacontroller_sync_in_flight_requests{controller_name="`+f.id)

	status := f.status()
	f.remove(f.ref(secret, "token"))
	status.expectState("Running", "StaleCredentials")
	f.setParent(`token: unchanged`)
	f.expect(f.parent, `status: {observedGeneration: 3}`)
	rotate("third")
	f.expect(f.parent, `status: {observedGeneration: 4}`)
	status.expectState("Running")
}

func ignoredStatusChanges(f *fixture) {
	f.decorator(`resources: [{$THINGS, ignoreStatusChanges: true}]`)
	f.setParent(`sync: {}`)
	f.sync()
	// Starting up may bring a resync or two, so it is enough that most changes go unseen.
	before := len(f.callsTo("sync"))
	const changes = 10
	for i := range changes {
		f.patchStatus(f.parent, fmt.Sprint("count: ", i))
		time.Sleep(quiet / changes)
	}
	if calls := len(f.callsTo("sync")) - before; calls > 2 {
		f.Errorf("%d status changes caused %d syncs", changes, calls)
	}
	f.checkpoint()
}

func etags(f *fixture) {
	var full atomic.Int32
	reply := f.replying(`children: [{$PART, metadata: {name: a}}]`)
	f.answer(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("If-None-Match") == `"one"` {
			w.WriteHeader(http.StatusPreconditionFailed)
			return
		}
		full.Add(1)
		w.Header().Set("ETag", `"one"`)
		reply(w, r)
	})
	f.composite(`hooks: {sync: {webhook: {url: $URL/sync, etag: {enabled: true}}}}`)
	f.setParent(``)
	f.remove(f.expect(f.part("a"), ""))
	f.expect(f.part("a"), "")
	if full.Load() != 1 {
		f.Errorf("the hook sent %d full replies", full.Load())
	}
	f.checkpoint()
}

func failuresAreRetried(f *fixture) {
	var calls atomic.Int32
	var refused atomic.Pointer[time.Time]
	reply := f.replying(`status: {done: true}`)
	f.answer(func(w http.ResponseWriter, r *http.Request) {
		switch calls.Add(1) {
		case 1, 2:
			http.Error(w, "out of order", http.StatusInternalServerError)
		case 3:
			refused.Store(new(time.Now()))
			w.Header().Set("Retry-After", "2")
			w.WriteHeader(http.StatusTooManyRequests)
		default:
			if waited := time.Since(*refused.Load()); waited < 2*time.Second {
				f.Errorf("called again after %s", waited)
			}
			reply(w, r)
		}
	})
	f.composite(``)
	f.expectEvent(f.controller, "Started", "")
	f.setParent(``)
	f.expect(f.parent, `status: {done: true}`)
	f.expectEvent(f.parent, "SyncError", "out of order")
	if events := cluster.Events(f, f.parent); len(events) != 1 {
		f.Errorf("a 429 needs no Event: %q", events)
	}
	want := f.expand(`metacontroller_sync_requests_total{code="500",controller_name="$ID",controller_type="CompositeController",method="post",url="$URL/sync"} 2`)
	if !strings.Contains(f.engine.Metrics(f), want) {
		f.Errorf("no %s among the metrics", want)
	}
}

func strictReplies(f *fixture) {
	f.composite(`hooks: {sync: {version: v2, webhook: {url: $URL/sync}}}`)
	f.setParent(`sync: {misspelt: 1, status: {done: true}}`)
	f.expectEvent(f.parent, "SyncError", "misspelt")
	f.expectNow(f.parent, `status: null`)
	f.composite(`hooks: {sync: {version: v2, webhook: {url: $URL/sync, responseUnMarshallMode: loose}}}`)
	f.expect(f.parent, `status: {done: true}`)
	f.checkpoint()
}

func credentials(f *fixture) {
	server := httptest.NewUnstartedServer(f)
	server.TLS = &tls.Config{ClientAuth: tls.RequireAnyClientCert}
	server.StartTLS()
	f.Cleanup(server.Close)
	f.url = server.URL
	key, err := x509.MarshalPKCS8PrivateKey(server.TLS.Certificates[0].PrivateKey)
	testbed.Must(f, err)
	asData := func(kind string, der []byte) string {
		return base64.StdEncoding.EncodeToString(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}))
	}
	certificate := asData("CERTIFICATE", server.Certificate().Raw)

	const reference = "secretRef: {name: credentials, namespace: $ID}"
	f.composite(`endpointConfigs: [{host: "` + server.Listener.Addr().String() + `", caBundle: {` + reference + `}, clientTLS: {` + reference + `}, basicAuth: {` + reference + `}}],
		hooks: {$CUSTOMIZE, sync: {webhook: {url: $URL/sync, caBundle: {configMapRef: {name: ca, namespace: $ID, key: pem}}, clientTLS: {` + reference + `},
			authorization: {secretRef: {name: credentials, namespace: $ID, key: token}}}}}`)
	f.setParent(``)
	f.expectEvent(f.controller, "CreateError", "")
	text, _ := base64.StdEncoding.DecodeString(certificate)
	f.apply(configMap + `, metadata: {name: ca}, data: {pem: ` + encode(strings.ReplaceAll(string(text), "\n", "\r\n")) + `}`)
	f.apply(secret + `, metadata: {name: credentials}, stringData: {token: "abc\r\n", username: "user\n", password: pass},
		data: {ca.crt: ` + certificate + `, tls.crt: ` + certificate + `, tls.key: ` + asData("PRIVATE KEY", key) + `}`)
	for hook, want := range map[string]string{"sync": "Bearer abc", "customize": "Basic dXNlcjpwYXNz"} {
		if got := f.expectCall(hook, `parent: "*"`).header.Get("Authorization"); got != want {
			f.Errorf("the %s hook got Authorization %q, want %q", hook, got, want)
		}
	}
}

func writing(code int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", strconv.Itoa(len(body)))
		w.WriteHeader(code)
		_, _ = io.WriteString(w, body)
	}
}

func hanging(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }

func TestABadReplyChangesNoChildAndIsNamedOnTheParent(t *testing.T) {
	f := parallel(t)
	f.composite(`hooks: {sync: {webhook: {url: $URL/sync, timeout: 3s}}}`)
	f.setParent(`sync: {children: [{$PART, metadata: {name: a}}]}`)
	a := f.expect(f.part("a"), "")
	for i, c := range []struct {
		cause   string
		handler http.HandlerFunc
	}{
		{"timed out after 3s", hanging},
		{"status 204", writing(http.StatusNoContent, "")},
		{"malformed JSON", writing(http.StatusOK, `{"children": [`)},
		{"not a JSON object", writing(http.StatusOK, `null`)},
		{"children[0] is null", writing(http.StatusOK, `{"children": [null]}`)},
		{"too large", writing(http.StatusOK, "{}"+strings.Repeat(" ", 32<<20))},
	} {
		f.answer(c.handler)
		f.patch(f.parent, fmt.Sprintf(`metadata: {annotations: {attempt: "%d"}}`, i))
		f.expectEvent(f.parent, "SyncError", c.cause)
		f.answer(nil)
		f.sync()
	}
	f.expectUntouched(a)
}

func TestAHangingHookDelaysNoOtherController(t *testing.T) {
	stuck := parallel(t)
	release := make(chan struct{})
	defer close(release)
	stuck.answer(func(http.ResponseWriter, *http.Request) { <-release })
	stuck.composite(`hooks: {sync: {webhook: {url: $URL/sync, timeout: 10m}}}`)
	for i := range 8 {
		cluster.Apply(t, stuck.things.Object(stuck.id, fmt.Sprint("p", i), nil))
	}
	stuck.expectCall("sync", `parent: "*"`)
	stuck.composite(`resyncPeriodSeconds: 60`) // now it is also waiting to stop

	f := newFixture(t, crdbus)
	f.composite(``)
	f.setParent(`sync: {children: [{$PART, metadata: {name: a}}]}`)
	f.expect(f.part("a"), "")
}

func TestA429WithoutRetryAfterBacksOff(t *testing.T) {
	f := parallel(t)
	f.answer(writing(http.StatusTooManyRequests, ""))
	f.composite(``)
	f.setParent(``)
	f.expectCalls(9) // the waits double from 5 ms, and are now about a second
	before := len(f.callsTo("sync"))
	time.Sleep(quiet)
	if calls := len(f.callsTo("sync")) - before; calls > 2 {
		t.Errorf("%d more calls within %s", calls, quiet)
	}
	f.expectNoErrors(f.parent)
}

func TestSecretsStayOutOfAnnotationsEventsAndLogs(t *testing.T) {
	f := parallel(t)
	const password = "correct horse"
	encoded := base64.StdEncoding.EncodeToString([]byte(password))
	f.composite(`childResources: [{apiVersion: v1, resource: secrets, updateStrategy: {method: InPlace}}]`)
	f.setParent(`sync: {children: [{` + secret + `, metadata: {name: s}, stringData: {kept: first, dropped: a}}]}`)
	f.expect(f.ref(secret, "s"), `data: {dropped: "*"}`)
	f.setParent(`sync: {children: [{` + secret + `, metadata: {name: s}, stringData: {kept: ` + password + `}}]}`)
	s := f.expect(f.ref(secret, "s"), `data: {kept: `+encoded+`, dropped: null}`)
	f.expectRest()

	for cause, handler := range map[string]http.HandlerFunc{
		"status 500":     writing(http.StatusInternalServerError, password),
		"malformed JSON": writing(http.StatusOK, `{"`+password),
		"422 Invalid":    f.replying(`children: [{` + secret + `, metadata: {name: s, labels: {a: ` + password + `}}}]`),
	} {
		f.answer(handler)
		f.patch(f.parent, `metadata: {annotations: {attempt: `+cause+`}}`)
		f.expectEvent(f.parent, "SyncError", cause)
		f.answer(nil)
		f.sync()
	}
	for place, text := range map[string]string{"annotations": encode(s.GetAnnotations()), "Events": encode(cluster.Events(f, f.parent)), "log": crdbus.Log()} {
		if strings.Contains(text, password) || strings.Contains(text, encoded) {
			t.Errorf("the password is in the %s", place)
		}
	}
}
