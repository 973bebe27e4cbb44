package rig

import (
	"context"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"time"

	"github.com/crdbus/crdbus/integration/chaos/history"
	"github.com/crdbus/crdbus/integration/testbed"
)

func (r *Rig) startSecondAPIServer() {
	var err error
	r.second, err = r.Cluster.Server.StartSecond(r.t.Context())
	testbed.Must(r.t, err)
	r.t.Cleanup(func() { r.second.Kill() })
}

func (r *Rig) furtherAPIServers() []string {
	if r.second == nil {
		return nil
	}
	return []string{r.second.URL}
}

// restartAPIServers kills etcd and every API server, calls meanwhile, and starts them again.
func (r *Rig) restartAPIServers(meanwhile func()) {
	// The signals of a lag must not reach an etcd that has yet to install their handler.
	r.apiLag.Lock()
	defer r.apiLag.Unlock()
	ctx, cancel := context.WithTimeout(r.t.Context(), 3*testbed.Patience)
	defer cancel()
	if r.second != nil {
		r.second.Kill()
	}
	r.Cluster.Server.Kill()
	meanwhile()
	testbed.Must(r.t, r.Cluster.Server.Restart(ctx))
	if r.second != nil {
		testbed.Must(r.t, r.second.Restart(ctx))
	}
}

// restoreEtcd takes a backup, lets the hold pass, and goes back to the backup. Revisions go back too.
func (r *Rig) restoreEtcd(s Shot) {
	server := r.Cluster.Server
	data, backup := filepath.Join(server.Dir, "etcd"), filepath.Join(server.Dir, "etcd-backup")
	server.Pause()
	err := os.CopyFS(backup, os.DirFS(data))
	server.Resume()
	testbed.Must(r.t, err)

	time.Sleep(s.Hold)
	r.restartAPIServers(func() {
		testbed.Must(r.t, os.RemoveAll(data))
		testbed.Must(r.t, os.Rename(backup, data))
	})
}

// holdOn starts a fault on the API proxies of some replicas, and lifts it after hold.
func holdOn(replicas []*replica, hold time.Duration, start func(*testbed.APIProxy) (lift func())) {
	for _, p := range replicas {
		defer start(p.api)()
	}
	time.Sleep(hold)
}

// slowAPI delays every request by 2, 3 or 4 s. It returns once the last of them has gone on.
func (r *Rig) slowAPI(s Shot) {
	delay := time.Duration(2+s.Pick%3) * time.Second
	holdOn(r.replicas, s.Hold, func(api *testbed.APIProxy) func() {
		api.DelayRequests(delay)
		return func() { api.DelayRequests(0) }
	})
	time.Sleep(delay)
}

func (r *Rig) stallAPI(s Shot) { holdOn(r.replicas, s.Hold, (*testbed.APIProxy).Stall) }

func oneInThree(testbed.Request) bool { return rand.N(3) == 0 }

// throttleAPI refuses a third of the requests, and asks for a wait of 1 to 4 s.
func (r *Rig) throttleAPI(s Shot) {
	refusal := testbed.Refusal{Code: http.StatusTooManyRequests, RetryAfter: time.Duration(1+s.Pick%4) * time.Second, When: oneInThree}
	holdOn(r.replicas, s.Hold, func(api *testbed.APIProxy) func() { return api.Refuse(refusal) })
}

// failAPI answers a third of the requests with 500. A third of the other writes get 500 after they
// have been carried out.
func (r *Rig) failAPI(s Shot) {
	holdOn(r.replicas, s.Hold, func(api *testbed.APIProxy) func() {
		stop := api.Refuse(testbed.Refusal{Code: http.StatusInternalServerError, When: oneInThree})
		api.Intercept(loseAnswers)
		return func() {
			stop()
			api.Intercept(nil)
		}
	})
}

func loseAnswers(w http.ResponseWriter, request *http.Request, next http.Handler) {
	if request.Method == http.MethodGet || rand.N(3) != 0 {
		next.ServeHTTP(w, request)
		return
	}
	next.ServeHTTP(httptest.NewRecorder(), request)
	http.Error(w, "the answer was lost", http.StatusInternalServerError)
}

func (r *Rig) lagAPI(s Shot) {
	defer r.second.Lag()()
	time.Sleep(s.Hold)
}

// compact withholds the workload's events from every watcher and then drops them, so that only a new
// list can find them.
func (r *Rig) compact(s Shot) {
	holdOn(r.withRole(watcher), s.Hold, func(api *testbed.APIProxy) func() {
		release := api.HoldWatches(history.Group)
		return func() {
			api.ExpireWatches(history.Group)
			release()
		}
	})
}
