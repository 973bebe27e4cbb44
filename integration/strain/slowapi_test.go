package strain_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/crdbus/crdbus/integration/testbed"
)

// behindAPIProxy gives the fixture for roles whose requests pass through a new proxy.
func (f *fixture) behindAPIProxy() (*fixture, *testbed.APIProxy) {
	proxy := testbed.NewAPIProxy(f.t, f.Access)
	return f.on(f.As(proxy.Access)), proxy
}

// refuseNextRenewals refuses one renewal of each role's Lease.
func refuseNextRenewals(t *testing.T, proxy *testbed.APIProxy, refusal testbed.Refusal) {
	for _, role := range electedRoles {
		refused := make(chan struct{}, 1)
		refusal.When = func(r testbed.Request) bool {
			if len(refused) > 0 || r.Method != http.MethodPut || !strings.HasSuffix(r.Path, "/leases/crdbus-"+role) {
				return false
			}
			refused <- struct{}{}
			return true
		}
		proxy.Refuse(refusal)
		t.Cleanup(func() {
			if len(refused) == 0 {
				t.Errorf("no renewal of the %s was refused", role)
			}
		})
	}
}

func TestATroubledAPIServerChangesNoLeader(t *testing.T) {
	t.Parallel()
	// Each trouble calls hold for as long as it lasts.
	for name, trouble := range map[string]func(t *testing.T, proxy *testbed.APIProxy, hold func(time.Duration)){
		"every request takes 4 s": func(_ *testing.T, proxy *testbed.APIProxy, hold func(time.Duration)) {
			proxy.DelayRequests(4 * time.Second)
			hold(12 * time.Second)
		},
		"a stall of 4 s, and then 1.6 s for every request": func(_ *testing.T, proxy *testbed.APIProxy, hold func(time.Duration)) {
			release := proxy.Stall()
			hold(4 * time.Second)
			proxy.DelayRequests(1600 * time.Millisecond)
			release()
			hold(6 * time.Second)
		},
		"a stall of 8 s": func(_ *testing.T, proxy *testbed.APIProxy, hold func(time.Duration)) {
			time.AfterFunc(8*time.Second, proxy.Stall())
			hold(8 * time.Second)
			hold(quietPeriod)
		},
		"a renewal gets 429 with Retry-After 4": func(t *testing.T, proxy *testbed.APIProxy, hold func(time.Duration)) {
			refuseNextRenewals(t, proxy, testbed.Refusal{Code: http.StatusTooManyRequests, RetryAfter: 4 * time.Second})
			hold(8 * time.Second)
		},
		"a renewal gets 500": func(t *testing.T, proxy *testbed.APIProxy, hold func(time.Duration)) {
			refuseNextRenewals(t, proxy, testbed.Refusal{Code: http.StatusInternalServerError})
			hold(4 * time.Second)
		},
		"watches of the Leases lag for longer than a Lease lasts": func(_ *testing.T, proxy *testbed.APIProxy, hold func(time.Duration)) {
			release := proxy.HoldWatches("/leases")
			hold(16 * time.Second)
			release()
			hold(time.Second)
		},
	} {
		t.Run(name, func(t *testing.T) {
			const untouched = 5
			f, proxy := newFixture(t, untouched).behindAPIProxy()
			f.runOperator(operator{})
			all := f.startLeadersAndStandbys()
			f.awaitIdle(untouched)
			held := f.edit("held", doHold)
			f.awaitStarted(held)
			sameLeaders := f.sameLeaders()

			trouble(t, proxy, func(period time.Duration) {
				f.edit("edited", doWrite)
				f.staysInOffice(period, sameLeaders, all)
			})
			f.release()
			f.awaitDone(held)
			proxy.DelayRequests(0)
			f.awaitDone(f.edit("edited", doWrite))
			testbed.Must(t, sameLeaders())
			f.neverCancelled()
			if runs := len(f.startsOf(numbered(0))); runs != 1 {
				t.Errorf("a widget that did not change ran %d times", runs)
			}
		})
	}
}

func TestRolesStartUnderASlowAPIServer(t *testing.T) {
	f, proxy := newFixture(t, 0).behindAPIProxy()
	proxy.DelayRequests(2100 * time.Millisecond)
	f.runOperator(operator{})
	f.Start(t)
	f.Start(t)
	sameLeaders := f.sameLeaders()
	f.awaitDone(f.edit("edited", doWrite))
	testbed.Must(t, sameLeaders())
	proxy.DelayRequests(0)
}

func TestLeadersOutlastAnOutageThatIsLongerThanTheirLeases(t *testing.T) {
	f, proxy := newFixture(t, 1).behindAPIProxy()
	f.runOperator(operator{})
	all := f.startLeadersAndStandbys()
	f.awaitIdle(1)
	sameLeaders := f.sameLeaders()

	proxy.Cut()
	edited := f.edit("edited", doWrite)
	testbed.Consistently(t, 16*time.Second, sameLeaders)
	if f.allReady(all) == nil {
		t.Error("every replica is ready without the API server")
	}
	proxy.Restore(t)
	f.awaitDone(edited)
	testbed.Eventually(t, func() error { return f.allReady(all) })
	testbed.Must(t, sameLeaders())
	if runs := len(f.startsOf(numbered(0))); runs != 1 {
		t.Errorf("a widget that did not change ran %d times", runs)
	}
}
