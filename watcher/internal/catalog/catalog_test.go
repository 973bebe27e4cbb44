package catalog

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/kinds"
	"github.com/crdbus/crdbus/internal/protocol"
)

const group = "example.com"

var (
	things      = protocol.KindID{Group: group, Version: "v1", Resource: "things"}
	thingRef    = protocol.Ref{Group: group, Version: "v1", Kind: "Thing"}
	unreachable = protocol.Condition{State: protocol.Unknown, Reason: protocol.ReasonUnreachable, Message: "refused"}
)

type crd = apiextensionsv1.CustomResourceDefinition

// thingCRD is established and serves v1, unless an edit says otherwise.
func thingCRD(edits ...func(*crd)) *crd {
	c := &crd{
		ObjectMeta: metav1.ObjectMeta{Name: "things." + group, UID: "first", Generation: 1},
		Spec: apiextensionsv1.CustomResourceDefinitionSpec{
			Group: group, Names: apiextensionsv1.CustomResourceDefinitionNames{Plural: "things", Kind: "Thing"},
			Versions: []apiextensionsv1.CustomResourceDefinitionVersion{{Name: "v1", Served: true}},
		},
	}
	c.Status.Conditions = []apiextensionsv1.CustomResourceDefinitionCondition{{Type: apiextensionsv1.Established, Status: apiextensionsv1.ConditionTrue}}
	for _, edit := range edits {
		edit(c)
	}
	return c
}

func notEstablished(c *crd) { c.Status.Conditions = nil }
func terminating(c *crd)    { c.DeletionTimestamp = &metav1.Time{} }
func notServed(c *crd)      { c.Spec.Versions[0].Served = false }

// discoveredThings is what discovery says of things that support some verbs.
func discoveredThings(verbs ...string) Discovery {
	return NewDiscovery(time.Time{}, []*metav1.APIResourceList{{GroupVersion: group + "/v1", APIResources: []metav1.APIResource{
		{Name: "things", Kind: "Thing", Verbs: verbs}, {Name: "things/status", Kind: "Thing"},
	}}}, nil)
}

func failedDiscovery() Discovery {
	return NewDiscovery(time.Time{}, nil, map[schema.GroupVersion]error{{Group: group, Version: "v1"}: errors.New("refused")})
}

// fixture is a catalog, and the copy that another role builds from its events.
type fixture struct {
	*Catalog
	t        *testing.T
	now      time.Time
	follower kinds.Catalog
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{Catalog: New(), t: t, now: time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)}
	f.follower = kinds.Empty()
	return f
}

// servingFixture has things installed, wanted and served by watch 1.
func servingFixture(t *testing.T) *fixture {
	f := newFixture(t)
	f.follow(f.SetCRD(thingCRD(), f.now))
	f.follow(f.demand(protocol.Want{Ref: thingRef}))
	f.follow(f.ReportWatch(things, 1, kinds.Established(), f.now))
	return f
}

func (f *fixture) demand(wants ...protocol.Want) Actions {
	return f.SetDemand(protocol.Demand{ID: protocol.DemandID{Epoch: 1, Count: f.Demand().Count + 1}, Wants: wants}, f.now)
}

// follow gives the events to the follower, and checks that they are all that it needs.
func (f *fixture) follow(actions Actions) {
	f.t.Helper()
	for _, event := range actions.Events {
		if event.Revision != 0 && !f.follower.Apply(event) {
			f.t.Errorf("revision %d does not follow %+v", event.Revision, f.follower.Revision())
		}
	}
	if got, want := f.follower.Lookup(thingRef), f.records.Lookup(thingRef); !reflect.DeepEqual(got, want) || f.follower.Revision() != f.records.Revision() {
		f.t.Errorf("the follower has %+v, want %+v", got, want)
	}
}

