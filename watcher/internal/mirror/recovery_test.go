package mirror_test

import (
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/watcher/internal/mirror"
	"github.com/crdbus/crdbus/watcher/internal/mirror/mirrortest"
	"github.com/crdbus/crdbus/watcher/internal/store"
)

// cut breaks the watch, and fails every request until the faults are replaced.
func (f *fixture) cut(err error) {
	f.server.SetFaults(faults{ListErr: err, WatchErr: err})
	f.server.EndWatches(io.EOF)
	synctest.Wait()
}

func (f *fixture) mend() {
	f.server.SetFaults(faults{})
	pass(4 * time.Second)
}

func (f *fixture) wantPages(want int) {
	f.t.Helper()
	if got := f.server.Counts().Pages; got != want {
		f.t.Errorf("got %d requests for a page, want %d", got, want)
	}
}

// wantHistory compares all that follows a request, written as each event's "type name" and then the flags.
func (f *fixture) wantHistory(request protocol.HistoryRequest, want string) {
	f.t.Helper()
	var got []string
	page := protocol.History{More: true, Sequence: request.AfterSequence}
	for page.More {
		request.AfterSequence = page.Sequence
		page = f.mirror.History(f.t.Context(), request)
		for _, event := range page.Events {
			got = append(got, fmt.Sprint(event.Type, " ", event.Object.Name))
		}
	}
	if page.DeletionsMissed {
		got = append(got, "deletions missed")
	}
	if page.Expired {
		got = append(got, "expired")
	}
	if page.Refused {
		got = append(got, "refused")
	}
	if strings.Join(got, ", ") != want {
		f.t.Errorf("got the history %q, want %q", got, want)
	}
}

// after is the request of an asker that saw the kind at a version, as the server now has that.
func (f *fixture) after(version uint64) protocol.HistoryRequest {
	f.t.Helper()
	var checksum protocol.Checksum
	err := f.server.MetadataAt(f.t.Context(), version, func(object protocol.Object) {
		checksum += store.ChecksumOf(object.Name, object.ResourceVersion)
	})
	if err != nil {
		f.t.Fatal(err)
	}
	f.server.Counts()
	return protocol.HistoryRequest{AfterVersion: version, AfterChecksum: checksum}
}

func TestAnOutageCostsNoListAndIsReportedOnlyIfItLasts(t *testing.T) {
	for _, err := range []error{errRefused, errBusy, apierrors.NewInternalError(io.EOF)} {
		inBubble(t, func(_ *testing.T, f *fixture) {
			f.startServing()
			f.server.Put("b", "kept")
			synctest.Wait()
			f.cut(err)
			f.server.Delete("a")
			pass(25 * time.Second)
			f.wantList("first kept")
			f.mend()
			f.wantList("kept")
			f.wantEvents("1 added b", "2 deleted a")
			f.wantReports(retrying, "Established")

			f.cut(errRefused)
			pass(time.Minute)
			f.mend()
			f.wantReports(retrying, "Unknown Unreachable", "Established")
			f.wantEvents()
			f.wantPages(0)
		})
	}
}

func TestAWatchThatKeepsFailingLeadsToAList(t *testing.T) {
	inBubble(t, func(_ *testing.T, f *fixture) {
		f.startServing()
		f.server.SetFaults(faults{WatchErr: apierrors.NewInternalError(io.EOF)})
		f.server.EndWatches(io.EOF)
		pass(time.Minute)
		f.wantPages(0)
		f.wantList("refused")
		f.mend()
		f.wantPages(1)
		f.wantList("first")
	})
}

func TestAPageThatIsPutOffIsAskedForAgainWhenTheServerSaid(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		f.putMany(10 * mirrortest.PageSize)
		pages := 0
		var refusedAt time.Time
		f.server.SetFaults(faults{PageErr: func(mirror.PageRequest) error {
			if pages++; pages%4 == 0 {
				refusedAt = time.Now()
				return apierrors.NewTooManyRequests("busy", 4)
			}
			if time.Since(refusedAt) < 4*time.Second {
				t.Error("the mirror did not wait")
			}
			return nil
		}})
		f.start()
		pass(12 * time.Second)
		f.wantPages(11 + 3)
		f.wantReports("Pending Listing", "Established")
	})
}

