// Package webhook calls one hook over HTTP.
//
// A call ends within the hook's time-out and reads no more than a set number of bytes. The error
// of a confidential call quotes nothing that the hook sent.
package webhook

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/goccy/go-json"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/telemetry"
	"github.com/crdbus/crdbus/workers/hooks/internal/api"
	"github.com/crdbus/crdbus/workers/hooks/internal/memo"
	"github.com/crdbus/crdbus/workers/hooks/internal/wire"
)

const (
	defaultTimeout = 10 * time.Second
	etagBudget     = 64 << 20
	quotedBytes    = 512 // of the body of an error status
	// requestBuffer lets a usual request leave in one system call. Few fit in net/http's 4 KiB.
	requestBuffer = 32 << 10
)

// Options are what the hooks of one controller share.
type Options struct {
	ControllerKind, ControllerName string
	Endpoints                      []api.EndpointConfig
	Reader                         client.Reader // for credentials
	MaxReplyBytes                  int64
	Concurrency                    int // idle connections to keep
}

// Hook is safe for concurrent use.
type Hook struct {
	Version api.Version

	name          string
	url           string
	authorization string
	timeout       time.Duration
	strict        bool
	maxReplyBytes int64
	client        *http.Client
	transport     *http.Transport
	etags         *memo.Cache[Parent, taggedReply] // nil when ETags are off
	etagLifetime  time.Duration                    // zero is for ever
}

type taggedReply struct {
	etag   string
	body   []byte
	stored time.Time
}

// Parent identifies whom a call is about. One decorator's parents can be of several kinds.
type Parent struct {
	Kind schema.GroupVersionKind
	Key  client.ObjectKey
}

// Call is one request.
type Call struct {
	Parent       Parent
	Request      any
	Confidential bool // the hook may have seen a Secret
}

// BusyError is a 429. After is zero if the hook named no time in the future.
type BusyError struct{ After time.Duration }

func (*BusyError) Error() string { return "status 429 Too Many Requests" }

// New reads the credentials of the sync, finalize or customize hook. It returns nil if spec
// defines no webhook.
func New(ctx context.Context, name string, spec *api.Hook, options Options) (*Hook, error) {
	if !spec.Defined() {
		return nil, nil
	}
	webhook := spec.Webhook
	address, err := locate(webhook)
	if err != nil {
		return nil, fmt.Errorf("%s hook: %w", name, err)
	}
	credentials := credentialsFor(webhook, address, options.Endpoints)
	tlsConfig, tlsErr := loadTLS(ctx, options.Reader, credentials)
	authorization, authorizationErr := loadAuthorization(ctx, options.Reader, credentials)
	if err := cmp.Or(tlsErr, authorizationErr); err != nil {
		return nil, fmt.Errorf("%s hook: %w", name, err)
	}
	mode := webhook.ResponseUnMarshallMode
	hook := &Hook{
		Version:       cmp.Or(spec.Version, api.V1),
		name:          name,
		url:           address.String(),
		authorization: authorization,
		timeout:       cmp.Or(max(webhook.Timeout.Duration, 0), defaultTimeout),
		strict:        mode == "strict" || mode == "" && spec.Version == api.V2,
		maxReplyBytes: options.MaxReplyBytes,
		transport: &http.Transport{
			Proxy:               http.ProxyFromEnvironment,
			TLSClientConfig:     tlsConfig,
			ForceAttemptHTTP2:   true,
			MaxIdleConnsPerHost: options.Concurrency,
			WriteBufferSize:     requestBuffer,
			IdleConnTimeout:     90 * time.Second,
		},
	}
	hook.client = &http.Client{Transport: telemetry.Transport(instrument(hook.transport, name, address, options))}
	if webhook.ETag.Enabled {
		hook.etags = memo.New[Parent, taggedReply](etagBudget)
		hook.etagLifetime = time.Duration(max(webhook.ETag.CacheTimeoutSeconds, 0)) * time.Second
	}
	return hook, nil
}

func locate(webhook *api.Webhook) (*url.URL, error) {
	text := webhook.URL
	if text == "" {
		service := webhook.Service
		if service == nil || service.Name == "" || service.Namespace == "" || webhook.Path == nil {
			return nil, errors.New("give either url, or path and a service with a name and a namespace")
		}
		text = fmt.Sprintf("%s://%s.%s:%d%s", cmp.Or(service.Protocol, "http"), service.Name, service.Namespace, cmp.Or(service.Port, 80), *webhook.Path)
	}
	address, err := url.Parse(text)
	if err != nil {
		return nil, fmt.Errorf("invalid URL: %w", errors.Unwrap(err)) // the wrapper repeats the URL, password included
	}
	if defaultPorts[address.Scheme] == "" || address.Host == "" {
		return nil, errors.New("invalid URL: it must start with http:// or https:// and name a host")
	}
	return address, nil
}

// Close releases idle connections. A nil hook has none.
func (h *Hook) Close() {
	if h != nil {
		h.transport.CloseIdleConnections()
	}
}

