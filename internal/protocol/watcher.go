package protocol

import "context"

// CatalogServer is the part of a watcher that keeps the kind records.
type CatalogServer interface {
	Catalog() Catalog
}

// ObjectServer is the part of a watcher that holds the objects. It must be safe for concurrent use.
type ObjectServer interface {
	// TryGet answers a Get without waiting. What it refuses, Read may still answer.
	TryGet(*Read) (_ Answer, bodies []string)
	// Read waits at most MaxWatcherWait. An error comes with a refusal, and wraps ErrMalformed.
	Read(context.Context, *Read) (_ Answer, bodies []string, _ error)
	// Flush waits at most MaxWatcherWait.
	Flush(context.Context, Flush) Flushed
	Keys(KeysRequest) KeysPage
	// History and Changes wait at most MaxWatcherWait.
	History(context.Context, HistoryRequest) History
	Changes(context.Context, ChangesRequest) (_ Changes, bodies []string)
	PostIndex(IndexValues)
}

// Feed is where a watcher publishes. Messages arrive in the order of the calls, but any may be
// lost, which a later Pulse then shows.
type Feed interface {
	// ObjectPublisher gives the function that publishes one kind's events. That function starts a
	// trace for each event, and returns its context.
	ObjectPublisher(KindID) func(Event) (trace string)
	// PublishKind starts a trace, stores the event as its kind's last record, and puts it on the feed.
	PublishKind(KindEvent)
	// RepeatKind only puts a record on the feed.
	RepeatKind(KindEvent)
	// StoreKind only stores a record as its kind's last.
	StoreKind(KindEvent)
	PublishPulse(Pulse)
}