func TestAListSurvivesItsContinueToken(t *testing.T) {
	for expiries, wantPages := range map[int]int{1: 2 + 2, 1000: 2 + 2 + 1} {
		inBubble(t, func(_ *testing.T, f *fixture) {
			f.putMany(2 * mirrortest.PageSize)
			f.startServing()
			f.server.SetFaults(faults{PageErr: func(request mirror.PageRequest) error {
				if request.Continue == "" || expiries == 0 {
					return nil
				}
				expiries--
				return errExpired
			}})
			f.server.EndWatches(errExpired)
			f.server.Delete("a")
			pass(time.Second)
			f.wantPages(wantPages)
			f.wantEvents("1 deleted a")
			f.wantReports("Established")
		})
	}
}

func TestASlowRelistServesMeanwhile(t *testing.T) {
	inBubble(t, func(_ *testing.T, f *fixture) {
		f.putMany(3 * mirrortest.PageSize)
		f.startServing()
		f.server.SetFaults(faults{ListDelay: 8 * time.Second})
		f.server.EndWatches(errExpired)
		f.server.Put("a", "second")
		pass(10 * time.Second)
		f.wantRead(protocol.Read{Keys: []protocol.Key{{Name: "a"}}}, "second")
		pass(time.Minute)
		f.wantPages(4)
		f.wantEvents("1 modified a")
		f.wantReports("Established")
	})
}

func TestARestoreIsFoundAlthoughTheServerHasPassedTheStore(t *testing.T) {
	for name, test := range map[string]struct {
		// lost follows the backup, and later follows the restore.
		lost, later func(*mirrortest.Server)
		want        string
	}{
		"the last event is lost": {
			func(s *mirrortest.Server) { s.Put("a", "lost") }, func(s *mirrortest.Server) { s.WriteOtherKind() }, "backed-up",
		},
		"another event has its version": {
			func(s *mirrortest.Server) { s.Put("a", "lost") }, func(s *mirrortest.Server) { s.Put("b", "new") }, "backed-up new",
		},
		"a creation is lost, and the watch is too old": {
			func(s *mirrortest.Server) { s.Put("b", "lost") }, func(s *mirrortest.Server) { s.WriteOtherKind(); s.Compact() }, "backed-up",
		},
		"an event is hidden below a bookmark": {
			func(s *mirrortest.Server) { s.WriteOtherKind() }, func(s *mirrortest.Server) { s.Put("b", "new") }, "backed-up new",
		},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(_ *testing.T, f *fixture) {
				f.startServing()
				backup := f.server.Put("a", "backed-up")
				test.lost(f.server)
				pass(11 * time.Minute)
				position := f.after(f.store.Version())
				f.cut(errRefused)
				f.server.Restore(backup)
				test.later(f.server)
				f.server.WriteOtherKind()
				f.mend()
				pass(10 * time.Second)
				f.wantList(test.want)
				f.wantHistory(position, "expired")
			})
		})
	}
}

func TestOtherContentAtTheLastEventsVersionIsPublished(t *testing.T) {
	inBubble(t, func(_ *testing.T, f *fixture) {
		f.startServing()
		lost := f.server.Put("a", "lost")
		synctest.Wait()
		f.cut(errRefused)
		f.server.Restore(lost - 1)
		f.server.Put("a", "new")
		f.mend()
		f.wantList("new")
		f.wantEvents("1 modified a", "2 modified a")
	})
}

