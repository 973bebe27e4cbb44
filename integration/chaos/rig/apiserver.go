package rig

import (
	"context"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/crdbus/crdbus/integration/testbed"
)

func (r *Rig) startAPIServer() {
	ctx, cancel := context.WithTimeout(r.t.Context(), 3*testbed.Patience)
	defer cancel()
	testbed.Must(r.t, r.Cluster.Server.Restart(ctx))
}

// restoreEtcd takes a backup, lets age pass, and goes back to the backup. Revisions go back too.
func (r *Rig) restoreEtcd(age time.Duration) {
	server := r.Cluster.Server
	data, backup := filepath.Join(server.Dir, "etcd"), filepath.Join(server.Dir, "etcd-backup")
	server.Pause()
	err := os.CopyFS(backup, os.DirFS(data))
	server.Resume()
	testbed.Must(r.t, err)

	time.Sleep(age)
	server.Kill()
	testbed.Must(r.t, os.RemoveAll(data))
	testbed.Must(r.t, os.Rename(backup, data))
	r.startAPIServer()
}

// watchBreaker makes a watcher's watches of the workload fall behind the server's history.
type watchBreaker struct {
	proxy *testbed.APIProxy

	mu sync.Mutex
	// ended is cancelled to break the watches that are open.
	ended context.Context
	end   context.CancelFunc
	// expired says that the next watch is to start from a version that the server has forgotten.
	expired bool
}

const watchedPath = "/widgets"

func newWatchBreaker(proxy *testbed.APIProxy) *watchBreaker {
	b := &watchBreaker{proxy: proxy}
	b.ended, b.end = context.WithCancel(context.Background())
	proxy.Intercept(b.intercept)
	return b
}

func (b *watchBreaker) intercept(w http.ResponseWriter, request *http.Request, next http.Handler) {
	if query := request.URL.Query(); query.Has("watch") && strings.HasSuffix(request.URL.Path, watchedPath) {
		ctx, cancel := context.WithCancel(request.Context())
		defer cancel()
		request = request.Clone(ctx)
		b.mu.Lock()
		defer context.AfterFunc(b.ended, cancel)()
		if b.expired {
			query.Set("resourceVersion", "1")
			request.URL.RawQuery, b.expired = query.Encode(), false
		}
		b.mu.Unlock()
	}
	next.ServeHTTP(w, request)
}

// compact withholds events for a while and then drops them, so that only a new list can find them.
func (b *watchBreaker) compact(hold time.Duration) {
	defer b.proxy.HoldWatches(watchedPath)()
	time.Sleep(hold)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.end()
	b.ended, b.end = context.WithCancel(context.Background())
	b.expired = true
}
