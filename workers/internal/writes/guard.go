// Package writes guards a worker's writes to the API server, and remembers them for later reads.
// It guarantees:
//
//   - No write is sent before its author allows it, and each retry asks again.
//   - Every write that may have changed something ends in a mark, by which the watcher can tell that
//     it has seen the write, or else is known to need a fence.
//   - A dry run, and a write that the API server refused, leave neither.
package writes

import (
	"context"
	"net/http"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// Author is whoever makes a request.
type Author interface {
	// NoteRequest is called for every request, reads included.
	NoteRequest(schema.GroupResource)
	// StartWrite returns nil once a write may be sent. Exactly one call of EndWrite then follows.
	StartWrite(context.Context, schema.GroupResource) error
	EndWrite(Write)
}

// Write is a request that was sent, with what came of it.
type Write struct {
	Resource schema.GroupResource
	Effect
	// Stored is the metadata of the object as it now is. It is nil unless the answer showed that.
	Stored  *metav1.ObjectMeta
	request *http.Request
}

// Guard is an HTTP transport. It sits there, and not in a Kubernetes client, so that it covers the
// retries that client-go makes by itself, and every client that is made from the worker's config.
type Guard struct {
	// Prefix is the path in the API server's URL. It is "" unless a proxy stands before the server.
	Prefix   string
	AuthorOf func(context.Context) Author
	Next     http.RoundTripper
}

// RoundTrip implements http.RoundTripper.
func (g *Guard) RoundTrip(request *http.Request) (*http.Response, error) {
	author := g.AuthorOf(request.Context())
	to := targetOf(g.Prefix, request.URL.Path)
	author.NoteRequest(to.resource)
	if request.Method == http.MethodGet || request.Method == http.MethodHead {
		return g.Next.RoundTrip(request)
	}
	if err := author.StartWrite(request.Context(), to.resource); err != nil {
		if request.Body != nil {
			_ = request.Body.Close() // A RoundTripper must close the body even when it sends nothing.
		}
		return nil, err
	}
	write := Write{Resource: to.resource, request: request}
	defer func() { author.EndWrite(write) }()

	response, err := g.Next.RoundTrip(request)
	dryRun, known := isDryRun(to, request)
	switch {
	case to.resource.Resource == "" || dryRun:
		return response, err
	case err != nil:
		write.NeedsFence = !neverSent(err)
		return nil, err
	case response.StatusCode < http.StatusOK || response.StatusCode >= http.StatusMultipleChoices:
		if write.NeedsFence, err = mayHaveStored(to, request.Method, response); err != nil {
			return nil, err
		}
		return response, nil
	case !known:
		write.NeedsFence = true
		return response, nil
	}
	write.Effect, write.Stored, err = effectOf(to, request.Method, response)
	if err != nil {
		return nil, err
	}
	return response, nil
}

// WrappedRoundTripper lets client-go find the connection beneath.
func (g *Guard) WrappedRoundTripper() http.RoundTripper { return g.Next }