// Call posts the request and decodes the answer into reply.
func (h *Hook) Call(ctx context.Context, call Call, reply wire.Reply) error {
	timed, cancel := context.WithTimeout(ctx, h.timeout)
	defer cancel()
	err := h.exchange(timed, call, reply)
	switch {
	case err == nil:
		return nil
	case ctx.Err() == nil && errors.Is(err, context.DeadlineExceeded):
		return fmt.Errorf("%s hook: timed out after %s", h.name, h.timeout)
	default:
		return fmt.Errorf("%s hook: %w", h.name, err)
	}
}

func (h *Hook) exchange(ctx context.Context, call Call, reply wire.Reply) error {
	payload, err := json.Marshal(call.Request)
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, h.url, bytes.NewReader(payload))
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "application/json")
	// With no value the header is not sent, but net/http now retries on a fresh connection when
	// the hook has closed an idle one. Hooks are called repeatedly by design.
	request.Header["Idempotency-Key"] = nil
	if h.authorization != "" {
		request.Header.Set("Authorization", h.authorization)
	}
	previous := h.taggedReply(call.Parent)
	if previous.etag != "" {
		request.Header.Set("If-None-Match", previous.etag)
	}
	response, err := h.client.Do(request)
	if err != nil {
		return transportError(err, call.Confidential)
	}
	defer func() { _ = response.Body.Close() }()

	switch code := response.StatusCode; {
	case code == http.StatusTooManyRequests:
		return &BusyError{After: retryAfter(response.Header.Get("Retry-After"))}
	case previous.etag != "" && (code == http.StatusNotModified || code == http.StatusPreconditionFailed):
		return h.decode(previous.body, call.Confidential, reply)
	case code != http.StatusOK:
		return h.statusError(response, call.Confidential)
	}
	body, err := h.read(response, call.Confidential)
	if err != nil {
		return err
	}
	if err := h.decode(body, call.Confidential, reply); err != nil {
		return err
	}
	if h.etags != nil {
		latest := taggedReply{etag: response.Header.Get("ETag"), stored: time.Now()}
		if latest.etag != "" {
			latest.body = body
		}
		h.etags.Put(call.Parent, latest, len(latest.etag)+cap(latest.body))
	}
	return nil
}

func (h *Hook) read(response *http.Response, confidential bool) ([]byte, error) {
	if response.ContentLength <= h.maxReplyBytes {
		body, err := io.ReadAll(io.LimitReader(response.Body, h.maxReplyBytes+1))
		if err != nil {
			return nil, transportError(err, confidential)
		}
		if int64(len(body)) <= h.maxReplyBytes {
			return body, nil
		}
	}
	return nil, fmt.Errorf("the reply is too large: the limit is %d bytes", h.maxReplyBytes)
}

func (h *Hook) taggedReply(parent Parent) taggedReply {
	if h.etags == nil {
		return taggedReply{}
	}
	previous, _ := h.etags.Get(parent)
	if h.etagLifetime > 0 && time.Since(previous.stored) > h.etagLifetime {
		return taggedReply{}
	}
	return previous
}

func (h *Hook) decode(body []byte, confidential bool, reply wire.Reply) error {
	err := wire.Decode(body, h.strict, reply)
	if refused, ok := errors.AsType[*wire.Error](err); ok && refused.Detail != nil && !confidential {
		return fmt.Errorf("%w: %w", err, refused.Detail)
	}
	return err
}

func (h *Hook) statusError(response *http.Response, confidential bool) error {
	status := fmt.Sprintf("status %d %s", response.StatusCode, http.StatusText(response.StatusCode))
	withheld := fmt.Errorf("%s (the body is withheld, as it may quote a Secret)", status)
	if confidential {
		return withheld
	}
	// Reading on finds a credential of which the quote would show only the start.
	start, _ := io.ReadAll(io.LimitReader(response.Body, int64(quotedBytes+len(h.authorization))))
	if quotesCredential(start, h.authorization) {
		return withheld
	}
	return fmt.Errorf("%s: %q", status, bytes.TrimSpace(start[:min(len(start), quotedBytes)]))
}

// transportError drops the URL, which may hold a token. net/http quotes what it cannot parse, so
// a confidential call keeps only the errors that are known to quote nothing.
func transportError(err error, confidential bool) error {
	if wrapper, ok := errors.AsType[*url.Error](err); ok {
		err = wrapper.Err
	}
	_, network := errors.AsType[net.Error](err)
	_, certificate := errors.AsType[*tls.CertificateVerificationError](err)
	if !confidential || network || certificate || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, context.Canceled) {
		return err
	}
	return errors.New("the reply is not valid HTTP")
}

func retryAfter(header string) time.Duration {
	if seconds, err := strconv.ParseUint(header, 10, 32); err == nil {
		return time.Duration(seconds) * time.Second
	}
	if date, err := time.Parse(time.RFC1123, header); err == nil {
		return max(time.Until(date), 0)
	}
	return 0
}
