package workers

import (
	"context"
	"errors"
	"maps"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/kinds"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	watcherTimeout = protocol.MaxWatcherWait + time.Second
	// establishPatience is how long the client waits for a kind whose CRD it wrote.
	establishPatience = 10 * time.Second
)

// kindCache follows the watcher's kind records.
type kindCache struct {
	conn *bus.Conn
	// changed is notified when a record changes, and when a silent watcher is heard again.
	changed broadcast
	fetch   chan struct{}

	mu       sync.RWMutex
	catalog  kinds.Catalog
	heardAt  time.Time
	expected map[schema.GroupResource]expectation
}

type expectation struct {
	uid   types.UID
	until time.Time
}

func newKindCache(conn *bus.Conn) *kindCache {
	return &kindCache{conn: conn, fetch: make(chan struct{}, 1), expected: map[schema.GroupResource]expectation{}}
}

func (k *kindCache) subscribe() error {
	_, kindsErr := bus.Subscribe(k.conn, bus.AllKinds, func(event protocol.KindEvent, _ *nats.Msg) {
		k.update(func() bool { return k.catalog.Apply(event) })
	})
	_, pulseErr := bus.Subscribe(k.conn, bus.SubjectPulse, func(pulse protocol.Pulse, _ *nats.Msg) {
		k.conn.HearPulse(pulse)
		k.update(func() bool {
			k.catalog.Hear(pulse.Catalog)
			return false
		})
	})
	return errors.Join(kindsErr, pulseErr)
}

// update takes a message from the watcher. change reports whether the records changed.
func (k *kindCache) update(change func() bool) {
	k.mu.Lock()
	changed, wasSilent := change(), time.Since(k.heardAt) >= protocol.PulseSilence
	k.heardAt = time.Now()
	behind := k.catalog.Behind()
	k.mu.Unlock()
	if behind {
		signal(k.fetch)
	}
	if changed || wasSilent {
		k.changed.notify()
	}
}

// follow fetches the whole catalog at the start, and whenever a change was missed.
func (k *kindCache) follow(ctx context.Context) {
	for {
		catalog, err := bus.Request[protocol.Catalog](ctx, k.conn, bus.SubjectCatalog, protocol.None{}, protocol.PulseSilence)
		if err == nil && len(catalog.Kinds) > 0 {
			k.conn.HearPulse(catalog.Pulse)
			k.update(func() bool { return k.catalog.Replace(catalog) })
		}
		for behind := false; !behind; {
			select {
			case <-k.fetch:
			case <-ctx.Done():
				return
			}
			k.mu.RLock()
			behind = k.catalog.Behind()
			k.mu.RUnlock()
		}
	}
}

// reach waits a moment for the records to be as new as those that a grant was made from.
func (k *kindCache) reach(ctx context.Context, position protocol.Position) {
	awaitFor(ctx, &k.changed, 2*protocol.PulseInterval, func() bool {
		k.mu.RLock()
		defer k.mu.RUnlock()
		return k.catalog.Position().Compare(position) >= 0 || (!k.heardAt.IsZero() && time.Since(k.heardAt) >= protocol.PulseSilence)
	})
}

func (k *kindCache) watcherUp() bool {
	k.mu.RLock()
	defer k.mu.RUnlock()
	return time.Since(k.heardAt) < protocol.PulseSilence
}

// lookup gives a kind's last record, and whether a watcher still stands behind it.
func (k *kindCache) lookup(ref protocol.Ref) (kind protocol.Kind, current bool) {
	k.mu.RLock()
	defer k.mu.RUnlock()
	return k.catalog.Lookup(ref), time.Since(k.heardAt) < protocol.PulseSilence
}

// records gives one group's records, or all if the group is "", unless no watcher stands behind them.
func (k *kindCache) records(group string) (records []protocol.Kind, current bool) {
	k.mu.RLock()
	defer k.mu.RUnlock()
	if records = k.catalog.Group(group); group == "" {
		records = k.catalog.All()
	}
	return records, time.Since(k.heardAt) < protocol.PulseSilence && k.catalog.Position().Epoch != 0
}

// expect notes that this worker wrote a CRD.
func (k *kindCache) expect(resource schema.GroupResource, uid types.UID) {
	k.mu.Lock()
	defer k.mu.Unlock()
	now := time.Now()
	maps.DeleteFunc(k.expected, func(_ schema.GroupResource, e expectation) bool { return now.After(e.until) })
	k.expected[resource] = expectation{uid, now.Add(establishPatience)}
}

// awaitExpected waits until the CRDs that this worker wrote in a group have been established.
func (k *kindCache) awaitExpected(ctx context.Context, group string) {
	awaitFor(ctx, &k.changed, establishPatience, func() bool {
		k.mu.Lock()
		defer k.mu.Unlock()
		if len(k.expected) == 0 || time.Since(k.heardAt) >= protocol.PulseSilence {
			return true
		}
		for _, kind := range k.catalog.Group(group) {
			if k.expected[kind.GroupResource()].uid == kind.UID && kind.Reason != protocol.ReasonNotEstablished {
				delete(k.expected, kind.GroupResource())
			}
		}
		for resource, e := range k.expected {
			if resource.Group == group && time.Now().Before(e.until) {
				return false
			}
		}
		return true
	})
}
