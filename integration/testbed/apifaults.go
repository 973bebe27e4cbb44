package testbed

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// The faults in this file combine with each other and with an Interceptor. A request is first
// stalled, then delayed, then refused or intercepted.

// DelayRequests makes each further request wait before it reaches the API server. The events of an
// open watch are not delayed. Zero ends that.
func (p *APIProxy) DelayRequests(delay time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.requestDelay = delay
}

// Stall holds every request, and the events of every watch, until release is called. Connections
// stay healthy, as they do when etcd stalls.
func (p *APIProxy) Stall() (release func()) {
	p.stalled.shut()
	return p.stalled.open
}

// Refusal is an error that an APIProxy gives in the API server's place.
type Refusal struct {
	// Code is the HTTP status.
	Code int
	// RetryAfter, unless it is zero, is sent as Retry-After, in whole seconds.
	RetryAfter time.Duration
	// When chooses the requests. Calls never overlap, so it may count, but it must not call the proxy.
	When func(Request) bool
}

// Refuse answers the requests that the refusal chooses with its error, until stop is called.
func (p *APIProxy) Refuse(refusal Refusal) (stop func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refusals = append(p.refusals, &refusal)
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.refusals = slices.DeleteFunc(p.refusals, func(r *Refusal) bool { return r == &refusal })
	}
}

// ExpireWatches ends the open watches whose path contains part with 410 Gone, as a compaction does,
// and returns their number. What HoldWatches has kept back is dropped, so that only a list can find
// it. A watch that is not in JSON just breaks.
func (p *APIProxy) ExpireWatches(part string) (expired int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for request, end := range p.watches {
		if strings.Contains(request.Path, part) {
			end(errExpired)
			expired++
		}
	}
	return expired
}

var errExpired = apierrors.NewResourceExpired("too old resource version")

// admit applies the stall, the delay and the refusals. It returns nil if the request may go on.
func (p *APIProxy) admit(ctx context.Context, request Request) error {
	if err := p.stalled.pass(ctx); err != nil {
		return err
	}
	p.mu.Lock()
	delay := p.requestDelay
	p.mu.Unlock()
	if delay > 0 {
		select {
		case <-time.After(delay):
		case <-ctx.Done():
			return ctx.Err()
		}
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	for _, refusal := range p.refusals {
		if refusal.When(request) {
			seconds := int(refusal.RetryAfter.Seconds())
			return apierrors.NewGenericServerResponse(refusal.Code, request.Method, schema.GroupResource{}, "", "refused by the proxy", seconds, false)
		}
	}
	return nil
}

// answerError gives the API server's own form to an error that has one.
func answerError(w http.ResponseWriter, r *http.Request, err error) {
	var refused *apierrors.StatusError
	if !errors.As(err, &refused) && !errors.As(context.Cause(r.Context()), &refused) {
		w.WriteHeader(http.StatusBadGateway)
		return
	}
	if seconds, ok := apierrors.SuggestsClientDelay(refused); ok {
		w.Header().Set("Retry-After", strconv.Itoa(seconds))
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(int(refused.Status().Code))
	_, _ = w.Write(encodeStatus(refused))
}

func encodeStatus(err *apierrors.StatusError) []byte {
	status := err.Status()
	status.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}
	encoded, _ := json.Marshal(status) // a Status always encodes
	return encoded
}

// expiringWatch passes on a JSON watch in whole events, so that a 410 can follow any of them.
type expiringWatch struct {
	io.Closer
	events  *bufio.Reader
	expired func() bool
	unread  []byte
	err     error
}

func expiring(response *http.Response) io.ReadCloser {
	if !strings.HasPrefix(response.Header.Get("Content-Type"), "application/json") {
		return response.Body
	}
	expired := func() bool { return errors.Is(context.Cause(response.Request.Context()), errExpired) }
	return &expiringWatch{Closer: response.Body, events: bufio.NewReaderSize(response.Body, 32<<10), expired: expired}
}

func (w *expiringWatch) Read(buffer []byte) (int, error) {
	if len(w.unread) == 0 && w.err == nil {
		w.unread, w.err = w.events.ReadBytes('\n')
		// Whole events that have arrived too go along, since each Read costs the proxy a flush.
		arrived, _ := w.events.Peek(w.events.Buffered())
		whole := arrived[:bytes.LastIndexByte(arrived, '\n')+1]
		w.unread = append(w.unread, whole...)
		_, _ = w.events.Discard(len(whole))
		if w.expired() {
			w.unread, w.err = fmt.Appendf(nil, `{"type":"ERROR","object":%s}`+"\n", encodeStatus(errExpired)), io.EOF
		}
	}
	if len(w.unread) == 0 {
		return 0, w.err
	}
	n := copy(buffer, w.unread)
	w.unread = w.unread[n:]
	return n, nil
}
