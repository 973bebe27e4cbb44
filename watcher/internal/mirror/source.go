package mirror

import (
	"context"
	"errors"
	"time"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/watcher/internal/store"
)

// ErrTooLarge says that a kind's objects do not fit in what the watcher may keep of one kind.
var ErrTooLarge = errors.New("the kind's objects exceed the watcher's limit; raise --max-kind-bytes")

// Source is one kind on the API server. Each call asks once, and its error wraps the API server's status.
type Source interface {
	// List reads one page of a list. Calls do not overlap.
	List(context.Context, PageRequest) (Page, error)
	// CountAt counts the objects that the kind had at a version.
	CountAt(ctx context.Context, version uint64) (int, error)
	// Another gives a Source of the same kind, whose lists may overlap with this one's.
	Another() Source
	// MetadataAt gives visit each object that the kind had at a version, page by page. The object's
	// strings are valid only during that call.
	MetadataAt(ctx context.Context, version uint64, visit func(protocol.Object)) error
	// VersionList reads the metadata of at most limit objects from a consistent list. next is empty
	// for the first page.
	VersionList(ctx context.Context, limit int, next string) (store.VersionList, error)
	// Watch returns once the API server has accepted a watch of the changes after a
	// resourceVersion. The server ends the watch after length.
	Watch(ctx context.Context, after string, length time.Duration) (Stream, error)
}

// PageRequest asks for a part of a list.
type PageRequest struct {
	// Continue is the last page's Next, and empty for the first page.
	Continue string
	// At, unless zero, asks on the first page for the kind as it was at that version, and not as it is now.
	At uint64
	// Unpaged asks for the whole kind as one page.
	Unpaged bool
	// Intern is given each object, in memory that the Source will use again, and returns it for the Page.
	Intern func(document.Document) document.Document
}

// Page is a part of a list.
type Page struct {
	Objects         []document.Document
	ResourceVersion string
	// Next asks for the following page. It is empty on the last one.
	Next string
}

// Stream is an open watch.
type Stream interface {
	// Next waits for an event. It returns io.EOF when the watch ends with no error from the server.
	Next() (watch.EventType, document.Document, error)
	Close()
}
