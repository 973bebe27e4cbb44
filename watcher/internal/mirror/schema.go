package mirror

import (
	"context"
	"sync"
	"time"

	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/retry"
)

const (
	// schemaSettling is how long after a CRD changes the API server may still prune objects by
	// the old schema.
	schemaSettling = 2 * time.Second
	// schemaMemory is how long after a CRD changes the end of a watch is put down to that change.
	schemaMemory = time.Minute
)

// SchemaChanged says that the kind's CRD has a new spec. The store then refuses reads until the
// new schema has settled and the kind has been listed again.
func (m *Mirror) SchemaChanged() { m.store.ExpectSchema(m.schema.add()) }

func (m *Mirror) listAfterSchemaChanges(ctx context.Context) {
	for m.schema.added.Await(ctx) {
		_, age := m.schema.last()
		if !retry.Sleep(ctx, schemaSettling-age) {
			return
		}
		m.requests.askForList()
	}
}

// schemaChanges numbers the changes of a kind's CRD from one, and remembers when the last came.
type schemaChanges struct {
	added notify.Signal

	mu     sync.Mutex
	count  uint64
	lastAt time.Time
}

func (s *schemaChanges) add() (number uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.count++
	s.lastAt = time.Now()
	s.added.Send()
	return s.count
}

func (s *schemaChanges) last() (number uint64, age time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.count, time.Since(s.lastAt)
}

// settled is the number of the last change if a list that starts now surely uses its schema, or else zero.
func (s *schemaChanges) settled() uint64 {
	number, age := s.last()
	if age < schemaSettling {
		return 0
	}
	return number
}

// mayHaveEndedWatch reports whether a watch that ended just now may have used an old schema. The
// API server closes such watches when it switches, which a slow one does after schemaSettling.
func (s *schemaChanges) mayHaveEndedWatch() bool {
	_, age := s.last()
	return age > schemaSettling && age < schemaMemory
}