// expect follows some actions, and compares them in words.
func (f *fixture) expect(actions Actions, want ...string) {
	f.t.Helper()
	f.follow(actions)
	var got []string
	say := func(words ...string) { got = append(got, strings.Join(strings.Fields(strings.Join(words, " ")), " ")) }
	when := func(condition bool, word string) string {
		if condition {
			return word
		}
		return ""
	}
	for _, stop := range actions.Stop {
		say("stop", fmt.Sprint(stop.Watch), when(stop.KindGone, "gone"))
	}
	for _, set := range actions.SetPaths {
		say("paths", fmt.Sprint(set.Watch), strings.Join(set.Paths, ","))
	}
	for _, watch := range actions.SchemaChanged {
		say("schema", fmt.Sprint(watch))
	}
	for _, start := range actions.Start {
		say("start", fmt.Sprint(start.Watch), strings.Join(start.Paths, ","), when(start.JustInstalled, "new"))
	}
	for _, e := range actions.Events {
		say(when(e.Removed, "removed"), when(e.Revision == 0, "missing"), e.Resource, string(e.State), string(e.Reason),
			when(e.Watch != 0, fmt.Sprint("watch ", e.Watch)), strings.Join(e.Paths, ","))
	}
	if !slices.Equal(got, want) {
		f.t.Errorf("got %q, want %q", got, want)
	}
}

func TestAWantedKindFromAbsentToAbsent(t *testing.T) {
	f := newFixture(t)
	f.expect(f.demand(protocol.Want{Ref: thingRef}), "missing things Absent NotInstalled")
	if missing := f.Missing(); len(missing) != 1 || missing[0].KindID != things {
		t.Errorf("the missing kinds are %+v", missing)
	}
	f.expect(f.SetCRD(thingCRD(notEstablished), f.now), "things Pending NotEstablished")
	f.expect(f.SetCRD(thingCRD(), f.now), "start 1 new", "things Pending Listing")
	f.expect(f.ReportWatch(things, 1, kinds.Established(), f.now), "things Established watch 1")
	f.expect(f.SetCRD(thingCRD(terminating), f.now), "things Terminating watch 1")
	f.expect(f.DeleteCRD(thingCRD(), f.now), "stop 1 gone", "removed things Absent NotInstalled")
	f.expect(f.demand())
	if len(f.Missing())+len(f.Records()) != 0 {
		t.Errorf("%+v and %+v are left", f.Missing(), f.Records())
	}
}

func TestAnInstalledKindStaysEstablishedUnlessItsFirstListIsSlow(t *testing.T) {
	f := newFixture(t)
	f.expect(f.SetCRD(thingCRD(), f.now), "things Established")
	f.expect(f.demand(protocol.Want{Ref: thingRef}), "start 1")
	f.expect(f.ReportWatch(things, 1, kinds.Listing(), f.now), "things Pending Listing")
	f.expect(f.ReportWatch(things, 1, kinds.Established(), f.now), "things Established watch 1")
}

func TestAnOptionalWantChangesNoStateAndRestsAfterAFailure(t *testing.T) {
	f := newFixture(t)
	optional := protocol.Want{Ref: thingRef, Optional: true}
	unavailable := func(reason protocol.Reason) protocol.Condition {
		return protocol.Condition{State: protocol.Unavailable, Reason: reason}
	}
	after := func(wait time.Duration) Actions {
		f.now = f.now.Add(wait)
		return f.Tick(f.now)
	}
	f.expect(f.demand(optional))
	f.expect(f.SetCRD(thingCRD(), f.now), "start 1 new", "things Established")
	f.expect(f.ReportWatch(things, 1, kinds.Listing(), f.now))
	if listing := f.Listing(f.now); len(listing) > 0 {
		t.Errorf("a standby waits for %q", listing)
	}
	f.expect(f.ReportWatch(things, 1, unavailable(protocol.ReasonForbidden), f.now), "stop 1")
	f.expect(after(restAfterFailure - time.Second))
	f.expect(after(2*time.Second), "start 2")
	f.expect(f.ReportWatch(things, 2, kinds.Established(), f.now), "things Established watch 2")
	f.expect(f.ReportWatch(things, 2, unavailable(protocol.ReasonTooLarge), f.now), "stop 2", "things Established")
	f.expect(after(restAfterTooLarge - time.Second))

	// A controller that declares the kind waits for no rest, and is told what is wrong.
	f.expect(f.demand(optional, protocol.Want{Ref: thingRef}), "start 3")
	f.expect(f.ReportWatch(things, 3, unavailable(protocol.ReasonTooLarge), f.now), "things Unavailable TooLarge")
	f.expect(f.demand(optional), "stop 3", "things Established")
}

