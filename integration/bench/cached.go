package main

import (
	"fmt"
	"time"

	"github.com/crdbus/crdbus/integration/bench/apps"
	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/testbed"
)

func init() {
	register(row{name: "cached", about: "CPU of reconciles that read Deployments, Pods and Secrets, among 1,000 Pods, with nothing changing", run: cached})
	register(row{name: "cached-many", about: "CPU of a List of 20 Pods by label among 10,000, with nothing changing and with a tenth changing each second", run: cachedMany})
	register(row{name: "cached-churn", about: "CPU of the same reads while a tenth of the objects change each second, on one replica and on three", run: cachedChurn})
	register(row{name: "cached-operators", about: "CPU of two read patterns taken from real operators, among 1,000 Pods, with nothing changing", run: cachedOperators})
	register(row{name: "cache-full", about: "a worker's memory when it reads far more than its cache may hold", run: cacheFull})
	register(row{name: "cache-pass", about: "a worker's memory after one pass over 100,000 objects, with its cache and without", run: cachePass})
}

// An estate has fewApps for 1,000 Pods, or manyApps for 10,000. A round wakes roundKeys Widgets.
const fewApps, manyApps, roundKeys = 50, 500, 2000

var (
	oneWorker    = readerSide{name: "crdbus", engine: load.Crdbus, replicas: 1}
	threeWorkers = readerSide{name: "crdbus, three replicas", engine: load.Crdbus, replicas: 3}
	oneManager   = readerSide{name: "controller-runtime", engine: load.Typed, replicas: 1}
)

// reading is a pattern with its load. Each side does the same number of reconciles.
type reading struct {
	pattern load.Pattern
	// keys is the size of a round. rounds is how many are timed when nothing changes.
	keys, rounds int
	// changing is the kind that changes meanwhile, or nil. Then there is one round each second.
	changing *apps.Kind
}

func (r reading) measure() measure {
	if r.changing != nil {
		return measure{fmt.Sprintf("%s, %d times a second, under churn", r.pattern, r.keys), "µs of CPU a reconcile"}
	}
	return measure{string(r.pattern), "µs of CPU a reconcile"}
}

// compareReadings starts each side once in a trial, and takes it through all the readings.
func (b *bench) compareReadings(e *estate, readings []reading, sides ...readerSide) {
	var runs []func(testbed.T)
	for _, side := range sides {
		runs = append(runs, func(t testbed.T) {
			r := b.readers(t, e, side)
			for _, reading := range readings {
				m := reading.measure()
				reading.keys = b.size(reading.keys, reading.keys/20)
				r.warmUp(reading.pattern, reading.keys)
				b.record(m, side.name, r.cost(func() { b.runReading(r, reading) }))
			}
		})
	}
	b.trials(runs...)
}

func (b *bench) runReading(r *readers, reading reading) {
	if reading.changing == nil {
		for range b.size(reading.rounds, 1) {
			r.round(reading.keys)
		}
		return
	}
	length, began := time.Duration(b.size(3, 1))*time.Second, time.Now()
	wait := reading.changing.Churn(r.t, length)
	for at := time.Second / 2; at < length; at += time.Second {
		time.Sleep(time.Until(began.Add(at)))
		r.round(reading.keys)
	}
	wait()
}

// withinPeer is the target that a side's CPU is at most some multiple of controller-runtime's, plus some µs.
func (b *bench) withinPeer(reading reading, side readerSide, times, plus float64) {
	m := reading.measure()
	ours, limit := b.summary(m, side.name).Median, times*b.summary(m, oneManager.name).Median+plus
	allowance := fmt.Sprintf("%g times controller-runtime's", times)
	if plus > 0 {
		allowance += fmt.Sprintf(" plus %g", plus)
	}
	b.target(ours <= limit, "%s: %s takes %s µs, and may take %s, %s", m.Name, side.name, figure(ours), figure(limit), allowance)
}

func (b *bench) compareQuietReadings(e *estate, readings ...reading) {
	b.compareReadings(e, readings, oneWorker, oneManager)
	for _, reading := range readings {
		b.withinPeer(reading, oneWorker, 1.2, 60)
	}
}

