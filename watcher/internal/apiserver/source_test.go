package apiserver

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/watcher/internal/mirror"
	"github.com/crdbus/crdbus/watcher/internal/store"
)

const maxKindBytes = 1000

var things = protocol.KindID{Group: "g", Version: "v1", Resource: "things"}

var firstPage = mirror.PageRequest{Intern: store.New(store.Options{}).Intern}

// answering makes a client whose every request gets one body. The channel has each Accept header.
func answering(t *testing.T, body string) (*Client, <-chan string) {
	t.Helper()
	accepts := make(chan string, 10)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		accepts <- r.Header.Get("Accept")
		_, _ = io.WriteString(w, body)
	}))
	t.Cleanup(server.Close)
	client, err := New(&rest.Config{Host: server.URL}, maxKindBytes)
	if err != nil {
		t.Fatal(err)
	}
	return client, accepts
}

func TestAListThatIsCutShortOrTooLargeIsAnError(t *testing.T) {
	for body, want := range map[string]error{
		`{"metadata":{"resourceVersion":"3"},"items":[{"metadata":{"name":"a"}},`: io.ErrUnexpectedEOF,
		`{"items":["` + strings.Repeat("x", maxKindBytes) + `"]}`:                 mirror.ErrTooLarge,
	} {
		client, _ := answering(t, body)
		if _, err := client.Source(things).List(t.Context(), firstPage); !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}
	}
}

func TestAWatchGivesItsEventsAndThenTheServersError(t *testing.T) {
	client, _ := answering(t, `{"type":"ADDED","object":{"metadata":{"name":"a"}}}`+"\n"+
		`{"type":"ERROR","object":{"kind":"Status","reason":"Expired","code":410}}`+"\n"+`{"type":"ADDED","obj`)
	events, err := client.Source(things).Watch(t.Context(), "1", time.Minute)
	if err != nil {
		t.Fatal(err)
	}
	defer events.Close()
	if _, doc, err := events.Next(); err != nil || doc.Summary().Name != "a" {
		t.Errorf("got %q, %v", doc, err)
	}
	if _, _, err := events.Next(); !apierrors.IsResourceExpired(err) {
		t.Errorf("got %v, want the 410", err)
	}
	if _, doc, err := events.Next(); !errors.Is(err, io.EOF) {
		t.Errorf("half an event gave %q, %v", doc, err)
	}
}

func TestASecretKeepsNothingThatCanHoldItsData(t *testing.T) {
	const secret = `{"data":{"k":"PLANTED"},"metadata":{"name":"s","managedFields":[{"manager":"PLANTED"}],` +
		`"annotations":{"kubectl.kubernetes.io/last-applied-configuration":"PLANTED","crdbus.dev/owner":"o"}}}`
	// This one line serves as a list and as an event.
	client, accepts := answering(t, `{"items":[`+secret+`],"type":"ADDED","object":`+secret+"}\n")
	source := client.Source(protocol.KindID{Version: "v1", Resource: "secrets"})
	page, err := source.List(t.Context(), firstPage)
	if err != nil {
		t.Fatal(err)
	}
	events, err := source.Watch(t.Context(), "1", time.Minute)
	if err != nil {
		t.Fatal(err)
	}
	defer events.Close()
	_, watched, _ := events.Next()

	for _, doc := range append(page.Objects, watched) {
		if strings.Contains(string(doc), "PLANTED") || doc.Field(`metadata.annotations.crdbus\.dev/owner`) != "o" {
			t.Errorf("got %s", doc)
		}
		if accept := <-accepts; !strings.Contains(accept, "as=PartialObjectMetadata") {
			t.Errorf("asked for %q", accept)
		}
	}
}
