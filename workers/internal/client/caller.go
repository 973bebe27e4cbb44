package client

import (
	"context"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/catalog"
	"github.com/crdbus/crdbus/workers/internal/lineage"
	"github.com/crdbus/crdbus/workers/internal/secrets"
	"github.com/crdbus/crdbus/workers/internal/writes"
)

// maxBackgroundSecrets is how many of the Secrets that were handled outside any task are remembered.
const maxBackgroundSecrets = 16

var (
	secretsResource = schema.GroupResource{Resource: "secrets"}
	crdsResource    = schema.GroupResource{Group: "apiextensions.k8s.io", Resource: "customresourcedefinitions"}
)

// callers works out who makes each call, and keeps what is done outside any task.
type callers struct {
	catalog           *catalog.Copy
	running           lineage.Registry[*Journal]
	backgroundWrites  *writes.Background
	backgroundSecrets *secrets.Handled
}

func newCallers(records *catalog.Copy) *callers {
	return &callers{catalog: records, backgroundWrites: writes.NewBackground(), backgroundSecrets: &secrets.Handled{Limit: maxBackgroundSecrets}}
}

// caller is whoever makes one call. It implements writes.Author.
type caller struct {
	// task is the one whose context the call has. Only such a call is bound by the task's lease and
	// gets its fresh reads, since code that outlives a reconcile is told to use a context of its own.
	task *Journal
	// origin is task or, if there is none, the task on whose goroutines the call is made. It learns
	// what the call found missing or failed to read. Both are nil for a webhook, say.
	origin *Journal

	catalog           *catalog.Copy
	backgroundWrites  *writes.Background
	backgroundSecrets *secrets.Handled
}

func (c *callers) of(ctx context.Context) caller {
	who := caller{catalog: c.catalog, backgroundWrites: c.backgroundWrites, backgroundSecrets: c.backgroundSecrets}
	// The context may come from another worker in this process, which has a catalog of its own.
	if journal := journalIn(ctx); journal != nil && journal.catalog == c.catalog {
		who.task, who.origin = journal, journal
	} else {
		who.origin = c.running.Current()
	}
	return who
}

func (c caller) noteMissing(ref protocol.Ref) {
	if c.origin != nil {
		c.origin.noteMissing(ref)
	}
}

func (c caller) noteFailedRead(err error) {
	if c.origin != nil {
		c.origin.noteFailedRead(err)
	}
}

// noteSecret remembers Secrets that an error might quote. A doc is "" if its content is not known.
func (c caller) noteSecret(docs ...document.Document) {
	if c.origin != nil {
		c.origin.secrets.Add(docs...)
	}
	if c.task == nil {
		c.backgroundSecrets.Add(docs...)
	}
}

// countRequest lets the task tell its first request, which alone may be served by a read-ahead.
func (c caller) countRequest() {
	if c.task != nil {
		c.task.requests.Add(1)
	}
}

// addFreshness adds to this caller's read of a resource what the watcher must have seen before it
// answers. It reports false if the API server must answer.
func (c caller) addFreshness(read *protocol.Read, resource schema.GroupResource) (ok bool) {
	if c.task != nil {
		task := &c.task.task
		read.Mark, ok = c.task.writes.MarkFor(resource)
		read.Floor, read.Fence = floorAt(task.Revision, task.Floors.Of(resource)), task.FenceFor(resource)
		return ok
	}
	var floor uint64
	read.Mark, floor, ok = c.backgroundWrites.MarkFor(resource)
	revision, _ := c.catalog.Revision()
	read.Floor = floorAt(revision, floor)
	return ok
}

func floorAt(revision protocol.CatalogRevision, version uint64) protocol.Floor {
	if version == 0 {
		return protocol.Floor{}
	}
	return protocol.Floor{Epoch: revision.Epoch, Version: version}
}

// reconciles reports whether an object is the one that the caller's task reconciles.
func (c caller) reconciles(resource schema.GroupResource, key protocol.Key) bool {
	if c.task == nil || c.task.task.Route != nil || c.task.task.Key != key {
		return false
	}
	kind, _ := c.catalog.Lookup(c.task.task.For)
	return kind.GroupResource() == resource
}

func (c caller) NoteRequest(resource schema.GroupResource) {
	c.countRequest()
	c.noteNews()
	if resource == secretsResource {
		c.noteSecret("")
	}
}

func (c caller) StartWrite(ctx context.Context, resource schema.GroupResource) error {
	if c.task == nil {
		return nil
	}
	if err := c.task.task.Permit.Confirm(ctx); err != nil {
		return err
	}
	return c.task.writes.Start(resource)
}

func (c caller) EndWrite(write writes.Write) {
	c.noteNews()
	if stored := write.Stored; stored != nil {
		if write.Resource == crdsResource && stored.DeletionTimestamp == nil {
			c.catalog.Expect(schema.ParseGroupResource(stored.Name), stored.UID)
		}
		if len(stored.Finalizers) > 0 && c.reconciles(write.Resource, protocol.Key{Namespace: stored.Namespace, Name: stored.Name}) {
			c.task.object.noteWritten(stored.Finalizers, write.Mentions)
		}
	}
	if c.task == nil {
		c.backgroundWrites.Add(write.Resource, write.Effect)
	} else {
		c.task.writes.End(write.Resource, write.Effect)
	}
}
