package main

import (
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/bench/system"
	"github.com/crdbus/crdbus/integration/testbed"
)

func init() {
	register(row{name: "bad-keys", about: "the wait of healthy keys, at 20 edits a second, beside keys that fail, hang or kill their process", run: badKeys})
}

var (
	medianWait = measure{"median wait of a healthy key's edit", "ms"}
	hungRuns   = measure{"reconciles of each hung key", "reconciles"}
	deaths     = measure{"processes killed by one key", "processes"}
)

// The company that healthy keys have.
const (
	alone      = "no bad key"
	withFailed = "30 keys' writes fail"
	withHung   = "3 keys hang"
	withKiller = "1 key kills"
)

func badKeys(b *bench) {
	side := func(engine load.Engine) func(*bench) { return func(b *bench) { b.measureBadKeys(engine) } }
	b.trials(b.together(side(load.Crdbus), side(load.Typed)))

	usual := b.summary(medianWait, sideOf(load.Crdbus, alone)).Median
	for _, company := range []string{withFailed, withHung, withKiller} {
		slowdown := b.summary(medianWait, sideOf(load.Crdbus, company)).Median / usual
		b.target(slowdown <= 1.5, "%s: the median wait is %s times the usual one, and may be 1.5", company, figure(slowdown))
	}
	b.atMost(longestWait, 500, "keys fail or hang", sideOf(load.Crdbus, withFailed), sideOf(load.Crdbus, withHung))
	b.atMost(hungRuns, 1, withHung, string(load.Crdbus))
}

func (b *bench) measureBadKeys(engine load.Engine) {
	const objects = 100
	window := time.Duration(b.size(6, 2)) * time.Second
	s := b.system(engine, b.widgets(objects, kilobyte), objects)
	// beside edits healthy keys while bad ones do their harm. It then deletes the bad ones.
	beside := func(company string, harm func() (bad []system.Change)) {
		period := s.Begin()
		stop := s.KeepEditing(50 * time.Millisecond)
		bad := harm()
		edits := stop()
		for _, edit := range bad {
			s.Delete(edit.Name)
		}
		s.Revive()
		waits := period.AwaitAll(edits...)
		b.record(medianWait, sideOf(engine, company), milliseconds(waits[len(waits)/2]))
		b.record(longestWait, sideOf(engine, company), milliseconds(slices.Max(waits)))
	}
	// The first edit of a key creates its object, which costs more than the later ones.
	s.Begin().AwaitAll(s.EditMany("edited", system.EditedKeys, load.Edit{})...)

	beside(alone, func() []system.Change {
		time.Sleep(window)
		return nil
	})
	s.API.Refuse(testbed.Refusal{Code: http.StatusInternalServerError, When: func(r testbed.Request) bool {
		return r.Method == http.MethodPatch && strings.Contains(r.Path, "/failing-")
	}})
	beside(withFailed, func() []system.Change {
		failing := s.EditMany("failing", 30, load.Edit{})
		time.Sleep(window)
		return failing
	})
	beside(withHung, func() []system.Change {
		period := s.Begin()
		hung := s.EditMany("hung", 3, load.Edit{Takes: window + time.Second, Trouble: load.Hangs})
		time.Sleep(window)
		b.record(hungRuns, string(engine), float64(period.Runs().Count(load.Running))/float64(len(hung)))
		return hung
	})
	s.AwaitQuiet()
	beside(withKiller, func() []system.Change {
		killer, killed := s.Edit("killer", load.Edit{Trouble: load.Kills}), 0
		for range b.size(20, 5) {
			time.Sleep(time.Second)
			killed += s.Revive()
		}
		b.record(deaths, string(engine), float64(killed))
		return []system.Change{killer}
	})
}
