package cache_test

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
	"time"

	"go.uber.org/goleak"
	corev1 "k8s.io/api/core/v1"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/topics"
	"github.com/crdbus/crdbus/workers/internal/cache"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	configMaps = protocol.Kind{KindID: protocol.KindID{Version: "v1", Resource: "configmaps"}, Kind: "ConfigMap"}
	names      = []string{"a", "b", "c", "d", "e"}
	colours    = []string{"red", "blue"}

	errStale = errors.New("a read was stale")
)

// stored is an object in the model of a watcher's store.
type stored struct {
	colour          string
	version, serial uint64
}

// question is a Get by name, or else a List by colour.
type question struct{ name, colour string }

func (q question) query() *cache.Query {
	query := &cache.Query{Kind: configMaps, Type: reflect.TypeFor[corev1.ConfigMap](), Key: protocol.Key{Name: q.name}, Selection: q.colour}
	query.Topics = []topics.Topic{topics.OfKey(q.name)}
	if q.name == "" {
		query.Topics = []topics.Topic{topics.OfNamespace(""), topics.OfLabel("", "colour", q.colour)}
	}
	return query
}

func (q question) matches(objects map[string]stored) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(objects)), func(name string) bool { return name != q.name && objects[name].colour != q.colour })
}

// request is a read that is on its way to the watcher or back.
type request struct {
	question
	// oldest is the index of the oldest state that may answer it.
	oldest   int
	reading  cache.Reading
	read     protocol.Read
	answered bool
	answer   protocol.Answer
	docs     []document.Document
	// askedAgain is set once an answer has left out an object that was evicted.
	askedAgain bool
}

// trial is one history of a cache and a watcher.
type trial struct {
	random *rand.Rand
	cache  *cache.Cache
	// forgetsOldLabels plants a fault: a change does not touch the label that the object had before.
	forgetsOldLabels bool

	// states has the cluster after each change.
	states  []map[string]stored
	watch   protocol.WatchID
	serial  uint64
	touched topics.Table

	// The reads are those of the latest task, which must see the state at its grant, and its own writes.
	grantedAt time.Time
	mustSee   int
	written   uint64
	pending   []*request
}

func (t *trial) current() map[string]stored { return t.states[len(t.states)-1] }

func (t *trial) change() {
	objects, name := maps.Clone(t.current()), names[t.random.IntN(len(names))]
	t.serial++
	t.touched.Touch(topics.OfKey(name), t.serial)
	t.touched.Touch(topics.OfNamespace(""), t.serial)
	if !t.forgetsOldLabels {
		t.touched.Touch(topics.OfLabel("", "colour", objects[name].colour), t.serial)
	}
	delete(objects, name)
	if t.random.IntN(4) > 0 {
		objects[name] = stored{colours[t.random.IntN(len(colours))], uint64(len(t.states)), t.serial}
		t.touched.Touch(topics.OfLabel("", "colour", objects[name].colour), t.serial)
	}
	t.states = append(t.states, objects)
}

func (t *trial) write() {
	t.change()
	t.mustSee = len(t.states) - 1
	t.written = uint64(t.mustSee)
}

func (t *trial) grant() {
	for before := time.Now(); !t.grantedAt.After(before); { // The clock may be too coarse to have moved.
		t.grantedAt = time.Now()
	}
	t.mustSee, t.written = len(t.states)-1, 0
}

// changeWatcher numbers the same objects afresh, so that the serials of the two stores collide.
func (t *trial) changeWatcher() {
	if t.random.IntN(5) > 0 {
		return
	}
	t.watch.Epoch++
	t.serial, t.touched = 0, topics.Table{}
	objects := t.current()
	for _, name := range slices.Sorted(maps.Keys(objects)) {
		t.serial++
		objects[name] = stored{objects[name].colour, objects[name].version, t.serial}
	}
}

func (t *trial) startRead() error {
	r := &request{oldest: t.mustSee, read: protocol.Read{Mark: protocol.Mark{Version: t.written}}}
	if t.random.IntN(2) == 0 {
		r.name = names[t.random.IntN(len(names))]
	} else {
		r.colour = colours[t.random.IntN(len(colours))]
	}
	need := cache.NeedOf(&r.read, t.grantedAt)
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
		t.answer(r)
		return nil
	}
	t.pending = slices.Delete(t.pending, i, i+1)
	items, err := r.reading.Take(&r.answer, r.docs)
	if errors.Is(err, cache.ErrEvicted) && !r.askedAgain {
		r.askedAgain, r.answered, r.docs = true, false, nil
		r.reading.Prepare(&r.read, false)
		t.pending = append(t.pending, r)
		return nil
	} else if err != nil {
		return err
	}
	r.reading.Keep(items)
	return t.check(r, items)
}

