package election

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	leaseName  = types.NamespacedName{Namespace: "system", Name: "under-test"}
	errNetwork = errors.New("connection reset")
)

// cluster runs candidates, and fails the test if two of their terms ever overlap.
type cluster struct {
	t      *testing.T
	server server

	mu    sync.Mutex
	terms []*Term
}

func inBubble(t *testing.T, test func(*testing.T, *cluster)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { test(t, &cluster{t: t}) })
}

type candidate struct {
	*Election
	client *client
	// stop ends Run and returns its error.
	stop func() error
}

func untilCancelled(ctx context.Context, _ *Term) error {
	<-ctx.Done()
	return ctx.Err()
}

func (c *cluster) stand(identity string, f faults, lead func(context.Context, *Term) error) candidate {
	leases := &client{server: &c.server, faults: f}
	election, err := newElection(&sharedLease{name: leaseName, identity: identity, leases: leases}, slog.New(slog.DiscardHandler))
	if err != nil {
		c.t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(c.t.Context())
	result := make(chan error, 1)
	go func() {
		result <- election.Run(ctx, func(ctx context.Context, term *Term) error {
			c.begin(term)
			return lead(ctx, term)
		})
	}()
	stop := sync.OnceValue(func() error {
		cancel()
		return <-result
	})
	c.t.Cleanup(func() { _ = stop() })
	synctest.Wait()
	return candidate{election, leases, stop}
}

func (c *cluster) begin(term *Term) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !term.Valid() {
		return // The reply came so late that the term can do nothing.
	}
	for _, earlier := range c.terms {
		if earlier.Valid() || earlier.Epoch >= term.Epoch {
			c.t.Errorf("epoch %d began after epoch %d, which is valid: %v", term.Epoch, earlier.Epoch, earlier.Valid())
		}
	}
	c.terms = append(c.terms, term)
}

// wantTerms checks how many terms have begun, and returns the last.
func (c *cluster) wantTerms(want int) *Term {
	c.t.Helper()
	synctest.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.terms) != want {
		c.t.Fatalf("%d terms have begun, want %d", len(c.terms), want)
	}
	if want == 0 {
		return nil
	}
	return c.terms[want-1]
}

func (c *cluster) put(lease *coordinationv1.Lease) {
	c.t.Helper()
	if _, err := c.server.put(lease); err != nil {
		c.t.Fatal(err)
	}
}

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

func TestACutOffLeaderStopsASecondBeforeItsSuccessorStarts(t *testing.T) {
	for name, standbyFaults := range map[string]faults{"with a watch": {}, "with a watch that hangs": {watchHangs: true}} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, c *cluster) {
				began := time.Now()
				ledFor := make(chan time.Duration, 2)
				leader := c.stand("a", faults{}, func(ctx context.Context, _ *Term) error {
					<-ctx.Done()
					ledFor <- time.Since(began)
					return errors.New("the error of a lost term does not end Run")
				})
				leader.client.setFaults(faults{requestDelay: time.Hour})
				standby := c.stand("b", standbyFaults, untilCancelled)
				if length := <-ledFor; length != termValidity {
					t.Errorf("led for %v", length)
				}
				time.Sleep(leaseDuration - termValidity - time.Millisecond)
				c.wantTerms(1)
				time.Sleep(time.Millisecond)
				c.wantTerms(2)
				if leader.Ready(t.Context()) == nil {
					t.Error("ready without the API server")
				}

				leader.client.setFaults(faults{})
				time.Sleep(time.Minute)
				_ = standby.stop()
				c.wantTerms(3)
			})
		})
	}
}

func TestARenewalCountsFromWhenItWasSent(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		leader := c.stand("a", faults{}, untilCancelled)
		term := c.wantTerms(1)
		leader.client.setFaults(faults{replyDelay: 2 * time.Second})
		time.Sleep(renewInterval + time.Millisecond)
		leader.client.setFaults(faults{requestErr: errNetwork})
		time.Sleep(termValidity - 2*time.Millisecond)
		if !term.Valid() {
			t.Error("the slow renewal did not count")
		}
		time.Sleep(time.Millisecond)
		if term.Valid() {
			t.Error("the slow renewal counted from its reply")
		}
	})
}

func TestALateRenewalDoesNotReviveATerm(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		term := newTerm(leaseName, 1, 0, time.Now())
		time.Sleep(termValidity)
		term.extend(time.Now().Add(-time.Second))
		if term.Valid() {
			t.Error("the term is valid again")
		}
	})
}

func TestATermOutlastsLostRepliesAndSomeoneElsesEdit(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		leader := c.stand("a", faults{}, untilCancelled)
		leader.client.setFaults(faults{replyErr: errNetwork})
		time.Sleep(2*renewInterval + time.Millisecond)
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
		time.Sleep(renewInterval)
		first := c.wantTerms(1)
		if first.Valid() {
			t.Error("the term outlived its Lease")
		}
		time.Sleep(leaseDuration - renewInterval - time.Millisecond)
		c.wantTerms(1)
		time.Sleep(time.Millisecond)
		if second := c.wantTerms(2); second.Previous != first.Epoch {
			t.Errorf("epoch %d is followed by one that names %d", first.Epoch, second.Previous)
		}
	})
}

func TestAnotherProgramsLeaseIsRespectedForItsOwnDuration(t *testing.T) {
	inBubble(t, func(t *testing.T, c *cluster) {
		c.put(&coordinationv1.Lease{Spec: coordinationv1.LeaseSpec{HolderIdentity: new("other"), LeaseDurationSeconds: new(int32(15))}})
		c.stand("a", faults{}, untilCancelled)
		time.Sleep(15*time.Second - time.Millisecond)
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
		time.Sleep(2 * renewInterval)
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
		time.Sleep(leaseDuration)
		want(false, "")
	})
}

func TestTermsNeverOverlapUnderRandomFaults(t *testing.T) {
	for seed := range uint64(20) {
		inBubble(t, func(t *testing.T, c *cluster) {
			random := rand.New(rand.NewPCG(seed, 0))
			upTo := func(limit time.Duration) time.Duration { return time.Duration(random.Int64N(int64(limit))) }
			candidates := make([]candidate, 3)
			for i := range candidates {
				candidates[i] = c.stand(fmt.Sprint("first-", i), faults{}, untilCancelled)
			}
			for step := range 100 {
				i := random.IntN(len(candidates))
				choices := []faults{
					{}, {}, {requestErr: errNetwork}, {replyErr: errNetwork}, {watchHangs: true},
					{requestDelay: upTo(6 * time.Second)}, {replyDelay: upTo(6 * time.Second)},
				}
				candidates[i].client.setFaults(choices[random.IntN(len(choices))])
				if random.IntN(10) == 0 {
					_ = candidates[i].stop()
					candidates[i] = c.stand(fmt.Sprint("later-", step), faults{}, untilCancelled)
				}
				time.Sleep(upTo(5 * time.Second))
			}

			for _, candidate := range candidates {
				candidate.client.setFaults(faults{})
			}
			time.Sleep(4 * leaseDuration)
			c.mu.Lock()
			defer c.mu.Unlock()
			if len(c.terms) < 3 || !c.terms[len(c.terms)-1].Valid() {
				t.Errorf("seed %d: the faults made only %d terms, or left no leader", seed, len(c.terms))
			}
		})
	}
}
