package apiserver

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/watcher/internal/mirror"
	"github.com/crdbus/crdbus/watcher/internal/store"
)

const largeObjectBytes = 900_000

// largeKind is a source of large objects, and a store for them.
type largeKind struct {
	source mirror.Source
	store  *store.Store
}

func newLargeKind(t testing.TB, count int, ignoresLimit bool) largeKind {
	t.Helper()
	payload := []byte(strings.Repeat("x", largeObjectBytes))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		first, _ := strconv.Atoi(r.FormValue("continue"))
		limit, _ := strconv.Atoi(r.FormValue("limit"))
		end, next := min(first+cmp.Or(limit, count), count), ""
		if ignoresLimit {
			end = count
		}
		if end < count {
			next = strconv.Itoa(end)
		}
		_, _ = io.WriteString(w, `{"items":[`)
		for i := first; i < end; i++ {
			if i > first {
				_, _ = io.WriteString(w, ",")
			}
			_, _ = fmt.Fprintf(w, `{"metadata":{"name":"%d","resourceVersion":"1"},"spec":"`, i)
			_, _ = w.Write(payload)
			_, _ = io.WriteString(w, `"}`)
		}
		_, _ = fmt.Fprintf(w, `],"metadata":{"resourceVersion":"2","continue":%q}}`, next)
	}))
	t.Cleanup(server.Close)
	client, err := New(&rest.Config{Host: server.URL}, 1<<30)
	if err != nil {
		t.Fatal(err)
	}
	announce := func(event protocol.Event, _ document.Document) string {
		t.Errorf("nothing changed, but got %+v", event)
		return ""
	}
	return largeKind{client.Source(things), store.New(store.Options{Custom: true, Announce: announce})}
}

// list fills the store, and gives the number of objects on the largest page.
func (k largeKind) list(t testing.TB) (largest int) {
	t.Helper()
	for request := (mirror.PageRequest{Intern: k.store.Intern}); ; {
		page, err := k.source.List(t.Context(), request)
		if err != nil {
			t.Fatal(err)
		}
		largest = max(largest, len(page.Objects))
		k.store.Replace(store.List{Objects: page.Objects, Version: 2, Continued: request.Continue != "", More: page.Next != ""})
		if page.Next == "" {
			return largest
		}
		request.Continue = page.Next
	}
}

func TestListingLargeObjectsAgainMakesNoSecondCopy(t *testing.T) {
	const count = 90
	kind := newLargeKind(t, count, false)
	if largest := kind.list(t); largest*largeObjectBytes > maxPageBytes {
		t.Errorf("a page had %d objects", largest)
	}
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	kind.list(t)
	runtime.ReadMemStats(&after)
	if allocated := int64(after.TotalAlloc - before.TotalAlloc); allocated > kind.store.Bytes()/2 || kind.store.Len() != count {
		t.Errorf("listing %d objects of %d bytes again allocated %d", kind.store.Len(), kind.store.Bytes(), allocated)
	}
}

func TestAServerThatIgnoresLimitsIsStillListed(t *testing.T) {
	const count = 16
	kind := newLargeKind(t, count, true)
	kind.list(t)
	if kind.store.Len() != count {
		t.Errorf("got %d objects", kind.store.Len())
	}
}

func BenchmarkListAgain(b *testing.B) {
	kind := newLargeKind(b, 130, false)
	kind.list(b)
	b.ReportAllocs()
	b.SetBytes(kind.store.Bytes())
	for b.Loop() {
		kind.list(b)
	}
}
