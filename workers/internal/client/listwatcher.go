package client

import (
	"context"
	"math"
	"slices"
	"strconv"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/cache"
)

// listFromWatcher asks once, unless the cache has the answer. The delay is that of a refusal.
func (r *reader) listFromWatcher(ctx context.Context, q *listQuery, matcher document.Matcher) (result page, delay protocol.Delay, answered bool) {
	fresh, ok := r.watcher.newFreshRead(q.who, q.kind, protocol.Read{Filter: q.filter, After: q.after})
	if !ok {
		return page{}, "", false
	}
	// A page can gain an object that has not changed, so only a whole answer is cached.
	whole := q.after == "" && q.raw.Limit == 0
	if whole {
		if items, version, hit := fresh.lookUp(q.cacheQuery(matcher)); hit {
			return page{items: items, version: strconv.FormatUint(version, 10)}, "", true
		}
	}
	narrowing, others := q.splitTerms()
	fresh.needsJSON = len(others) > 0
	if narrowing != nil {
		result, delay, answered = r.listByIndex(ctx, &fresh, *narrowing, matcher)
	} else {
		// The watcher can cut the page only if the worker drops none of its objects afterwards.
		if len(others) == 0 {
			fresh.read.Limit = int(q.raw.Limit)
		}
		result, delay, answered = listPage(ctx, &fresh)
	}
	if narrowing != nil || len(others) > 0 {
		result.finishLocally(q, others)
	}
	if whole && answered {
		fresh.reading.Keep(result.items)
	}
	return result, delay, answered
}

func listPage(ctx context.Context, fresh *freshRead) (_ page, _ protocol.Delay, answered bool) {
	answer, items, answered := fresh.ask(ctx)
	result := page{items: items, version: strconv.FormatUint(answer.Version, 10)}
	if answer.Next != "" {
		result.next, result.remaining = continuePrefix+answer.Next, answer.Remaining
	}
	return result, answer.Delay, answered
}

// listByIndex gives, in no order, all the objects that match both a read's filter and an index term.
func (r *reader) listByIndex(ctx context.Context, fresh *freshRead, term indexTerm, filter document.Matcher) (_ page, _ protocol.Delay, answered bool) {
	read := &fresh.read
	read.Index, read.IndexValue, read.IndexBytes = term.index.name, storedValue(term.value), indexBatchBytes
	// A new index is built in batches, which Lists that run at once share between them.
	for lastBacklog := math.MaxInt; ; {
		answer, items, answered := fresh.ask(ctx)
		if !answered {
			return page{}, answer.Delay, false
		}
		indexed := len(items) - answer.Unindexed
		matching := r.watcher.catchUpIndex(ctx, term, fresh.kind, answer, items[indexed:])
		if answer.Backlog <= 0 {
			// The watcher applies no filter to the objects that it has no index values for.
			matching = slices.DeleteFunc(matching, func(item cache.Item) bool { return !filter.Matches(item.Doc) })
			return page{items: append(items[:indexed], matching...), version: strconv.FormatUint(answer.Version, 10)}, "", true
		}
		if answer.Backlog >= lastBacklog {
			read.IndexBytes *= 2 // Otherwise a kind that changes faster than it is indexed would never be done.
		}
		lastBacklog = answer.Backlog
	}
}