func cached(b *bench) {
	b.compareQuietReadings(b.estate(b.size(fewApps, 5), b.size(roundKeys, roundKeys/20)),
		reading{pattern: load.EightDeployments, keys: roundKeys, rounds: 6},
		reading{pattern: load.PodsByLabel, keys: roundKeys, rounds: 3},
		reading{pattern: load.AllPods, keys: 50, rounds: 4},
		reading{pattern: load.OneSecret, keys: roundKeys, rounds: 10},
	)
}

func cachedOperators(b *bench) {
	e := b.estate(b.size(fewApps, 5), b.size(roundKeys, roundKeys/20))
	e.indexOwners = true
	b.compareQuietReadings(e, reading{pattern: load.PodsByOwner, keys: roundKeys, rounds: 4}, reading{pattern: load.GatewayMix, keys: roundKeys, rounds: 4})
}

func cachedMany(b *bench) {
	e := b.estate(b.size(manyApps, 20), b.size(roundKeys, roundKeys/20))
	quiet, churning := reading{pattern: load.PodsByLabel, keys: 1000, rounds: 3}, reading{pattern: load.PodsByLabel, keys: 500, changing: &e.Pods}
	b.compareReadings(e, []reading{quiet, churning}, oneWorker, threeWorkers, oneManager)
	b.withinPeer(quiet, oneWorker, 0.5, 0)
	b.withinPeer(churning, oneWorker, 1.5, 0)
	b.withinPeer(churning, threeWorkers, 1.5, 0)
}

func cachedChurn(b *bench) {
	e := b.estate(b.size(fewApps, 5), b.size(roundKeys, roundKeys/20))
	readings := []reading{
		{pattern: load.EightDeployments, keys: roundKeys, changing: &e.Deployments},
		{pattern: load.PodsByLabel, keys: 1000, changing: &e.Pods},
		{pattern: load.AllPods, keys: 40, changing: &e.Pods},
		{pattern: load.OneSecret, keys: roundKeys, changing: &e.Secrets},
	}
	b.compareReadings(e, readings, oneWorker, threeWorkers, oneManager)
	for _, reading := range readings {
		b.withinPeer(reading, oneWorker, 1.5, 0)
		b.withinPeer(reading, threeWorkers, 1.5, 0)
	}
}

var (
	workerResident = measure{"a worker's resident memory", "MB"}
	workerHeap     = measure{"its heap after a collection", "MB"}
	noCache        = readerSide{name: "crdbus, no cache", engine: load.Crdbus, replicas: 1, cacheBytes: 1}
)

// compareMemory gives how much more heap a side has than one with no cache, after each has done some work.
func (b *bench) compareMemory(e *estate, side readerSide, work func(*readers)) float64 {
	run := func(side readerSide) func(testbed.T) {
		return func(t testbed.T) {
			r := b.readers(t, e, side)
			work(r)
			resident, live := r.memory()
			b.record(workerResident, side.name, resident)
			b.record(workerHeap, side.name, live)
		}
	}
	b.trials(run(side), run(noCache))
	return b.summary(workerHeap, side.name).Median - b.summary(workerHeap, noCache.name).Median
}

func cacheFull(b *bench) {
	count, bound := b.size(manyApps, 50), b.size(32, 4)
	side := readerSide{name: fmt.Sprintf("crdbus, a cache of %d MB", bound), engine: load.Crdbus, replicas: 1, cacheBytes: int64(bound) * megabyte}
	more := b.compareMemory(b.estate(count, count), side, func(r *readers) {
		r.warmUp(load.EightDeployments, count)
		r.warmUp(load.PodsByLabel, count)
	})
	b.target(more <= float64(bound), "the full cache takes %s MB of the heap, and may take %d", figure(more), bound)
}

func cachePass(b *bench) {
	more := b.compareMemory(b.estate(1, b.size(100_000, 2000)), oneWorker, func(*readers) {})
	b.target(more <= 1, "the pass leaves %s MB in the cache, and may leave 1", figure(max(more, 0)))
}