func (t *trial) answer(r *request) {
	r.answered = true
	r.answer = protocol.Answer{Watch: t.watch, Version: uint64(len(t.states) - 1), CacheNews: protocol.CacheNews{Serial: t.serial}}
	if r.read.Cached.Watch == t.watch {
		r.answer.Touched, r.answer.AllTouched = t.touched.List(r.read.Cached.Serial)
	} else {
		r.read.Cached = protocol.Cached{}
	}
	for _, name := range r.matches(t.current()) {
		o, doc := t.current()[name], ""
		if o.serial > r.read.Cached.Answered {
			doc = fmt.Sprintf(`{"metadata":{"name":%q,"resourceVersion":"%d","labels":{"colour":%q}}}`, name, o.version, o.colour)
		}
		r.docs, r.answer.Serials = append(r.docs, document.Document(doc)), append(r.answer.Serials, o.serial)
	}
}

// check wants the answer of some state that is new enough. It then spoils what it was given.
func (t *trial) check(r *request, items []cache.Item) error {
	var got []string
	for _, item := range items {
		var object corev1.ConfigMap
		if err := item.Into(&object, configMaps); err != nil {
			return err
		}
		got = append(got, object.Name+object.ResourceVersion+object.Labels["colour"])
		object.Labels["colour"] = "spoiled"
	}
	for _, objects := range t.states[r.oldest:] {
		var want []string
		for _, name := range r.matches(objects) {
			want = append(want, fmt.Sprint(name, objects[name].version, objects[name].colour))
		}
		if slices.Equal(got, want) {
			return nil
		}
	}
	return fmt.Errorf("%w: %+v gave %q, which no state since %d has", errStale, r.question, got, r.oldest)
}

func runTrial(seed uint64, maxBytes int64, forgetsOldLabels bool) (cache.Stats, error) {
	t := &trial{
		random: rand.New(rand.NewPCG(seed, 0)), cache: cache.New(maxBytes), forgetsOldLabels: forgetsOldLabels,
		states: []map[string]stored{{}}, watch: protocol.WatchID{Epoch: 1, Count: 1},
	}
	others := []func(){t.change, t.write, t.grant, t.changeWatcher}
	for range 1000 {
		var err error
		switch action := t.random.IntN(20); {
		case action < len(others):
			others[action]()
		case action < 11:
			err = t.startRead()
		default:
			err = t.advanceRead()
		}
		if stats := t.cache.Stats(); err == nil && stats.Bytes > maxBytes {
			err = fmt.Errorf("the cache holds %d bytes", stats.Bytes)
		}
		if err != nil {
			return cache.Stats{}, err
		}
	}
	return t.cache.Stats(), nil
}

func TestNoReadIsStaleInAnyInterleaving(t *testing.T) {
	for _, maxBytes := range []int64{1 << 20, 4 << 10} {
		var hits int64
		for seed := range uint64(50) {
			stats, err := runTrial(seed, maxBytes, false)
			if err != nil {
				t.Fatalf("seed %d with %d bytes: %v", seed, maxBytes, err)
			}
			hits += stats.Hits
		}
		if hits < 100 {
			t.Errorf("with %d bytes only %d reads were answered from the cache", maxBytes, hits)
		}
	}
}

func TestTrialsCatchAChangeThatTouchesTooLittle(t *testing.T) {
	for seed := range uint64(50) {
		if _, err := runTrial(seed, 1<<20, true); errors.Is(err, errStale) {
			return
		}
	}
	t.Error("no trial noticed a stale read")
}

func TestOnePassLeavesNothingInTheCache(t *testing.T) {
	c := cache.New(1 << 30)
	// Each object is read before and after its reconcile's write.
	for serial := range uint64(20_000) {
		reading, _, _, _ := c.Lookup(question{name: fmt.Sprint(serial / 2)}.query(), cache.Need{})
		reading.Prepare(&protocol.Read{}, false)
		answer := protocol.Answer{Watch: protocol.WatchID{Epoch: 1}, CacheNews: protocol.CacheNews{Serial: serial + 1, Serials: []uint64{serial + 1}}}
		items, _ := reading.Take(&answer, []document.Document{"{}"})
		reading.KeepOne(items[0])
	}
	if stats := c.Stats(); stats.Bytes != 0 {
		t.Errorf("the cache holds %d bytes", stats.Bytes)
	}
}
