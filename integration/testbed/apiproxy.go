package testbed

import (
	"bytes"
	"context"
	"encoding/pem"
	"io"
	"log"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"k8s.io/client-go/rest"
)

// APIProxy stands between clients and an API server. It records requests, and can slow or stall
// them, answer in the server's place, or be cut. Clients keep their own identity.
type APIProxy struct {
	// Access leads through the proxy.
	Access
	*TCPProxy

	forward *httputil.ReverseProxy
	held    gate
	stalled gate

	mu           sync.Mutex
	requests     []*Request
	delay        time.Duration
	delayed      string
	intercept    Interceptor
	requestDelay time.Duration
	refusals     []*Refusal
	// watches has the function that ends each open watch.
	watches map[*Request]context.CancelCauseFunc
}

// Request is one request that reached an APIProxy.
type Request struct {
	Method string
	Path   string
	Query  url.Values
	// Open is true until the response has ended.
	Open bool
}

// Watch reports whether the request is a watch.
func (r Request) Watch() bool { return r.Query.Get("watch") == "true" || r.Query.Get("watch") == "1" }

// Interceptor answers a request itself, or passes it to the API server through next.
type Interceptor func(w http.ResponseWriter, r *http.Request, next http.Handler)

// NewAPIProxy starts a proxy for access. Given the URLs of further API servers of the same cluster,
// it sends each request to a random server.
func NewAPIProxy(t T, access Access, furtherServers ...string) *APIProxy {
	t.Helper()
	var targets []*url.URL
	for _, server := range append([]string{access.Config.Host}, furtherServers...) {
		target, err := url.Parse(server)
		Must(t, err)
		targets = append(targets, target)
	}
	transport, err := rest.TransportFor(rest.AnonymousClientConfig(access.Config))
	Must(t, err)

	quiet := log.New(io.Discard, "", 0) // broken connections are what the proxy is for
	p := &APIProxy{watches: map[*Request]context.CancelCauseFunc{}}
	p.forward = &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(targets[rand.N(len(targets))])
			// ExpireWatches must see where events end, which compression would hide.
			if (Request{Query: r.In.URL.Query()}).Watch() {
				r.Out.Header.Set("Accept-Encoding", "identity")
			}
		},
		Transport:      transport,
		FlushInterval:  -1,
		ErrorLog:       quiet,
		ModifyResponse: p.slowWatch,
		ErrorHandler:   answerError,
	}
	server := httptest.NewUnstartedServer(http.HandlerFunc(p.serve))
	server.EnableHTTP2 = true
	server.Config.ErrorLog = quiet
	server.StartTLS()
	t.Cleanup(server.Close)
	p.TCPProxy = NewTCPProxy(t, server.Listener.Addr().String())

	config := rest.CopyConfig(access.Config)
	config.Host = "https://" + p.Address
	config.CAData = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	p.Access = NewAccess(t, config)
	return p
}

// Requests returns the requests so far whose path contains part.
func (p *APIProxy) Requests(part string) []Request {
	p.mu.Lock()
	defer p.mu.Unlock()
	var matching []Request
	for _, request := range p.requests {
		if strings.Contains(request.Path, part) {
			matching = append(matching, *request)
		}
	}
	return matching
}

// OpenWatches returns the watches now open whose path contains part.
func (p *APIProxy) OpenWatches(part string) []Request {
	return slices.DeleteFunc(p.Requests(part), func(r Request) bool { return !r.Open || !r.Watch() })
}

// DelayWatches holds back each piece of data of the watches whose path contains part. It replaces
// the previous delay, and zero ends it.
func (p *APIProxy) DelayWatches(part string, delay time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.delayed, p.delay = part, delay
}

// HoldWatches stops the watches whose path contains part from delivering, until release is called.
// It replaces any delay.
func (p *APIProxy) HoldWatches(part string) (release func()) {
	p.DelayWatches(part, 0)
	p.held.shut()
	return p.held.open
}

// Intercept sends all further requests to intercept. Nil ends that.
func (p *APIProxy) Intercept(intercept Interceptor) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.intercept = intercept
}

func (p *APIProxy) serve(w http.ResponseWriter, r *http.Request) {
	// A client stops sending its body once it sees an error status, and ReverseProxy would wait for the rest.
	body, err := io.ReadAll(r.Body)
	if err != nil {
		answerError(w, r, err)
		return
	}
	r.Body = io.NopCloser(bytes.NewReader(body))

	request := &Request{Method: r.Method, Path: r.URL.Path, Query: r.URL.Query(), Open: true}
	ctx, end := context.WithCancelCause(r.Context())
	defer end(nil)
	r = r.WithContext(ctx)
	p.mu.Lock()
	if request.Watch() {
		p.watches[request] = end
	}
	p.requests = append(p.requests, request)
	intercept := p.intercept
	p.mu.Unlock()
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		request.Open = false
		delete(p.watches, request)
	}()

	if err := p.admit(ctx, *request); err != nil {
		answerError(w, r, err)
		return
	}
	if intercept != nil {
		intercept(w, r, p.forward)
		return
	}
	p.forward.ServeHTTP(w, r)
}

func (p *APIProxy) slowWatch(response *http.Response) error {
	r := response.Request
	if !(Request{Query: r.URL.Query()}).Watch() {
		return nil
	}
	response.Body = gatedReader{response.Body, func() error {
		if err := p.stalled.pass(r.Context()); err != nil {
			return err
		}
		p.mu.Lock()
		delay, affected := p.delay, strings.Contains(r.URL.Path, p.delayed)
		p.mu.Unlock()
		if !affected {
			return nil
		}
		time.Sleep(delay)
		return p.held.pass(r.Context())
	}}
	response.Body = expiring(response)
	return nil
}
