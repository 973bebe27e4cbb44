package pipeline_test

import (
	"archive/zip"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/integration/testbed/bulk"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/protocol"
)

// restoreStored brings back what a release left in NATS and in etcd. The archive is never written
// again: a new format gets an archive of its own.
//
// stored-v1.zip is from commit e851e86, after runStoredOperator and the deferred worker had run and
// everything had shut down. The feed's age limit was then lifted, so that its events stay.
func restoreStored(t *testing.T, path string) (*testbed.Cluster, *testbed.Pipeline) {
	archive, err := zip.OpenReader(path)
	testbed.Must(t, err)
	defer archive.Close()
	folder := func(name string) fs.FS {
		files, err := fs.Sub(archive, name)
		testbed.Must(t, err)
		return files
	}
	cluster := testbed.NewCluster(t, devcluster.Options{})
	bulk.Restore(t, cluster, folder("etcd"))
	p := testbed.NewPipelineOn(t, cluster, testbed.NewNATS(t, func(o *server.Options) { testbed.Must(t, os.CopyFS(o.StoreDir, folder("nats"))) }))
	p.Namespace = "crdbus-system"
	return cluster, p
}

func TestWhatFormatOneStoredOpensWhole(t *testing.T) {
	t.Parallel()
	cluster, p := restoreStored(t, "testdata/stored-v1.zip")
	crdbus := testbed.CLI{Executable: testbed.Crdbus(t), Env: p.Env()}
	get := func(object *unstructured.Unstructured) func() error {
		return func() error { return cluster.Client.Get(t.Context(), client.ObjectKeyFromObject(object), object) }
	}
	written := []*unstructured.Unstructured{storedWidgets.Object("stored", "wrapped", nil), storedBadges.Object("", "wrapped", nil)}
	for _, object := range written {
		testbed.Eventually(t, get(object))
	}
	wantStoredFeed(t, p)
	crdbus.Succeeds(t, "install")
	p.Start(t)

	// No worker has been heard from, so all this is from the store.
	p.WaitController(t, "gated", func(c protocol.ControllerStatus) bool { return c.Keys == protocol.KeyCounts{Gated: 4} })
	p.WaitController(t, "waiting", func(c protocol.ControllerStatus) bool {
		return c.Keys.Retrying == 1 && len(c.Finalizers) == 1 && c.Finalizers[0] == "example.com/tidy"
	})
	awaitStoredKey(t, p, "failing", func(key protocol.KeyRecord) bool {
		return key.Attempts == 2 && key.Error == "out of order" && isStoredTime(key.RetryAt)
	})
	awaitStoredKey(t, p, "timed", func(key protocol.KeyRecord) bool { return isStoredTime(key.TimerAt) })

	runs := runStoredOperator(t, p)
	p.Spawn(t, crdbus.Executable, "worker", "--hooks=false")
	cluster.Install(t, storedGates, storedExtras)
	for _, line := range []string{"gated ran failing", "gated ran parked", "gated ran timed", "gated ran wrapped", "waiting ran parked"} {
		testbed.Eventually(t, func() error {
			if !strings.Contains(runs.String(), line) {
				return fmt.Errorf("%q is not among %q", line, runs)
			}
			return nil
		})
	}
	testbed.Eventually(t, get(storedGates.Object("stored", "submitted", nil)))
	testbed.Eventually(t, get(storedGates.Object("stored", "wrapped", nil)))
	for _, object := range written {
		uid := object.GetUID()
		if err := get(object)(); err != nil || object.GetUID() != uid || object.GetDeletionTimestamp() != nil {
			t.Errorf("the %s that a wrapper wrote was deleted: %v", object.GetKind(), err)
		}
	}
	// A new build tries a failing key at once. The count of attempts goes on, and timers stay.
	awaitStoredKey(t, p, "failing", func(key protocol.KeyRecord) bool { return key.Attempts == 3 })
	awaitStoredKey(t, p, "timed", func(key protocol.KeyRecord) bool { return isStoredTime(key.TimerAt) })
}

// isStoredTime reports whether at is a century after the minute in which the data was written.
func isStoredTime(at time.Time) bool {
	return at.Add(-century).Truncate(time.Minute).Equal(time.Date(2027, time.January, 2, 16, 31, 0, 0, time.UTC))
}

func awaitStoredKey(t *testing.T, p *testbed.Pipeline, name string, want func(protocol.KeyRecord) bool) {
	t.Helper()
	question := protocol.Explain{Group: storedWidgets.Spec.Group, Resource: "widgets", Key: protocol.Key{Namespace: "stored", Name: name}}
	testbed.Eventually(t, func() error {
		answer, err := bus.Request[protocol.Explanation](t.Context(), p.Bus, bus.SubjectExplain, question, testbed.Patience)
		if err == nil && !slices.ContainsFunc(answer.Keys, func(key protocol.KeyRecord) bool { return key.Controller == "waiting" && want(key) }) {
			err = fmt.Errorf("the key's records are %+v", answer.Keys)
		}
		return err
	})
}

func wantStoredFeed(t *testing.T, p *testbed.Pipeline) {
	t.Helper()
	const storedEvents = 29
	js, err := p.NATS.Connect(t).JetStream()
	testbed.Must(t, err)
	for sequence := uint64(1); sequence <= storedEvents; sequence++ {
		msg, err := js.GetMsg(bus.StreamEvents, sequence)
		testbed.Must(t, err)
		again := reencoded[protocol.KindEvent]
		if bus.IsObjectEvent(msg.Subject) {
			again = reencoded[protocol.Event]
		}
		if got := again(t, msg.Data); got != string(msg.Data) {
			t.Errorf("event %d is stored as\n%s\nand reads as\n%s", sequence, msg.Data, got)
		}
	}
}

func reencoded[Message any](t *testing.T, data []byte) string {
	message, err := protocol.Decode[Message](data)
	testbed.Must(t, err)
	return string(protocol.Encode(message))
}
