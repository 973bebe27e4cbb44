package election

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestALeaderKeepsItsTermAndAStandbyFollowsAtOnceWhenItStops(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		leader := c.stand("a", faults{}, untilCancelled)
		standby := c.stand("b", faults{}, untilCancelled)
		time.Sleep(time.Minute)
		first := c.wantTerms(1)
		if !first.Valid() || first.Previous != 0 || standby.Ready(t.Context()) != nil {
			t.Errorf("the term is valid: %v, follows %d, and the standby says %v", first.Valid(), first.Previous, standby.Ready(t.Context()))
		}
		if err := leader.stop(); err != nil {
			t.Error(err)
		}
		if second := c.wantTerms(2); second.Previous != first.Epoch {
			t.Errorf("epoch %d is followed by one that names %d", first.Epoch, second.Previous)
		}
	})
}

func TestARenewalCountsFromWhenItWasSent(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		leader := c.stand("a", faults{}, untilCancelled)
		term := c.wantTerms(1)
		leader.client.setFaults(faults{replyDelay: time.Second})
		time.Sleep(retryPeriod + time.Millisecond)
		leader.client.setFaults(faults{requestErr: errNetwork})
		time.Sleep(validity - 2*time.Millisecond)
		if !term.Valid() {
			t.Error("the slow renewal did not count")
		}
		time.Sleep(time.Millisecond)
		if term.Valid() {
			t.Error("the slow renewal counted from its reply")
		}
	})
}

func TestATermOutlastsLostRepliesAndSomeoneElsesEdit(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		leader := c.stand("a", faults{}, untilCancelled)
		leader.client.setFaults(faults{replyErr: errNetwork})
		time.Sleep(2*retryPeriod + time.Millisecond)
		leader.client.setFaults(faults{})
		time.Sleep(time.Minute)
		c.wantTerms(1)
		lease := c.server.get()
		lease.Labels = map[string]string{"edited": "yes"}
		c.put(lease)
		time.Sleep(time.Minute)
		if !c.wantTerms(1).Valid() || c.server.get().Labels["edited"] != "yes" || leader.Ready(t.Context()) != nil {
			t.Errorf("the term, the label or readiness is gone: %+v", c.server.get())
		}
	})
}

func TestADeletedLeaseEndsTheTermAndIsWaitedOut(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		c.stand("a", faults{}, untilCancelled)
		c.stand("b", faults{}, untilCancelled)
		c.server.delete()
		first := c.wantTerms(1)
		if first.Valid() {
			t.Error("the term outlived its Lease")
		}
		time.Sleep(leaseDuration - time.Millisecond)
		c.wantTerms(1)
		time.Sleep(time.Millisecond)
		if second := c.wantTerms(2); second.Previous != first.Epoch {
			t.Errorf("epoch %d is followed by one that names %d", first.Epoch, second.Previous)
		}
	})
}

func TestAnotherProgramsLeaseIsRespectedForItsOwnDuration(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		c.put(&coordinationv1.Lease{Spec: coordinationv1.LeaseSpec{HolderIdentity: new("other"), LeaseDurationSeconds: new(int32(40))}})
		c.stand("a", faults{}, untilCancelled)
		time.Sleep(40*time.Second - time.Millisecond)
		c.wantTerms(0)
		time.Sleep(time.Millisecond)
		if c.wantTerms(1).Previous == 0 {
			t.Error("the term does not know that it has a predecessor")
		}
	})
}

func TestEpochsGrowPastOneFromAClockThatRanAhead(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		ahead := uint64(time.Now().Add(time.Hour).UnixMilli())
		c.put(&coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{epochAnnotation: fmt.Sprint(ahead)}}})
		c.stand("a", faults{}, untilCancelled)
		if epoch := c.wantTerms(1).Epoch; epoch != ahead+1 {
			t.Errorf("epoch %d follows %d", epoch, ahead)
		}
	})
}

func TestTheLeaseIsRenewedWhileALeaderHandsOver(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		leader := c.stand("a", faults{}, func(ctx context.Context, term *Term) error {
			<-ctx.Done()
			time.Sleep(3 * leaseDuration)
			if !term.Valid() {
				t.Error("the term ran out during the hand-over")
			}
			return nil
		})
		c.stand("b", faults{}, untilCancelled)
		_ = leader.stop()
		c.wantTerms(2)
	})
}

