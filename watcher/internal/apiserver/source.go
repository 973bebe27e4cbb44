package apiserver

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/watcher/internal/mirror"
)

// The forms in which objects are requested, as values of the Accept header.
const (
	whole          = "application/json"
	metadataList   = whole + ";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
	metadataEvents = whole + ";as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
)

// crdFields is a gjson path that picks all of a CRD that the catalog reads.
const crdFields = `{"metadata":metadata.{name,uid,resourceVersion,generation,deletionTimestamp},` +
	`"spec":spec.{group,names,scope,"versions":versions.#.{name,served,subresources,selectableFields}},"status":status.{conditions}}`

// Source lists and watches one kind. Of a Secret it gives only metadata.
func (c *Client) Source(kind protocol.KindID) mirror.Source {
	if kind.IsSecret() {
		return &source{client: c, kind: kind, listAs: metadataList, watchAs: metadataEvents, keep: secretMetadata}
	}
	keep := func(raw string) document.Document { return document.Document(raw) }
	return &source{client: c, kind: kind, listAs: whole, watchAs: whole, keep: keep}
}

// CRDSource lists and watches the CRDs without their schemas, which are nearly all of their size.
func (c *Client) CRDSource() mirror.Source {
	keep := func(raw string) document.Document { return document.Document(gjson.Get(raw, crdFields).Raw) }
	return &source{client: c, kind: protocol.CRDs, listAs: whole, watchAs: whole, keep: keep}
}

type source struct {
	client          *Client
	kind            protocol.KindID
	listAs, watchAs string
	// keep gives what is stored of an object. The result may share the memory of raw.
	keep func(raw string) document.Document

	// Only List uses these. pageSize suits the objects last seen, and is zero before the first page.
	pageSize int
	// buffer serves all the pages of a list.
	buffer bytes.Buffer
}

func (s *source) Another() mirror.Source {
	return &source{client: s.client, kind: s.kind, listAs: s.listAs, watchAs: s.watchAs, keep: s.keep}
}

// request turns off client-go's retries, which would obey a Retry-After of one second. That second
// would be most of the time that a new kind takes to start.
func (s *source) request(accept string) *rest.Request {
	root := "/apis"
	if s.kind.Group == "" {
		root = "/api"
	}
	return s.client.rest.Get().AbsPath(root, s.kind.Group, s.kind.Version, s.kind.Resource).SetHeader("Accept", accept).MaxRetries(0)
}

func (s *source) Watch(ctx context.Context, after string, length time.Duration) (mirror.Stream, error) {
	ctx, cancel := context.WithTimeout(ctx, length+requestTimeout)
	body, err := s.request(s.watchAs).Param("watch", "true").Param("allowWatchBookmarks", "true").
		Param("resourceVersion", after).
		Param("timeoutSeconds", strconv.Itoa(int(length.Seconds()))).Stream(ctx)
	if err != nil {
		cancel()
		return nil, cannot("watch", err)
	}
	return &stream{body: body, lines: bufio.NewReaderSize(body, lineBuffer), cancel: cancel, keep: s.keep}, nil
}

// lineBuffer holds most events whole, so that they are copied only once.
const lineBuffer = 32 << 10

// stream reads a watch, which has one event on each line.
type stream struct {
	body   io.Closer
	lines  *bufio.Reader
	cancel context.CancelFunc
	keep   func(raw string) document.Document
}

func (s *stream) Next() (watch.EventType, document.Document, error) {
	line, err := s.lines.ReadString('\n')
	if err != nil {
		// A broken connection is not yet a failure. The next request shows whether the server is gone.
		return "", "", io.EOF
	}
	eventType, object := splitEvent(line)
	switch eventType {
	case watch.Error:
		return "", "", cannot("watch", statusError(object))
	case watch.Bookmark:
		return eventType, document.Document(object), nil
	default:
		return eventType, s.keep(object), nil
	}
}

// splitEvent shares the line's memory. It spares a pass over the object if the line is laid out as the
// API server's encoder does it, with nothing after the object.
func splitEvent(line string) (_ watch.EventType, object string) {
	eventType := gjson.Get(line, "type").Str
	if rest, ok := strings.CutPrefix(line, `{"type":"`+eventType+`","object":`); ok {
		if object, ok := strings.CutSuffix(rest, "}\n"); ok && strings.HasSuffix(object, "}") {
			return watch.EventType(eventType), object
		}
	}
	return watch.EventType(eventType), gjson.Get(line, "object").Raw
}

func (s *stream) Close() {
	_ = s.body.Close()
	s.cancel()
}

func statusError(raw string) error {
	var status metav1.Status
	if err := json.Unmarshal([]byte(raw), &status); err != nil {
		return err
	}
	return &apierrors.StatusError{ErrStatus: status}
}

func cannot(verb string, err error) error { return fmt.Errorf("cannot %s: %w", verb, err) }
