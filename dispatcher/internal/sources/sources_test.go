package sources_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/crdbus/crdbus/dispatcher/internal/sources"
	"github.com/crdbus/crdbus/internal/protocol"
)

func TestFeedsNoticeRepeats(t *testing.T) {
	feeds := newFixture(t).feeds
	for _, step := range []struct {
		sequence uint64
		isNew    bool
	}{{5, true}, {6, true}, {6, false}, {8, true}, {7, false}} {
		if isNew := feeds.Event(&protocol.Event{Epoch: 1, Watch: 1, Sequence: step.sequence}); isNew != step.isNew {
			t.Errorf("event %d: new %v", step.sequence, isNew)
		}
	}
}

func TestAScanUnderWayFinishesBeforeTheNext(t *testing.T) {
	f := newFixture(t)
	f.add(spec("sites"))
	f.Resync("")
	f.scan(protocol.KeysPage{Next: "m"})
	f.Resync("")
	f.Resync("")
	for range 5 {
		f.scan(lastPage())
	}
	var after []string
	for _, request := range f.pages {
		after = append(after, request.After)
	}
	if want := []string{"", "m", ""}; !slices.Equal(after, want) || f.Resyncing() {
		t.Errorf("asked for the pages after %q, want %q", after, want)
	}
}

func TestAPageDoesNotOverrideALaterEvent(t *testing.T) {
	f := newFixture(t)
	f.add(spec("sites"))
	f.Advance(f, f.now)
	deleting := site("a", "")
	deleting.Deleting = true
	f.event(deleting)
	f.Scanned(1, lastPage(site("a", ""), site("b", "")), f.keys(), f.now)
	f.expectWoken("a b")
	if !f.Deleting(deleting.Key) {
		t.Error("the page's older state won")
	}
	f.Resync("")
	f.scan(lastPage())
	if f.Deleting(deleting.Key) {
		t.Error("an object that a whole scan did not meet is still remembered")
	}
}

func TestARefusedPageIsAskedForAgainAfterABackOff(t *testing.T) {
	f := newFixture(t)
	f.add(spec("sites"))
	f.scan(protocol.KeysPage{Refused: true})
	atOnce := f.scan(lastPage())
	f.now = f.now.Add(time.Second)
	if later := f.scan(lastPage()); atOnce != 0 || later != 1 {
		t.Errorf("asked %d times at once, and %d times later", atOnce, later)
	}
}

func newRoutedFixture(t *testing.T) *fixture {
	f := newFixture(t)
	declared := spec("sites")
	declared.Sources[0].RoutedByWorker = true
	f.add(declared)
	f.route(protocol.Report{Routed: &protocol.Routed{}})
	f.Scanned(1, lastPage(), f.keys(), f.now)
	return f
}

func TestEventsWhoseCodeKeepsFailingAreLeftForAResync(t *testing.T) {
	f := newRoutedFixture(t)
	f.event(site("a", ""))
	f.expectWoken("")
	failed := protocol.Report{Outcome: protocol.Failed, Error: "oops", Routed: &protocol.Routed{Through: 1, Presented: true}}
	for range 3 {
		f.now = f.now.Add(100 * time.Millisecond)
		if task, _ := f.route(failed); task.AfterSequence != 0 {
			t.Fatal("the event was skipped too soon")
		}
	}
	f.event(site("b", ""))
	if task, _ := f.route(protocol.Report{Routed: &protocol.Routed{Through: 2}}); task.AfterSequence != 1 {
		t.Fatal("the event still holds up the next")
	}
	if message := f.Newest().RoutingError(); !strings.Contains(message, "oops") {
		t.Errorf("the status says %q", message)
	}
	if early, due := f.TakeRepairs(f.now), f.TakeRepairs(f.now.Add(time.Second)); early || !due {
		t.Fatalf("a resync is due at once: %v, and after a second: %v", early, due)
	}
	f.Resync("")
	f.route(protocol.Report{Routed: &protocol.Routed{}})
	if message := f.Newest().RoutingError(); message != "" {
		t.Errorf("after a clean scan, the status says %q", message)
	}
}

func TestTheLastEventsOfAKindThatWentAreStillRouted(t *testing.T) {
	f := newRoutedFixture(t)
	f.event(site("a", ""))
	f.kind.State, f.kind.Watch = protocol.Absent, 0
	if _, went := f.Refresh(); !went || f.Newest().KindGone() {
		t.Fatalf("the kind went: %v; the build is done with it: %v", went, f.Newest().KindGone())
	}
	deletion := protocol.Wake{Key: protocol.Key{Name: "a"}, UID: "uid", Gone: true}
	f.route(protocol.Report{Routed: &protocol.Routed{Through: 1, Wakes: []protocol.Wake{deletion, {Key: protocol.Key{Name: "leftover"}}}}})
	f.expectWoken("a")
	if !f.Newest().KindGone() || len(f.feeds.Listeners(siteWatch)) > 0 {
		t.Error("the route still follows the old watch")
	}
}

