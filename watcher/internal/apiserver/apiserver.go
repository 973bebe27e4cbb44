// Package apiserver makes the watcher's requests to the API server. It guarantees:
//
//   - Objects stay raw JSON. Decoding them only to encode them again for the bus would be most of
//     the watcher's work.
//   - The data of a Secret is never requested, and no metadata that could quote it is returned.
//   - A list that was cut short is an error, never a shorter list.
//   - A page is bounded in bytes as well as in objects, if the server pages at all.
//   - Every request has a time limit, and no request that failed is retried here.
package apiserver

import (
	"context"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
)

// requestTimeout bounds one page of a list, one round of discovery, and a watch that overruns its length.
const requestTimeout = time.Minute

// Client reaches one API server.
type Client struct {
	discovery *discovery.DiscoveryClient
	rest      rest.Interface
	// maxBytes bounds one page of a list.
	maxBytes int64
}

// New makes a client that fails with mirror.ErrTooLarge on a page of more than maxBytes.
func New(config *rest.Config, maxBytes int64) (*Client, error) {
	config = rest.CopyConfig(config)
	config.QPS = -1
	config.Timeout = 0
	config.DisableCompression = true
	config.WarningHandlerWithContext = rest.NoWarnings{}
	// The discovery client would make an HTTP client whose time-out cuts watches short.
	httpClient, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, err
	}
	streaming := rest.CopyConfig(config)
	streaming.NegotiatedSerializer = scheme.Codecs.WithoutConversion()
	raw, err := rest.UnversionedRESTClientForConfigAndClient(streaming, httpClient)
	if err != nil {
		return nil, err
	}
	discoveryClient, err := discovery.NewDiscoveryClientForConfigAndClient(config, httpClient)
	if err != nil {
		return nil, err
	}
	return &Client{discovery: discoveryClient, rest: raw, maxBytes: maxBytes}, nil
}

// Discover lists the resources that are served. A group version that does not answer is no error,
// but is named in failed.
func (c *Client) Discover(ctx context.Context) (_ []*metav1.APIResourceList, failed map[schema.GroupVersion]error, _ error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	_, lists, err := c.discovery.ServerGroupsAndResourcesWithContext(ctx)
	failed, partial := discovery.GroupDiscoveryFailedErrorGroups(err)
	if err != nil && !partial {
		return nil, nil, err
	}
	return lists, failed, nil
}
