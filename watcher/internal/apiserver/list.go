package apiserver

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"strconv"
	"strings"
	"unsafe"

	"github.com/tidwall/gjson"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/watcher/internal/mirror"
	"github.com/crdbus/crdbus/watcher/internal/store"
)

// The API server bounds a page only in objects. So each page asks for as many as should make
// wantedPageBytes, and one that passes maxPageBytes is dropped for a smaller one.
const (
	maxPageSize     = 500
	wantedPageBytes = 6 << 20
	maxPageBytes    = 2 * wantedPageBytes
)

var errNoPast = errors.New("the API server does not show the objects at a past resourceVersion")

func (s *source) List(ctx context.Context, request mirror.PageRequest) (mirror.Page, error) {
	raw, err := s.readBoundedPage(ctx, request)
	if err != nil || raw.next == "" {
		s.buffer = bytes.Buffer{}
	}
	if err != nil {
		return mirror.Page{}, err
	}
	page := mirror.Page{
		Objects:         make([]document.Document, len(raw.items)),
		ResourceVersion: strings.Clone(raw.resourceVersion), Next: strings.Clone(raw.next),
	}
	for i, item := range raw.items {
		page.Objects[i] = request.Intern(s.keep(item.Raw))
	}
	return page, nil
}

func (s *source) readBoundedPage(ctx context.Context, request mirror.PageRequest) (rawPage, error) {
	query := pageQuery{accept: s.listAs, next: request.Continue, at: request.At, maxBytes: s.client.maxBytes}
	if request.Unpaged {
		return s.readPage(ctx, query, &s.buffer)
	}
	for {
		query.limit = cmp.Or(s.pageSize, maxPageSize)
		query.maxBytes = s.client.maxBytes
		if query.limit > 1 {
			query.maxBytes = min(query.maxBytes, maxPageBytes)
		}
		raw, err := s.readPage(ctx, query, &s.buffer)
		if len(raw.items) > 0 {
			s.pageSize = min(max(len(raw.items)*wantedPageBytes/s.buffer.Len(), 1), maxPageSize)
		}
		if !errors.Is(err, mirror.ErrTooLarge) || query.maxBytes == s.client.maxBytes {
			return raw, err
		}
		s.pageSize = max(min(s.pageSize, query.limit/2), 1)
		if len(raw.items) > query.limit {
			s.pageSize = 1 // The server ignores limits, and only a request for one object may bring any size.
		}
	}
}

func (s *source) VersionList(ctx context.Context, limit int, next string) (store.VersionList, error) {
	raw, err := s.readPage(ctx, pageQuery{accept: metadataList, limit: limit, next: next, maxBytes: s.client.maxBytes}, &bytes.Buffer{})
	if err != nil {
		return store.VersionList{}, err
	}
	versions := store.VersionList{
		Version: protocol.ParseVersion(raw.resourceVersion), Objects: make(map[string]string, len(raw.items)),
		Complete: next == "" && raw.next == "", Next: strings.Clone(raw.next),
	}
	for _, item := range raw.items {
		object := document.Document(item.Raw).Summary()
		versions.Objects[strings.Clone(object.String())] = strings.Clone(object.ResourceVersion)
	}
	return versions, nil
}

func (s *source) CountAt(ctx context.Context, version uint64) (int, error) {
	raw, err := s.readPage(ctx, pageQuery{accept: metadataList, limit: 1, at: version, maxBytes: s.client.maxBytes}, &bytes.Buffer{})
	if err != nil {
		return 0, err
	}
	if protocol.ParseVersion(raw.resourceVersion) != version || (raw.next != "" && raw.remaining == 0) {
		return 0, errNoPast
	}
	return len(raw.items) + raw.remaining, nil
}

func (s *source) MetadataAt(ctx context.Context, version uint64, visit func(protocol.Object)) error {
	var buffer bytes.Buffer
	query := pageQuery{accept: metadataList, limit: maxPageSize, at: version, maxBytes: s.client.maxBytes}
	for {
		raw, err := s.readPage(ctx, query, &buffer)
		if err != nil {
			return err
		}
		if protocol.ParseVersion(raw.resourceVersion) != version {
			return errNoPast
		}
		for _, item := range raw.items {
			visit(document.Document(item.Raw).Summary())
		}
		if raw.next == "" {
			return nil
		}
		query.at, query.next = 0, strings.Clone(raw.next)
	}
}

// pageQuery is one request for a page. A limit, next or at of zero is left out.
type pageQuery struct {
	accept   string
	limit    int
	next     string
	at       uint64
	maxBytes int64
}

// rawPage is one page of a list. Its strings are valid until its buffer is used again.
type rawPage struct {
	items                 []gjson.Result
	resourceVersion, next string
	remaining             int
}

// readPage returns what it has read of the items along with mirror.ErrTooLarge.
func (s *source) readPage(ctx context.Context, query pageQuery, buffer *bytes.Buffer) (rawPage, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	request := s.request(query.accept)
	if query.limit != 0 {
		request.Param("limit", strconv.Itoa(query.limit))
	}
	if query.next != "" {
		request.Param("continue", query.next)
	}
	if query.at != 0 {
		request.Param("resourceVersion", strconv.FormatUint(query.at, 10)).Param("resourceVersionMatch", string(metav1.ResourceVersionMatchExact))
	}
	body, err := request.Stream(ctx)
	if err != nil {
		return rawPage{}, cannot("list", err)
	}
	defer func() { _ = body.Close() }()
	buffer.Reset()
	size, err := buffer.ReadFrom(io.LimitReader(body, query.maxBytes+1))
	if err != nil {
		return rawPage{}, cannot("list", err)
	}
	// A copy of each page would make as much garbage as the kind is large, and so double the heap.
	text := unsafe.String(unsafe.SliceData(buffer.Bytes()), buffer.Len())
	if size > query.maxBytes {
		return parsePage(text), mirror.ErrTooLarge
	}
	// A server that fails while it streams a list has already answered 200.
	if !gjson.Valid(text) {
		return rawPage{}, cannot("list", io.ErrUnexpectedEOF)
	}
	return parsePage(text), nil
}

func parsePage(text string) (page rawPage) {
	gjson.Parse(text).ForEach(func(name, value gjson.Result) bool {
		switch name.Str {
		case "items":
			page.items = value.Array()
		case "metadata":
			page.resourceVersion = value.Get("resourceVersion").Str
			page.next = value.Get("continue").Str
			page.remaining = int(value.Get("remainingItemCount").Int())
		}
		return true
	})
	return page
}