func TestInputsThatChangeNothingGiveNoAction(t *testing.T) {
	f := servingFixture(t)
	f.now = f.now.Add(time.Hour)
	f.expect(f.SetCRD(thingCRD(), f.now))
	f.expect(f.SetDiscovery(discoveredThings("list", "watch"), f.now))
	f.expect(f.demand(protocol.Want{Ref: thingRef}))
	f.expect(f.ReportWatch(things, 1, kinds.Established(), f.now))
	f.expect(f.ReportCRDWatch(kinds.Established(), f.now))
	f.expect(f.Tick(f.now))
}

func TestAnOlderDemandIsIgnored(t *testing.T) {
	f := servingFixture(t)
	f.expect(f.SetDemand(protocol.Demand{ID: protocol.DemandID{Count: 9}}, f.now))
	f.expect(f.Tick(f.now.Add(time.Hour)))
}

func TestControllersShareOneWatchWithAllTheirPaths(t *testing.T) {
	f := newFixture(t)
	f.follow(f.SetCRD(thingCRD(), f.now))
	byKind := protocol.Want{Ref: thingRef, Paths: []string{"b"}}
	byResource := protocol.Want{Ref: protocol.Ref{Group: group, Version: "v1", Resource: "things"}, Paths: []string{"b", "a"}}
	f.expect(f.demand(byKind, byResource), "start 1 a,b")
	f.expect(f.ReportWatch(things, 1, kinds.Established(), f.now), "things Established watch 1 a,b")
	f.expect(f.demand(byKind), "paths 1 b", "things Established watch 1 b")
}

func TestAWatchOutlivesAShortGapInTheDemand(t *testing.T) {
	f := servingFixture(t)
	f.expect(f.demand())
	f.now = f.now.Add(watchLinger)
	f.expect(f.Tick(f.now))
	f.expect(f.demand(protocol.Want{Ref: thingRef}))

	f.expect(f.demand())
	f.expect(f.Tick(f.now.Add(watchLinger)))
	f.expect(f.Tick(f.now.Add(watchLinger+time.Millisecond)), "stop 1", "things Established")
}

func TestAPartialDemandOnlyAdds(t *testing.T) {
	f := servingFixture(t)
	f.follow(f.demand(protocol.Want{Ref: thingRef, Paths: []string{"a"}}))
	partial := protocol.Demand{ID: protocol.DemandID{Epoch: 2, Count: 1}, Partial: true}
	f.expect(f.SetDemand(partial, f.now))
	f.expect(f.Tick(f.now.Add(time.Hour)))
	partial.Wants = []protocol.Want{{Ref: thingRef, Paths: []string{"b"}}}
	f.expect(f.SetDemand(partial, f.now), "paths 1 a,b", "things Established watch 1 a,b")

	f.expect(f.SetDemand(protocol.Demand{ID: partial.ID}, f.now))
	f.expect(f.Tick(f.now.Add(time.Hour)), "stop 1", "things Established")
}

func TestAWatchStartsFromTheOldestOfTheLatestPositionsInItsOwnCRD(t *testing.T) {
	f := newFixture(t)
	demand := protocol.Demand{ID: protocol.DemandID{Epoch: 1, Count: 1}}
	for _, since := range []uint64{20, 30} {
		demand.Wants = []protocol.Want{
			{Ref: protocol.Ref{Group: group, Version: "v1", Resource: "things"}, Since: 40, UID: "first"},
			{Ref: thingRef, Since: since, UID: "first"},
			{Ref: protocol.Ref{Group: group, Kind: "Thing"}, Since: 10, UID: "another"},
			{Ref: protocol.Ref{Group: group, Resource: "things"}, UID: "first"},
		}
		f.SetDemand(demand, f.now)
	}
	if starts := f.SetCRD(thingCRD(), f.now).Start; len(starts) != 1 || starts[0].Since != 30 {
		t.Errorf("got %+v", starts)
	}
}