func TestAFailingLeaderEndsRunAndReleasesTheLease(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		failure := errors.New("bad settings")
		leader := c.stand("a", faults{}, func(context.Context, *Term) error { return failure })
		if held := holder(c.server.get()); held != "" {
			t.Errorf("%q holds the Lease", held)
		}
		if err := leader.stop(); !errors.Is(err, failure) {
			t.Errorf("Run returned %v", err)
		}
	})
}

func TestReadyNamesTheMissingRightsUntilTheyAreGranted(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		only := c.stand("a", faults{requestErr: apierrors.NewForbidden(leaseResource, "", errors.New("no"))}, untilCancelled)
		time.Sleep(time.Minute)
		if err := only.Ready(t.Context()); err == nil || !strings.Contains(err.Error(), "allow get, watch, create and update") {
			t.Errorf("got %v", err)
		}
		only.client.setFaults(faults{})
		time.Sleep(2 * retryPeriod)
		c.wantTerms(1)
		if err := only.Ready(t.Context()); err != nil {
			t.Error(err)
		}
	})
}

func TestInspectShowsTheNoteOfTheCurrentTermOnly(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		want := func(alive bool, note string) {
			t.Helper()
			synctest.Wait()
			if got, err := Inspect(t.Context(), &client{server: &c.server}, leaseName); err != nil || got.Alive != alive || got.Note != note {
				t.Errorf("got %+v, %v", got, err)
			}
		}
		want(false, "")
		first := c.stand("a", faults{}, untilCancelled)
		c.wantTerms(1).Note("busy")
		want(true, "busy")
		_ = first.stop()
		second := c.stand("b", faults{}, untilCancelled)
		want(true, "")
		second.client.setFaults(faults{requestErr: errNetwork})
		time.Sleep(overdueAfter(retryPeriod, 0))
		want(false, "")
	})
}

func TestACutOffLeaderStopsBeforeItsSuccessorStarts(t *testing.T) {
	for name, standbyFaults := range map[string]faults{"with a watch": {}, "with a watch that hangs": {watchHangs: true}} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, c *cluster) {
				leader := c.stand("a", faults{watchHangs: true}, func(ctx context.Context, _ *Term) error {
					<-ctx.Done()
					return errors.New("the error of a lost term does not end Run")
				})
				leader.client.setFaults(faults{requestDelay: time.Hour})
				standby := c.stand("b", standbyFaults, untilCancelled)
				time.Sleep(validity)
				if c.wantTerms(1).Valid() {
					t.Error("the term is valid without a renewal")
				}
				time.Sleep(leaseDuration - validity - time.Millisecond)
				c.wantTerms(1)
				time.Sleep(time.Millisecond)
				c.wantTerms(2)
				if leader.Ready(t.Context()) == nil {
					t.Error("ready without the API server")
				}

				leader.client.setFaults(faults{})
				time.Sleep(time.Minute)
				_ = standby.stop()
				time.Sleep(retryPeriod)
				c.wantTerms(3)
			})
		})
	}
}

func TestASlowAPIServerCostsNoTermAndNoMomentOfWork(t *testing.T) {
	for name, slow := range map[string]faults{
		"slow requests": {requestDelay: 4 * time.Second},
		"slow replies":  {replyDelay: 4 * time.Second},
		"a slow cache":  {watchLag: 20 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, c *cluster) {
				all := []candidate{c.join("a", slow, wiring{}), c.join("b", slow, wiring{})}
				time.Sleep(leaseDuration)
				c.staysCalm(2*time.Minute, c.wantTerms(1), all...)
			})
		})
	}
}

func TestBriefFailuresCostNoTermAndNoMomentOfWork(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		all := []candidate{c.join("a", faults{}, wiring{}), c.join("b", faults{}, wiring{})}
		term := c.wantTerms(1)
		for _, fault := range []faults{{requestErr: errNetwork}, {replyErr: errNetwork}, {requestDelay: 8 * time.Second}} {
			setFaults(fault, all...)
			c.staysCalm(4*time.Second, term, all...)
			setFaults(faults{}, all...)
			c.staysCalm(time.Minute, term, all...)
		}
	})
}

