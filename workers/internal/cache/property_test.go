package cache_test

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/cache"
)

var (
	names   = []string{"a", "b", "c", "d", "e"}
	colours = []string{"red", "blue"}

	errStale = errors.New("a read was stale")
)

// fault is a mistake that is planted in a trial, to show that the trials notice it.
type fault string

const (
	noFault          fault = ""
	forgetsOldLabels fault = "a change does not touch the object's old label"
	ignoresGrant     fault = "the cache ignores when the grant came"
	ignoresWrites    fault = "the cache ignores the task's writes"
	ignoresFloor     fault = "the cache ignores the task's floor"
	ignoresFence     fault = "the cache ignores the task's fence"
)

// weaken leaves out of a need what a faulty cache would not look at.
func (f fault) weaken(need cache.Need) cache.Need {
	switch f { //nolint:exhaustive // The other faults are not the cache's.
	case ignoresGrant:
		need.Since = time.Time{}
	case ignoresWrites:
		need.Written = 0
	case ignoresFloor:
		need.Floor = 0
	case ignoresFence:
		need.Fence = protocol.Fence{}
	}
	return need
}

// request is a read that is on its way to the watcher or back.
type request struct {
	question
	read    protocol.Read
	reading cache.Reading
	// atGrant is the version that the watcher had when the reader's grant came, unless a later one lags more.
	atGrant  uint64
	answered bool
	answer   protocol.Answer
	docs     []document.Document
	// askedAgain is set once an answer has left out an object that was evicted.
	askedAgain bool
}

// promised is the version that any watcher must have before it answers. A trial's fences count as versions do.
func (r *request) promised() uint64 {
	return max(r.read.Mark.Version, r.read.Floor.Version, r.read.Fence.Count)
}

// trial is one history of a cluster, its watchers and a cache.
type trial struct {
	random  *rand.Rand
	fault   fault
	cache   *cache.Cache
	watcher *watcher
	// states has the cluster at each version.
	states []state

	// The reads are those of two tasks of the latest grant. One of them has the marks, floor and fence in task.
	grantedAt time.Time
	atGrant   uint64
	task      protocol.Read
	pending   []*request
	// evictions counts the answers that had to be asked for again.
	evictions int
}

func (t *trial) version() uint64 { return uint64(len(t.states) - 1) }

// recentVersion may be a little behind the cluster's.
func (t *trial) recentVersion() uint64 { return t.version() - min(t.version(), t.random.Uint64N(4)) }

func (t *trial) change() {
	objects, name := maps.Clone(t.states[t.version()]), names[t.random.IntN(len(names))]
	delete(objects, name)
	if t.random.IntN(4) > 0 {
		objects[name] = object{colours[t.random.IntN(len(colours))], t.version() + 1}
	}
	t.states = append(t.states, objects)
}

func (t *trial) write() {
	t.change()
	t.task.Mark.Version = t.version()
}

// event has the watch deliver the next change.
func (t *trial) event() {
	if next := t.watcher.version + 1; next <= t.version() {
		t.watcher.apply(t.states[next], next)
	}
}

func (t *trial) grant() {
	for before := time.Now(); !t.grantedAt.After(before); { // The clock may be too coarse to have moved.
		t.grantedAt = time.Now()
	}
	t.atGrant, t.task = t.watcher.version, protocol.Read{Floor: protocol.Floor{Version: t.recentVersion()}}
	if t.random.IntN(3) == 0 {
		t.task.Fence.Count = t.version()
	}
}

// changeWatcher starts one that may lag more. It numbers the objects afresh, so the two stores' serials collide.
func (t *trial) changeWatcher() {
	id, version := protocol.WatchID{Epoch: t.watcher.id.Epoch + 1, Count: 1}, t.recentVersion()
	t.watcher = &watcher{id: id, forgetsOldLabels: t.fault == forgetsOldLabels, serials: map[string]uint64{}}
	t.watcher.apply(t.states[version], version)
	t.atGrant = min(t.atGrant, version)
	for _, r := range t.pending {
		r.atGrant = min(r.atGrant, version)
	}
}

