package mirror

import (
	"context"
	"errors"
	"time"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/watcher/internal/store"
)

// ErrTooLarge says that a kind's objects do not fit in what the watcher may keep of one kind.
var ErrTooLarge = errors.New("the kind's objects exceed the watcher's limit; raise --max-kind-bytes")

// Source is one kind on the API server. Each call asks once, and its error wraps the API server's status.
type Source interface {
	// List reads one page of a consistent list. next is empty for the first page.
	List(ctx context.Context, next string) (Page, error)
	// VersionList reads the metadata of at most limit objects from a consistent list.
	VersionList(ctx context.Context, limit int) (store.VersionList, error)
	// Watch returns once the API server has accepted a watch of the changes after a version. The
	// server ends the watch after length.
	Watch(ctx context.Context, after uint64, length time.Duration) (Stream, error)
}

// Page is a part of a list.
type Page struct {
	Objects []document.Document
	Version uint64
	// Next asks for the following page. It is empty on the last one.
	Next string
}

// Stream is an open watch.
type Stream interface {
	// Next waits for an event. It returns io.EOF when the watch ends with no error from the server.
	Next() (watch.EventType, document.Document, error)
	Close()
}