func TestAKindCountsAsListingUntilItsWatchServesOrIsBroken(t *testing.T) {
	f := newFixture(t)
	f.SetCRD(thingCRD(), f.now)
	f.demand(protocol.Want{Ref: thingRef})
	for _, step := range []struct {
		report  protocol.Condition
		age     time.Duration
		listing bool
	}{
		{protocol.Condition{}, 0, true},
		{kinds.Listing(), time.Hour, true},
		{unreachable, 0, true},
		{unreachable, listingPatience, false},
		{protocol.Condition{State: protocol.Unavailable, Reason: protocol.ReasonForbidden}, 0, false},
		{kinds.Established(), 0, false},
		{unreachable, 0, false},
	} {
		f.ReportWatch(things, 1, step.report, f.now)
		if got := f.Listing(f.now.Add(step.age)); slices.Contains(got, "things."+group) != step.listing {
			t.Errorf("after %+v: got %q", step.report, got)
		}
	}
}

func TestAFailingWatchSetsTheConditionAndOnlyNewsIsPublished(t *testing.T) {
	f := servingFixture(t)
	f.now = f.now.Add(time.Minute)
	failedAt := f.now
	f.expect(f.ReportWatch(things, 1, unreachable, f.now), "things Unknown Unreachable")
	f.now = f.now.Add(time.Minute)
	reworded := unreachable
	reworded.Message = "refused on another port"
	f.expect(f.ReportWatch(things, 1, reworded, f.now))
	if since := f.follower.Lookup(thingRef).Since; !since.Equal(failedAt) {
		t.Errorf("failing since %v, want %v", since, failedAt)
	}
	forbidden := protocol.Condition{State: protocol.Unavailable, Reason: protocol.ReasonForbidden}
	f.expect(f.ReportWatch(things, 1, forbidden, f.now), "things Unavailable Forbidden")
	f.expect(f.ReportWatch(things, 1, kinds.Established(), f.now), "things Established watch 1")
}

func TestANewSpecIsToldToTheWatch(t *testing.T) {
	f := servingFixture(t)
	f.expect(f.SetCRD(thingCRD(func(c *crd) { c.Generation++ }), f.now), "schema 1", "things Established watch 1")
}

func TestAVersionThatIsNoLongerServedLosesItsWatchButNotItsObjects(t *testing.T) {
	f := servingFixture(t)
	f.expect(f.SetCRD(thingCRD(notServed), f.now), "stop 1", "things Unavailable VersionNotServed")
	f.expect(f.SetCRD(thingCRD(), f.now), "start 2", "things Pending Listing")
	f.expect(f.SetCRD(thingCRD(func(c *crd) { c.Spec.Versions[0].Name = "v2" }), f.now),
		"stop 2", "removed things Unavailable VersionNotServed", "things Established")
}

func TestAReplacedCRDGetsANewWatchAndTheOldOneIsNotHeard(t *testing.T) {
	f := servingFixture(t)
	f.expect(f.SetCRD(thingCRD(func(c *crd) { c.UID = "second" }), f.now),
		"stop 1 gone", "start 2 new", "removed things Absent NotInstalled", "things Pending Listing")
	f.expect(f.ReportWatch(things, 1, unreachable, f.now))
}

func TestDiscoveryDoesNotBringBackADeletedCRDsKind(t *testing.T) {
	f := servingFixture(t)
	f.follow(f.DeleteCRD(thingCRD(), f.now))
	f.expect(f.SetDiscovery(discoveredThings("list", "watch"), f.now))
}

func TestAnAggregatedAPICanTakeADeletedCRDsPlace(t *testing.T) {
	f := servingFixture(t)
	f.follow(f.DeleteCRD(thingCRD(), f.now))
	found := discoveredThings("list", "watch")
	found.began = f.now.Add(discoveryLag)
	f.expect(f.SetDiscovery(found, f.now.Add(time.Minute)))
	found.began = f.now.Add(discoveryLag + time.Second)
	f.expect(f.SetDiscovery(found, f.now.Add(time.Minute)), "start 2", "things Pending Listing")
	f.expect(f.ReportWatch(things, 2, kinds.Established(), f.now), "things Established watch 2")
}