func TestALongOutageOnlySuspendsTheTerm(t *testing.T) {
	for name, outage := range map[string]faults{"refused": {requestErr: errNetwork}, "stalled": {requestDelay: time.Hour}} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, c *cluster) {
				leader, standby := c.stand("a", faults{}, untilCancelled), c.stand("b", faults{}, untilCancelled)
				term := c.wantTerms(1)
				setFaults(outage, leader, standby)
				time.Sleep(5 * time.Minute)
				if term.Valid() || leader.Ready(t.Context()) == nil || standby.Ready(t.Context()) == nil {
					t.Error("someone is valid or ready without the API server")
				}
				setFaults(faults{}, leader, standby)
				time.Sleep(validity + 2*retryPeriod)
				c.staysCalm(time.Minute, term, leader, standby)
			})
		})
	}
}

func TestALeaderThatHasPausedWaitsUntilItKnowsThatItLeads(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		term := newTerm(leaseName, 1, validity, nil)
		term.stayAwake()
		beforeThePause := time.Now()
		time.Sleep(longPause)
		if term.Valid() || !term.stayAwake() {
			t.Fatal("the pause went unnoticed")
		}
		term.renewed(beforeThePause)
		if term.Valid() {
			t.Error("a renewal from before the pause counted")
		}
		term.confirm(time.Now())
		if !term.Valid() {
			t.Error("the term did not go on")
		}
		term.hearEpoch(2)
		term.renewed(time.Now())
		if term.Valid() {
			t.Error("a term that has a successor is valid")
		}
	})
}

func TestASuccessorFindsAllThatWasStoredOfTheRoster(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		leader := c.stand("a", faults{}, untilCancelled)
		c.stand("b", faults{}, untilCancelled)
		term := c.wantTerms(1)
		wantStored := func(want ...string) {
			t.Helper()
			synctest.Wait()
			if got := term.StoredRoster(); !slices.Equal(got, want) {
				t.Errorf("%q are stored, want %q", got, want)
			}
		}
		term.SetRoster([]string{"y", "x"})
		<-term.RosterStored()
		wantStored("x", "y")

		leader.client.setFaults(faults{replyErr: errNetwork})
		term.SetRoster([]string{"x"})
		wantStored("x")
		term.SetRoster([]string{"x", "y"})
		wantStored("x")

		leader.client.setFaults(faults{})
		term.SetRoster([]string{"z"})
		_ = leader.stop()
		if next := c.wantTerms(2); term.RosterKnown || !next.RosterKnown || !slices.Equal(next.Roster, []string{"z"}) {
			t.Errorf("the successor found %q, known: %v", next.Roster, next.RosterKnown)
		}
	})
}

func TestAProcessThatSharesTheLockDirectoryReplacesADeadLeaderAtOnce(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		dir := lockDir(t.TempDir())
		c.put(&coordinationv1.Lease{Spec: coordinationv1.LeaseSpec{HolderIdentity: new("a"), LeaseDurationSeconds: new(int32(3600))}})
		c.start("b", faults{}, Options{LockDir: string(dir)}, untilCancelled)
		time.Sleep(time.Minute)
		c.wantTerms(0) // There is no file, so the holder is elsewhere.
		release := dir.hold("a")
		time.Sleep(time.Minute)
		c.wantTerms(0)

		release()
		if err := os.WriteFile(dir.path("a"), nil, 0o600); err != nil { // A killed process leaves its file.
			t.Fatal(err)
		}
		time.Sleep(checkInterval)
		if c.wantTerms(1).PreviousEnds.After(time.Now()) {
			t.Error("the successor waits for a term whose process has ended")
		}
	})
}

func TestDurationsThatCouldLetTermsOverlapAreRefused(t *testing.T) {
	for want, durations := range map[string]Durations{
		"must be positive":               {RetryPeriod: -time.Second},
		"longer than its retry period":   {RenewDeadline: time.Second},
		"longer than its renew deadline": {LeaseDuration: 12 * time.Second},
		"longer than a Lease can state":  {LeaseDuration: math.MaxInt64},
	} {
		if _, err := New(Options{Config: &rest.Config{}, Name: "a", Durations: durations}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v gives %v", durations, err)
		}
	}
}