func (t *trial) startRead() error {
	r := &request{atGrant: t.atGrant}
	if t.random.IntN(2) == 0 {
		r.read = t.task
	}
	if t.random.IntN(2) == 0 {
		r.name = names[t.random.IntN(len(names))]
	} else {
		r.colour = colours[t.random.IntN(len(colours))]
	}
	need := t.fault.weaken(cache.NeedOf(&r.read, t.grantedAt))
	reading, items, _, hit := t.cache.Lookup(r.query(), need)
	if hit {
		return t.check(r, items)
	}
	r.reading = reading
	if r.reading.Join(need) != nil {
		return nil // It would look again later, as the next read does.
	}
	r.reading.Prepare(&r.read, false)
	t.pending = append(t.pending, r)
	return nil
}

// advanceRead has the watcher answer some request, or delivers an answer, so that they overtake each other.
func (t *trial) advanceRead() error {
	if len(t.pending) == 0 {
		return nil
	}
	i := t.random.IntN(len(t.pending))
	r := t.pending[i]
	if !r.answered {
		if r.answered = t.watcher.version >= r.promised(); r.answered {
			r.answer, r.docs = t.watcher.answer(r.question, r.read.Cached)
		}
		return nil
	}
	items, err := r.reading.Take(&r.answer, r.docs)
	if errors.Is(err, cache.ErrEvicted) && !r.askedAgain {
		t.evictions++
		r.askedAgain, r.answered = true, false
		r.reading.Prepare(&r.read, false)
		return nil
	} else if err != nil {
		return err
	}
	t.pending = slices.Delete(t.pending, i, i+1)
	r.reading.Keep(items)
	return t.check(r, items)
}

// check wants the answer of some state that is new enough. It then spoils what it was given.
func (t *trial) check(r *request, items []cache.Item) error {
	var got []string
	for _, item := range items {
		var read corev1.ConfigMap
		if err := item.Into(&read, configMaps); err != nil {
			return err
		}
		got = append(got, read.Name+read.ResourceVersion+read.Labels["colour"])
		read.Labels["colour"] = "spoiled"
	}
	oldest := max(r.promised(), r.atGrant)
	for _, objects := range t.states[oldest:] {
		var want []string
		for _, name := range r.matches(objects) {
			want = append(want, fmt.Sprint(name, objects[name].version, objects[name].colour))
		}
		if slices.Equal(got, want) {
			return nil
		}
	}
	return fmt.Errorf("%w: %+v gave %q, which no state since %d has", errStale, r.question, got, oldest)
}

func (t *trial) step() error {
	switch action := t.random.IntN(200); {
	case action < 1:
		t.changeWatcher()
	case action < 6:
		t.grant()
	case action < 9:
		t.write()
	case action < 14:
		t.change()
	case action < 26:
		t.event()
	case action < 80:
		return t.startRead()
	default:
		return t.advanceRead()
	}
	return nil
}

func runTrial(seed uint64, maxBytes int64, planted fault) (*trial, error) {
	t := &trial{random: rand.New(rand.NewPCG(seed, 0)), fault: planted, cache: cache.New(maxBytes), watcher: &watcher{}, states: []state{{}}}
	t.changeWatcher()
	for range 2000 {
		if err := t.step(); err != nil {
			return nil, err
		}
		if bytes := t.cache.Stats().Bytes; bytes > maxBytes {
			return nil, fmt.Errorf("the cache holds %d bytes", bytes)
		}
	}
	return t, nil
}

const (
	seeds                 = 50
	roomyBytes, tinyBytes = 1 << 20, 4 << 10
)

func TestNoReadIsStaleInAnyInterleaving(t *testing.T) {
	for _, maxBytes := range []int64{roomyBytes, tinyBytes} {
		hits, evictions := int64(0), 0
		for seed := range uint64(seeds) {
			ended, err := runTrial(seed, maxBytes, noFault)
			if err != nil {
				t.Fatalf("seed %d with %d bytes: %v", seed, maxBytes, err)
			}
			hits, evictions = hits+ended.cache.Stats().Hits, evictions+ended.evictions
		}
		if hits < 100 || (maxBytes == tinyBytes && evictions < 100) {
			t.Errorf("with %d bytes, the cache answered only %d reads, and %d met an eviction", maxBytes, hits, evictions)
		}
	}
}

func TestTrialsRejectTheStaleReadsOfEachPlantedFault(t *testing.T) {
	for _, planted := range []fault{forgetsOldLabels, ignoresGrant, ignoresWrites, ignoresFloor, ignoresFence} {
		var err error
		for seed := uint64(0); seed < seeds && err == nil; seed++ {
			_, err = runTrial(seed, roomyBytes, planted)
		}
		if !errors.Is(err, errStale) {
			t.Errorf("if %s, the trials give %v", planted, err)
		}
	}
}
