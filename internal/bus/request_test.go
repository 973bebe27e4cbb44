package bus

import (
	"errors"
	"math/rand"
	"testing"
	"testing/quick"

	"github.com/crdbus/crdbus/internal/protocol"
)

func TestChunksJoinIntoTheSameBodies(t *testing.T) {
	roundTrip := func(bodies []string, size uint8) bool {
		out := &chunker{pending: append(protocol.Encode(protocol.None{}), '\n'), bodies: bodies, size: int(size) + 1}
		var data []byte
		for last := false; !last; {
			var chunk []byte
			if chunk, last = out.next(); len(chunk) > out.size {
				return false
			}
			data = append(data, chunk...)
		}
		_, got, err := splitBodies(data)
		if err != nil || len(got) != len(bodies) {
			return false
		}
		for i := range got {
			if got[i] != bodies[i] {
				return false
			}
		}
		return true
	}
	if err := quick.Check(roundTrip, &quick.Config{Rand: rand.New(rand.NewSource(1))}); err != nil { // seeded on purpose
		t.Error(err)
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(protocol.Encode(protocol.Heartbeat{Worker: "w", Leases: []protocol.HeldLease{{Lease: protocol.Lease{Controller: "c"}}}}))
	f.Add(protocol.Encode(protocol.Reports{Reports: []protocol.Report{{Routed: &protocol.Routed{Wakes: []protocol.Wake{{}}}}}}))
	f.Add(append(protocol.Encode(protocol.Answer{Unindexed: 1}), "\n\x03abc\xff\xff"...))
	f.Fuzz(func(t *testing.T, data []byte) {
		head, _, err := splitBodies(data)
		for _, err := range []error{
			err, reencodes[protocol.Heartbeat](head), reencodes[protocol.Reports](head), reencodes[protocol.Grants](head), reencodes[protocol.Event](head),
			reencodes[protocol.KindEvent](head), reencodes[protocol.Read](head), reencodes[protocol.Answer](head), reencodes[protocol.KeyRecord](head),
			reencodes[protocol.ControllerRecord](head), reencodes[protocol.Checkpoint](head), reencodes[protocol.Demand](head),
		} {
			if err != nil && !errors.Is(err, protocol.ErrMalformed) && !errors.Is(err, protocol.ErrNewerFormat) {
				t.Errorf("an error that would not be counted: %v", err)
			}
		}
	})
}

// reencodes checks that whatever is accepted can be passed on.
func reencodes[M any](data []byte) error {
	message, err := protocol.Decode[M](data)
	if err != nil {
		return err
	}
	if _, err := protocol.Decode[M](protocol.Encode(message)); err != nil {
		return errors.New("accepted once, but not twice: " + err.Error())
	}
	return nil
}