func TestAnInterestWakesItsKeyAndIsInTheDemand(t *testing.T) {
	f := newFixture(t)
	sets := slices.Values([]*sources.Set{f.Set})
	follower, interests := protocol.Key{Name: "follower"}, []protocol.Interest{{Ref: sites, Labels: "tier=free"}}
	f.event(site("earlier", ""))
	granted := f.feeds.EventsSeen()
	f.event(site("early", ""))
	if missed := f.Follow(follower, interests, granted); !missed {
		t.Error("an event during the reconcile went unnoticed")
	}
	if wants, changed := f.feeds.Wants(sets); !changed || len(wants) != 1 {
		t.Errorf("wants %v", wants)
	}
	free := site("free", "")
	free.Labels = map[string]string{"tier": "free"}
	f.event(site("other", ""))
	f.event(free)
	f.expectWoken("follower")
	f.sequence++
	f.event(site("other", ""))
	f.replay(&protocol.History{Expired: true})
	f.expectWoken("follower")
	f.Unfollow(follower)
	f.event(free)
	f.expectWoken("")
	if wants, changed := f.feeds.Wants(sets); !changed || len(wants) != 0 {
		t.Errorf("still wants %v", wants)
	}
}

func TestTheOlderOfTwoOverlappingClaimsStands(t *testing.T) {
	f := newFixture(t)
	f.add(spec("sites", "red"))
	overlapping, beside := sources.NewSet("overlapping", f.feeds), sources.NewSet("beside", f.feeds)
	overlapping.AddBuild(spec("overlapping", "red", "pink"), f.now.Add(time.Second))
	beside.AddBuild(spec("beside", "blue"), f.now.Add(time.Second))
	f.claims.Arrange(slices.Values([]*sources.Set{overlapping, beside, f.Set}))
	if f.Newest().Refusal() != "" || !strings.Contains(overlapping.Newest().Refusal(), "crdbus forget sites") {
		t.Errorf("the refusals are %q and %q", f.Newest().Refusal(), overlapping.Newest().Refusal())
	}
	if !slices.Equal(f.Rivals(), []string{"beside"}) {
		t.Errorf("the rivals are %q", f.Rivals())
	}
	f.scan(lastPage(site("a", "red"), site("b", "blue"), site("c", "pink")))
	if count, values := f.Newest().Unclaimed(); count != 1 || !slices.Equal(values, []string{"pink"}) {
		t.Errorf("%d are unclaimed, with %q", count, values)
	}
}

func TestAScanTellsABuildOfAnObjectThatLeftItsClaimUnseen(t *testing.T) {
	f := newFixture(t)
	f.add(spec("sites", "red"))
	f.scan(lastPage(site("a", "red")))
	f.expectWoken("a")
	f.Resync("")
	f.scan(lastPage(site("a", "blue"), site("b", "blue")))
	if len(f.woken) != 1 || f.woken[0].Claimed != (protocol.Claimed{Path: classPath, Value: "red"}) {
		t.Errorf("woke %+v", f.woken)
	}
}

func TestAudience(t *testing.T) {
	f := newFixture(t)
	builds := map[string]*sources.Build{"old": f.add(spec("sites", "red")), "new": f.add(spec("sites", "red", "blue"))}
	audience := func(candidate sources.Candidate, allHeard bool) string {
		audience, wanted := f.Audience(candidate, allHeard)
		if !wanted {
			return "dropped"
		}
		return strings.Join(slices.DeleteFunc([]string{"old", "new"}, func(name string) bool { return !f.Includes(audience, builds[name]) }), " ")
	}
	candidate := func(name, value string) sources.Candidate {
		c := sources.Candidate{Key: protocol.Key{Name: name}}
		if value != "" {
			c.Claimed = protocol.Claimed{Path: classPath, Value: value}
		}
		return c
	}
	if got := audience(candidate("moved", "red"), true); got != "" {
		t.Errorf("before the builds have scanned, a key goes to %q", got)
	}
	f.scan(lastPage(site("red", "red"), site("blue", "blue", "sites"), site("finalized", "green", "sites"), site("moved", "green")))

	for name, test := range map[string]struct {
		candidate sources.Candidate
		allHeard  bool
		want      string
	}{
		"claimed by both":               {candidate("red", ""), false, "new"},
		"claimed by one, and finalized": {candidate("blue", "red"), false, "new"},
		"moved from one's claim":        {candidate("moved", "blue"), false, "new"},
		"moved from both claims":        {candidate("moved", "red"), false, "new"},
		"moved from no live claim":      {candidate("moved", "pink"), true, "dropped"},
		"only finalized":                {candidate("finalized", ""), true, "new"},
		"only finalized, in roll call":  {candidate("finalized", ""), false, ""},
		"nobody's":                      {candidate("moved", ""), true, "dropped"},
		"nobody's, in roll call":        {candidate("moved", ""), false, ""},
		"gone, with no known value":     {sources.Candidate{Key: protocol.Key{Name: "gone"}, Gone: true}, true, "new"},
		"nameless":                      {candidate("", ""), false, "new"},
	} {
		if got := audience(test.candidate, test.allHeard); got != test.want {
			t.Errorf("%s: goes to %q, want %q", name, got, test.want)
		}
	}
}
