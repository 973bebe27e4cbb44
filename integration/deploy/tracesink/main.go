// Tracesink stands in for the trace viewer in tests. It takes OTLP over HTTP, and lists the spans
// that it has received.
package main

import (
	"encoding/hex"
	"encoding/json"
	"io"
	"log"
	"net/http"
	"sync"

	collector "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	"google.golang.org/protobuf/proto"
)

type span struct {
	Trace, Name string
	// Attributes holds the strings among the span's and its resource's.
	Attributes map[string]string
}

type sink struct {
	mu    sync.Mutex
	spans []span
}

func main() {
	s := &sink{}
	http.HandleFunc("POST /v1/traces", s.receive)
	http.HandleFunc("GET /spans", s.list)
	go func() { log.Fatal(http.ListenAndServe(":4318", nil)) }()
	log.Fatal(http.ListenAndServe(":16686", nil))
}

func (s *sink) receive(w http.ResponseWriter, r *http.Request) {
	var request collector.ExportTraceServiceRequest
	body, err := io.ReadAll(r.Body)
	if err == nil {
		err = proto.Unmarshal(body, &request)
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, resource := range request.GetResourceSpans() {
		for _, scope := range resource.GetScopeSpans() {
			for _, received := range scope.GetSpans() {
				attributes := map[string]string{}
				for _, pair := range append(received.GetAttributes(), resource.GetResource().GetAttributes()...) {
					attributes[pair.GetKey()] = pair.GetValue().GetStringValue()
				}
				s.spans = append(s.spans, span{hex.EncodeToString(received.GetTraceId()), received.GetName(), attributes})
			}
		}
	}
}

func (s *sink) list(w http.ResponseWriter, _ *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := json.NewEncoder(w).Encode(s.spans); err != nil {
		log.Print(err)
	}
}