func TestADiscoveredKindIsUnknownAndNotAbsentWhileDiscoveryFails(t *testing.T) {
	f := newFixture(t)
	f.expect(f.SetDiscovery(discoveredThings("list", "watch"), f.now), "things Established")
	if !f.follower.Lookup(thingRef).HasStatus {
		t.Error("the status subresource was not noticed")
	}
	f.expect(f.demand(protocol.Want{Ref: thingRef}), "start 1")
	f.expect(f.SetDiscovery(failedDiscovery(), f.now), "stop 1", "removed things Unknown Unreachable", "Unknown Unreachable")
	f.expect(f.SetDiscovery(Discovery{}, f.now), "removed Absent NotInstalled", "missing things Absent NotInstalled")
}

func TestAKindWithoutAWatchVerbIsUnavailableOnceItIsWanted(t *testing.T) {
	f := newFixture(t)
	f.expect(f.SetDiscovery(discoveredThings("get", "list"), f.now), "things Established")
	f.expect(f.demand(protocol.Want{Ref: thingRef}), "things Unavailable NotWatchable")
}

func TestNoKindIsAbsentWhileTheCRDsCannotBeWatched(t *testing.T) {
	f := newFixture(t)
	f.expect(f.ReportCRDWatch(unreachable, f.now), "Unknown Unreachable")
	f.expect(f.demand(protocol.Want{Ref: thingRef}), "missing things Unknown Unreachable")
	f.follow(f.ReportCRDWatch(kinds.Established(), f.now))
	if state := f.follower.Lookup(thingRef).State; state != protocol.Absent {
		t.Errorf("afterwards the kind is %s", state)
	}
}

func TestDiscoveryDoesNotStandInForAFirstListOfCRDsThatIsLate(t *testing.T) {
	f := newFixture(t)
	f.follow(f.ReportCRDWatch(unreachable, f.now))
	f.expect(f.SetDiscovery(discoveredThings("list", "watch"), f.now))
	f.expect(f.demand(protocol.Want{Ref: thingRef, UID: "first", Since: 7}), "missing things Unknown Unreachable")
	actions := f.SetCRD(thingCRD(), f.now)
	f.expect(actions, "start 1", "things Pending Listing")
	if start := actions.Start[0]; start.Since != 7 || start.JustInstalled {
		t.Errorf("the watch should go on from the dispatcher's position: %+v", start)
	}
}

func TestDiscoveryStandsInForCRDsThatMayNotBeListed(t *testing.T) {
	f := newFixture(t)
	f.follow(f.ReportCRDWatch(unreachable, f.now))
	f.follow(f.SetDiscovery(discoveredThings("list", "watch"), f.now))
	for _, condition := range []protocol.Condition{{State: protocol.Unavailable, Reason: protocol.ReasonForbidden}, unreachable} {
		f.follow(f.ReportCRDWatch(condition, f.now))
		if state := f.follower.Lookup(thingRef).State; state != protocol.Established {
			t.Errorf("with the CRDs %s, the kind is %s", condition.Reason, state)
		}
	}
	f.expect(f.SetCRD(thingCRD(), f.now), "things Established")
}

func TestARecordRepeatsWhatItsCRDSays(t *testing.T) {
	f := newFixture(t)
	f.follow(f.SetCRD(thingCRD(func(c *crd) {
		c.Spec.Scope = apiextensionsv1.NamespaceScoped
		c.Spec.Versions[0].Subresources = &apiextensionsv1.CustomResourceSubresources{Status: &apiextensionsv1.CustomResourceSubresourceStatus{}}
		c.Spec.Versions[0].SelectableFields = []apiextensionsv1.SelectableField{{JSONPath: ".spec.colour"}}
		c.Status.Conditions = []apiextensionsv1.CustomResourceDefinitionCondition{
			{Type: apiextensionsv1.NamesAccepted, Status: apiextensionsv1.ConditionFalse, Message: "Thing is taken"},
		}
	}), f.now))
	want := protocol.Kind{
		KindID: things, Kind: "Thing", Namespaced: true, HasStatus: true, Selectable: []string{"spec.colour"}, UID: "first", Generation: 1, Since: f.now,
		Condition: protocol.Condition{State: protocol.Pending, Reason: protocol.ReasonNotEstablished, Message: "its CRD's names were refused: Thing is taken"},
	}
	if got := f.follower.Lookup(thingRef); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
