package client

import (
	"context"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

// keysPerRead keeps a request for many objects under the bus's payload limit.
const keysPerRead = 256

// WithinSelectors drops the wake-ups of objects of a kind that exist outside the worker's selectors.
// Those belong to another install, and a reconciler that found them missing might clean up after
// them. What the watcher cannot decide is kept, because a lost wake-up is worse than a needless one.
func (c *Client) WithinSelectors(ctx context.Context, ref protocol.Ref, wakes []protocol.Wake) []protocol.Wake {
	kind, _ := c.catalog.Lookup(ref)
	filter, _, err := c.scoped.scope.WatcherFilter(kind)
	if err != nil || filter.Labels+filter.Fields == "" {
		return wakes
	}
	matcher, err := document.Compile(kind.KindID, filter)
	if err != nil {
		return wakes
	}
	var kept []protocol.Wake
	for len(wakes) > 0 {
		read := protocol.Read{Scan: true}
		for _, wake := range wakes[:min(len(wakes), keysPerRead)] {
			read.Keys = append(read.Keys, wake.Key)
		}
		_, docs, err := c.watcher.read(ctx, kind, read)
		if err != nil || len(docs) == 0 || len(docs) > len(read.Keys) {
			break
		}
		for i, doc := range docs {
			if doc == "" || matcher.Matches(doc) {
				kept = append(kept, wakes[i])
			}
		}
		wakes = wakes[len(docs):]
	}
	return append(kept, wakes...)
}
