package client

import (
	"slices"
	"strings"

	"github.com/tidwall/gjson"
	"k8s.io/apimachinery/pkg/runtime"
	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/cache"
	"github.com/crdbus/crdbus/workers/internal/objects"
)

// page is the answer to one List.
type page struct {
	items []cache.Item
	// version is the list's resourceVersion, and next its continue token.
	version, next string
	remaining     int64
}

// add takes the items and the metadata of the API server's answer.
func (p *page) add(list document.Document) {
	gjson.Parse(string(list)).ForEach(func(name, value gjson.Result) bool {
		switch name.Str {
		case "metadata":
			// These end up in the user's list, and would keep the whole answer in memory unless copied.
			p.version = strings.Clone(value.Get("resourceVersion").String())
			p.next = strings.Clone(value.Get("continue").String())
			p.remaining = value.Get("remainingItemCount").Int()
		case "items":
			for _, item := range value.Array() {
				p.items = append(p.items, cache.Item{Doc: document.Document(item.Raw)})
			}
		}
		return true
	})
}

// finishLocally turns a superset of the answer into the answer: it applies index terms, sorts by
// key, and cuts the page.
func (p *page) finishLocally(q *listQuery, terms []indexTerm) {
	byKey := make(map[string]cache.Item, len(p.items))
	keys := make([]string, 0, len(p.items))
	for _, item := range p.items {
		rejects := func(t indexTerm) bool { return !t.matches(t.index.values(q.kind, item.Doc)) }
		if key := item.Key(); key > q.after && !slices.ContainsFunc(terms, rejects) {
			byKey[key] = item
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	if limit := int(q.raw.Limit); limit > 0 && len(keys) > limit {
		keys = keys[:limit]
		p.next = continuePrefix + keys[limit-1]
	}
	p.items = p.items[:0]
	for _, key := range keys {
		p.items = append(p.items, byKey[key])
	}
}

func (p *page) decodeInto(list ctrlclient.ObjectList, kind protocol.Kind) error {
	fill := func(i int, item runtime.Object) error { return p.items[i].Into(item, kind) }
	if err := objects.FillItems(list, len(p.items), fill); err != nil {
		return err
	}
	list.SetResourceVersion(p.version)
	list.SetContinue(p.next)
	list.SetRemainingItemCount(nil)
	if p.remaining > 0 {
		list.SetRemainingItemCount(new(p.remaining))
	}
	return nil
}
