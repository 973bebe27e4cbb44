package cache_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/cache"
)

// answer takes a reading through a request, in a store whose last change is serial.
func answer(t *testing.T, reading *cache.Reading, serial uint64, serials []uint64, docs ...document.Document) []cache.Item {
	t.Helper()
	reading.Prepare(&protocol.Read{}, false)
	items, err := reading.Take(&protocol.Answer{Watch: protocol.WatchID{Epoch: 1}, CacheNews: protocol.CacheNews{Serial: serial, Serials: serials}}, docs)
	if err != nil {
		t.Fatal(err)
	}
	reading.Keep(items)
	return items
}

// fill reads often enough to get an answer into the cache.
func fill(t *testing.T, c *cache.Cache, q *cache.Query, serial uint64, serials []uint64, docs ...document.Document) {
	t.Helper()
	for range 2 {
		reading, _, _, _ := c.Lookup(q, cache.Need{Gone: true})
		answer(t, &reading, serial, serials, docs...)
	}
}

func TestAnotherReadersRequestSaysNothingOfADeletion(t *testing.T) {
	c, q, deletedAt := cache.New(1<<20), question{name: "a"}.query(), time.Now()
	fill(t, c, q, 1, []uint64{1}, "{}")
	fill(t, c, q, 1, []uint64{1}, "{}")
	read := &protocol.Read{}
	if _, _, _, hit := c.Lookup(q, cache.NeedOf(read, deletedAt)); !hit {
		t.Fatal("the object is not cached")
	}
	read.Mark.Gone = append(read.Mark.Gone, "uid")
	if _, _, _, hit := c.Lookup(q, cache.NeedOf(read, deletedAt)); hit {
		t.Error("the reader was given an object that it may have deleted")
	}
}

func TestReadsOfOneBatchShareARequest(t *testing.T) {
	c, a, b := cache.New(1<<20), question{name: "a"}.query(), question{name: "b"}.query()
	fill(t, c, a, 2, []uint64{1}, "{}")
	fill(t, c, b, 2, []uint64{2}, "{}")
	need := cache.Need{Since: time.Now().Add(time.Nanosecond)}
	time.Sleep(time.Millisecond) // The clock may be coarse.
	first, _, _, _ := c.Lookup(a, need)
	second, _, _, hit := c.Lookup(b, need)
	if hit || first.Join(need) != nil {
		t.Fatal("nobody has to ask the watcher")
	}
	answered := second.Join(need)
	if answered == nil {
		t.Fatal("both ask the watcher")
	}
	if !first.Confirms() {
		t.Error("the request is taken for more than a confirmation")
	}
	higher := cache.Need{Since: need.Since, Floor: 7}
	if third, _, _, _ := c.Lookup(b, higher); third.Join(higher) != nil {
		t.Error("a read waits for a request that does not carry its floor")
	}
	answer(t, &first, 2, []uint64{1}, "")
	<-answered
	if _, _, _, hit := c.Lookup(b, need); !hit {
		t.Error("the first read's answer did not serve the second")
	}
}

func TestAnObjectThatOneAnswerDropsLeavesTheRestOfAnother(t *testing.T) {
	c, one, all := cache.New(1<<20), question{name: "a"}.query(), question{colour: "red"}.query()
	fill(t, c, one, 2, []uint64{1}, "{}")
	fill(t, c, all, 2, []uint64{1, 2}, "{}", "{}")
	fill(t, c, one, 3, []uint64{3}, "{}")

	reading, _, _, hit := c.Lookup(all, cache.Need{})
	var read protocol.Read
	reading.Prepare(&read, false)
	if hit || read.Cached.Answered != 2 {
		t.Fatalf("hit is %t, and the watcher is told %+v", hit, read.Cached)
	}
	answer(t, &reading, 3, []uint64{3, 2}, "{}", "")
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
