package strain_test

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
)

// backUpEtcd gives a function that takes the cluster back to how it is now.
func backUpEtcd(t *testing.T, cluster *testbed.Cluster) (restore func()) {
	t.Helper()
	data, backup := filepath.Join(cluster.Server.Dir, "etcd"), filepath.Join(t.TempDir(), "etcd")
	cluster.Server.Pause()
	err := os.CopyFS(backup, os.DirFS(data))
	cluster.Server.Resume()
	testbed.Must(t, err)
	return func() {
		cluster.Server.Kill()
		testbed.Must(t, errors.Join(os.RemoveAll(data), os.CopyFS(data, os.DirFS(backup)), cluster.Server.Restart(t.Context())))
	}
}

func TestARestoreEndsInAResyncAlthoughTheServerHasPassedTheWatcher(t *testing.T) {
	t.Parallel()
	cluster := testbed.NewCluster(t, devcluster.Options{})
	m := mirroredThroughProxy(newFixtureOn(t, cluster, testbed.NewPipeline(t, cluster), 2))
	m.settle(operator{}, 2)
	restore := backUpEtcd(t, cluster)
	lost := m.edit("lost", "")
	m.awaitDone(lost)
	before := len(m.startsOf(numbered(1)))

	m.proxy.Cut()
	restore()
	// The server passes the watcher with room for any bookmark that followed the lost write.
	after := m.edit("after", "")
	for protocol.ParseVersion(after.GetResourceVersion()) < protocol.ParseVersion(lost.GetResourceVersion())+20 {
		after = m.edit("after", "")
	}
	m.proxy.Restore(t)

	m.awaitStored("after", numbered(0), numbered(1))
	m.awaitDone(after)
	m.awaitEntries(1, "saw the lost widget gone", func(e entry) bool { return e.Name == "lost" && e.Gone })
	m.awaitEntries(before+1, "started on an unchanged widget", func(e entry) bool { return e.Name == numbered(1) && !e.Ended })
}

// Two installations share the cluster, and so its restore. One keeps its dispatcher, and the other's
// starts again from its checkpoint.
func TestAnObjectThatARestoreBroughtBackIsReconciledAlthoughNoWatcherSawThat(t *testing.T) {
	t.Parallel()
	cluster := testbed.NewCluster(t, devcluster.Options{})
	kept := newFixtureOn(t, cluster, testbed.NewPipeline(t, cluster), 2)
	restarted := newFixtureOn(t, cluster, testbed.NewPipeline(t, cluster), 2)
	both := []*fixture{kept, restarted}
	kept.StartDispatcher(t)
	toStop := []*testbed.Role{restarted.StartDispatcher(t), restarted.StartWatcher(t), kept.StartWatcher(t)}
	kept.runOperator(operator{})
	restarted.runOperator(operator{Routed: true})
	for _, f := range both {
		f.awaitIdle(2)
	}

	restore := backUpEtcd(t, cluster)
	runs := map[*fixture]int{}
	for _, f := range both {
		f.remove(numbered(0))
		f.awaitDeletions(numbered(0))
		f.awaitIdle(0)
		runs[f] = len(f.startsOf(numbered(0)))
	}
	for _, role := range toStop {
		role.Stop()
	}
	lost := protocol.ParseVersion(kept.edit("after", "").GetResourceVersion())
	restore()
	for passed := false; !passed; {
		passed = protocol.ParseVersion(kept.edit("after", "").GetResourceVersion()) > lost
	}

	kept.StartWatcher(t)
	restarted.Start(t)
	for name, f := range map[string]*fixture{"kept": kept, "restarted": restarted} {
		f.awaitEntries(runs[f]+1, "started on the widget that came back, under the dispatcher that was "+name, func(e entry) bool {
			return e.Name == numbered(0) && !e.Ended
		})
	}
}

// The new watcher cannot list the widgets as they were, so only the API server can vouch for the position.
func TestAPositionThatAListJumpedOverIsNotTakenForARestore(t *testing.T) {
	const count = 600 // Their metadata takes two pages.
	m := mirroredThroughProxy(newFixture(t, count))
	watcher := m.settle(operator{}, count)
	m.awaitCheckpoint(0)
	before := len(m.starts())

	watcher.Stop()
	edited := m.edit(numbered(1), "")
	m.proxy.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.URL.Query().Has("resourceVersionMatch") && strings.Contains(r.URL.Path, m.path()) &&
			!strings.Contains(r.Header.Get("Accept"), "PartialObjectMetadata") {
			http.Error(w, "no list of the past", http.StatusBadRequest)
			return
		}
		next.ServeHTTP(w, r)
	})
	m.startWatcher()
	m.awaitDone(edited)
	m.awaitIdle(0)
	m.staysQuiet()
	m.onlyRan(before, numbered(1))
	if pastPages := slices.DeleteFunc(m.pages(), func(r testbed.Request) bool { return !r.Query.Has("resourceVersionMatch") }); len(pastPages) != 2 {
		t.Errorf("the watcher began %d lists of the past, want the one that failed and one of the metadata", len(pastPages))
	}
}