func TestAColdStartReplaysWhatFollowsItsPosition(t *testing.T) {
	for name, test := range map[string]struct {
		others    int
		compacted bool
		want      string
		wantPages int
	}{
		"a small kind": {want: "deleted a, modified b, added c", wantPages: 1},
		"a large kind": {others: largeKind, want: "deleted a, modified b, added c", wantPages: 7},
		"compacted":    {compacted: true, want: "expired", wantPages: 2},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, f *fixture) {
				f.putMany(test.others)
				f.server.Put("b", "old")
				since := f.server.Put("unchanged", "")
				f.server.Delete("a")
				f.server.Put("b", "second")
				f.server.Put("c", "third")
				f.server.WriteOtherKind()
				position := f.after(since)
				if test.compacted {
					f.server.Compact()
				}
				f = newFixture(t, f.server, since)
				f.start()
				pass(1900 * time.Millisecond)
				f.wantReports("Established")
				f.wantPages(test.wantPages)
				f.wantRead(protocol.Read{Limit: 2}, "second third")
				f.wantHistory(position, test.want)
			})
		})
	}
}

func TestAStoreListedInThePastServesNothingUntilItHasCaughtUp(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		f.server.Put("a", "second")
		f.server.SetFaults(faults{HoldEvents: true})
		f = newFixture(t, f.server, 1)
		f.start()
		pass(time.Second)
		f.wantReports()
		if got := f.read(protocol.Read{}); got == "first" {
			t.Error("the past was served")
		}
		f.mend()
		f.wantList("second")
	})
}

func TestAColdStartFindsThatItsPositionIsFromBeforeARestore(t *testing.T) {
	for name, test := range map[string]struct {
		laterWrites int
		rewinds     bool
	}{
		"the server is below the position":   {0, true},
		"the server has passed the position": {5, true},
		"the first list is after it":         {5, false},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, f *fixture) {
				backup := f.server.Put("brought-back", "")
				f.server.Delete("brought-back")
				position := f.after(backup + 1)
				f.server.Restore(backup)
				for range test.laterWrites {
					f.server.WriteOtherKind()
				}
				if test.rewinds {
					f = newFixture(t, f.server, position.AfterVersion)
				}
				f.start()
				pass(time.Second)
				f.wantHistory(position, "expired")
			})
		})
	}
}

func TestAWatcherThatLagsIsWaitedForAndNotTakenForRestored(t *testing.T) {
	inBubble(t, func(_ *testing.T, f *fixture) {
		f.startServing()
		f.server.SetFaults(faults{HoldEvents: true})
		position := f.after(f.server.Put("b", ""))
		f.server.Put("c", "")
		for range 5 {
			f.wantHistory(position, "refused")
		}
		f.mend()
		f.wantHistory(position, "added c")
	})
}

func TestAPositionFromJustBeforeTheFirstListHoldsIfNothingWasDeleted(t *testing.T) {
	for deleted, want := range map[bool]struct {
		history  string
		requests counts
	}{false: {"added c", counts{}}, true: {"added c, deleted b, deletions missed", counts{MetadataAt: 1, Pages: 1}}} {
		inBubble(t, func(_ *testing.T, f *fixture) {
			position := f.after(f.server.Put("b", ""))
			f.server.WriteOtherKind()
			if deleted {
				f.server.Delete("b")
			}
			f.startServing()
			f.server.Put("c", "")
			synctest.Wait()
			f.wantHistory(position, want.history)
			f.wantHistory(position, want.history)
			f.wantRequests(want.requests)
		})
	}
}

func TestAPositionInAGapIsRefusedWhileTheServerIsTooBusyToConfirmIt(t *testing.T) {
	inBubble(t, func(_ *testing.T, f *fixture) {
		position := f.after(f.server.Put("b", ""))
		f.server.Delete("b")
		f.startServing()
		f.server.SetFaults(faults{ListErr: errBusy})
		f.wantHistory(position, "refused")
		f.mend()
		f.wantHistory(position, "deleted b, deletions missed")
	})
}

