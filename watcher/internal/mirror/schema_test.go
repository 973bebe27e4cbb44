package mirror_test

import (
	"io"
	"testing"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

func TestReadsAreRefusedUntilAListFollowsTheNewSchema(t *testing.T) {
	inBubble(t, func(_ *testing.T, f *fixture) {
		f.startServing()
		f.mirror.SchemaChanged()
		pass(time.Second)
		f.server.EndWatches(errExpired) // This list comes too early to be trusted.
		pass(900 * time.Millisecond)
		f.wantList("refused")
		f.wantRead(protocol.Read{Scan: true}, "first")

		f.server.Reshape("a", "reshaped")
		pass(200 * time.Millisecond)
		f.wantList("reshaped")
		f.wantEvents("1 modified a")
	})
}

func TestASecondSchemaChangeRestartsTheWait(t *testing.T) {
	inBubble(t, func(_ *testing.T, f *fixture) {
		f.startServing()
		f.mirror.SchemaChanged()
		pass(1500 * time.Millisecond)
		f.mirror.SchemaChanged()
		pass(1900 * time.Millisecond)
		f.wantList("refused")
		pass(200 * time.Millisecond)
		f.wantList("first")
	})
}

func TestAListThatBeganBeforeASchemaChangeIsNotTrusted(t *testing.T) {
	inBubble(t, func(_ *testing.T, f *fixture) {
		f.server.SetFaults(faults{ListDelay: time.Second})
		f.start()
		f.mirror.SchemaChanged()
		f.server.Reshape("a", "reshaped")
		pass(1500 * time.Millisecond)
		f.wantList("refused")
		pass(2 * time.Second)
		f.wantList("reshaped")
	})
}

func TestAWatchThatTheServerEndsSoonAfterASchemaChangeLeadsToAList(t *testing.T) {
	for after, want := range map[time.Duration]counts{10 * time.Second: {Pages: 1, Watches: 1}, 2 * time.Minute: {VersionLists: 1, CountsAt: 1, Watches: 1}} {
		inBubble(t, func(_ *testing.T, f *fixture) {
			f.startServing()
			f.mirror.SchemaChanged()
			pass(after)
			f.server.Counts()
			f.server.EndWatches(io.EOF)
			pass(time.Second)
			f.wantRequests(want)
		})
	}
}
