package watcher

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"time"

	"github.com/tidwall/gjson"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	apiwatch "k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"

	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	pageSize       = 500
	requestTimeout = time.Minute
)

var errTooLarge = errors.New("the kind's objects exceed the watcher's limit; raise --max-kind-bytes")

// apiServer lists and watches as raw JSON. Decoding objects only to encode them again for the bus
// would be most of the watcher's work.
type apiServer struct {
	discovery *discovery.DiscoveryClient
	rest      rest.Interface
}

func newAPIServer(config *rest.Config) (*apiServer, error) {
	config = rest.CopyConfig(config)
	config.QPS, config.Timeout, config.DisableCompression = -1, 0, true
	config.WarningHandlerWithContext = rest.NoWarnings{}
	// Built apart from the discovery client, whose default time-out would cut watches short.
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
	return &apiServer{discovery: discoveryClient, rest: raw}, nil
}

// request does not retry: a Retry-After of one second is most of a new kind's delay.
func (a *apiServer) request(kind protocol.KindID, as string) *rest.Request {
	accept, root := "application/json", "/apis"
	if as != "" {
		accept += ";as=" + as + ";g=meta.k8s.io;v=v1"
	}
	if kind.Group == "" {
		root = "/api"
	}
	return a.rest.Get().AbsPath(root, kind.Group, kind.Version, kind.Resource).SetHeader("Accept", accept).MaxRetries(0)
}

type listOptions struct {
	limit        int
	next         string
	metadataOnly bool
	maxBytes     int64
}

type page struct {
	items   []gjson.Result
	version uint64
	next    string
}

// list reads one page of a consistent list.
func (a *apiServer) list(ctx context.Context, kind protocol.KindID, opts listOptions) (page, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	as := ""
	if opts.metadataOnly || kind.IsSecret() {
		as = "PartialObjectMetadataList"
	}
	request := a.request(kind, as).Param("limit", strconv.Itoa(opts.limit))
	if opts.next != "" {
		request.Param("continue", opts.next)
	}
	body, err := request.Stream(ctx)
	if err != nil {
		return page{}, verbError{"list", err}
	}
	defer func() { _ = body.Close() }()
	data, err := io.ReadAll(io.LimitReader(body, opts.maxBytes+1))
	if err != nil {
		return page{}, verbError{"list", err}
	}
	if int64(len(data)) > opts.maxBytes {
		return page{}, errTooLarge
	}
	// A server that fails while it streams a list has already said 200.
	if !gjson.ValidBytes(data) {
		return page{}, verbError{"list", io.ErrUnexpectedEOF}
	}
	var result page
	gjson.ParseBytes(data).ForEach(func(name, value gjson.Result) bool {
		switch name.Str {
		case "items":
			result.items = value.Array()
		case "metadata":
			result.version, result.next = protocol.ParseVersion(value.Get("resourceVersion").Str), value.Get("continue").Str
		}
		return true
	})
	return result, nil
}

// watch calls opened once the server has accepted the watch, and then handle for each event. It
// returns nil when the server ends the watch.
func (a *apiServer) watch(ctx context.Context, kind protocol.KindID, from uint64, length time.Duration,
	opened func(), handle func(apiwatch.EventType, string) error,
) error {
	ctx, cancel := context.WithTimeout(ctx, length+requestTimeout)
	defer cancel()
	as := ""
	if kind.IsSecret() {
		as = "PartialObjectMetadata"
	}
	body, err := a.request(kind, as).Param("watch", "true").Param("allowWatchBookmarks", "true").
		Param("resourceVersion", strconv.FormatUint(from, 10)).
		Param("timeoutSeconds", strconv.Itoa(int(length.Seconds()))).Stream(ctx)
	if err != nil {
		return verbError{"watch", err}
	}
	defer func() { _ = body.Close() }()
	opened()
	for lines := bufio.NewReader(body); ; {
		line, err := lines.ReadString('\n')
		if err != nil {
			// The next request tells a broken connection from a server that is gone.
			return nil
		}
		typ, object := apiwatch.EventType(gjson.Get(line, "type").Str), gjson.Get(line, "object").Raw
		if typ == apiwatch.Error {
			var status metav1.Status
			if err := json.Unmarshal([]byte(object), &status); err != nil {
				return verbError{"watch", err}
			}
			return verbError{"watch", &apierrors.StatusError{ErrStatus: status}}
		}
		if err := handle(typ, object); err != nil {
			return err
		}
	}
}

type verbError struct {
	verb string
	err  error
}

func (e verbError) Error() string { return fmt.Sprintf("cannot %s: %v", e.verb, e.err) }
func (e verbError) Unwrap() error { return e.err }