// jumpOver has a list jump over the whole life of the object "brief", and returns a position from that time.
func (f *fixture) jumpOver() protocol.HistoryRequest {
	f.server.Put("reborn", "")
	f.startServing()
	f.server.SetFaults(faults{HoldEvents: true})
	f.server.Put("a", "edited")
	position := f.after(f.server.Put("brief", ""))
	f.server.Delete("brief")
	f.server.Delete("a")
	f.server.Delete("reborn")
	f.server.Put("reborn", "again")
	f.server.EndWatches(errExpired)
	f.mend()
	f.wantEvents("1 modified reborn", "2 deleted a")
	return position
}

func TestAnObjectThatOnlyAnotherWatcherSawIsAnnouncedAsDeletedOnce(t *testing.T) {
	inBubble(t, func(_ *testing.T, f *fixture) {
		position := f.jumpOver()
		const all = "modified reborn, deleted a, deleted brief, deletions missed"
		f.wantHistory(position, all)
		f.wantHistory(f.after(position.AfterVersion+2), all)
		f.wantHistory(position, all)
		f.wantEvents("3 deleted brief")
		f.wantHistory(f.after(f.store.Version()), "deleted brief") // It came after that position was published.
		f.wantList("again")
	})
}

func TestAMissedDeletionIsAnnouncedAfterTheAskerHasStoppedWaiting(t *testing.T) {
	for name, trouble := range map[string]faults{"slow": {ListDelay: 4 * time.Second}, "out of reach": {ListErr: errRefused}} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(_ *testing.T, f *fixture) {
				position := f.jumpOver()
				f.server.SetFaults(trouble)
				f.wantHistory(position, "modified reborn, deleted a, deletions missed")
				f.mend()
				f.wantEvents("3 deleted brief")
			})
		})
	}
}

func TestASearchGoesOnFromThePageThatFailed(t *testing.T) {
	inBubble(t, func(_ *testing.T, f *fixture) {
		f.putMany(5 * mirrortest.PageSize)
		position := f.jumpOver()
		pages := 0
		f.server.SetFaults(faults{PageErr: func(mirror.PageRequest) error {
			if pages++; pages%2 == 1 {
				return errBusy
			}
			return nil
		}})
		f.server.Counts()
		f.mirror.History(f.t.Context(), position)
		pass(time.Minute)
		f.wantPages(2 * 6)
		f.wantEvents("3 deleted brief")
	})
}

func TestNoBodiesAreListedAtAPositionFromWhichNothingWasMissed(t *testing.T) {
	inBubble(t, func(_ *testing.T, f *fixture) {
		position := f.after(f.jumpOver().AfterVersion + 1)
		f.wantHistory(position, "modified reborn, deleted a, deletions missed")
		f.wantRequests(counts{MetadataAt: 1})
	})
}

func TestAPositionThatTheServerHasForgottenIsAskedAboutOnce(t *testing.T) {
	inBubble(t, func(_ *testing.T, f *fixture) {
		position := f.jumpOver()
		f.server.Compact()
		f.server.Counts()
		f.wantHistory(position, "modified reborn, deleted a, deletions missed")
		pass(time.Minute)
		f.wantRequests(counts{MetadataAt: 1})
	})
}

func TestVersionsThatAreNoNumbersAreResumedFromAndNeverCompared(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, &mirrortest.Server{VersionPrefix: "opaque-"}, 0)
		f.server.Put("a", "first")
		f.server.Put("b", "kept")
		f.startServing()
		f.cut(errRefused)
		f.server.Delete("a")
		f.mend()
		pass(time.Hour)
		f.wantList("kept")
		f.wantPages(0)
		f.server.EndWatches(errExpired)
		f.server.Put("c", "")
		pass(time.Second)
		f.wantEvents("1 deleted a", "2 added c")
		f.wantHistory(protocol.HistoryRequest{AfterSequence: 1}, "added c")
		f.wantHistory(protocol.HistoryRequest{AfterVersion: 1}, "expired")
	})
}
