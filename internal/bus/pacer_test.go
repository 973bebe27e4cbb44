package bus

import (
	"slices"
	"strconv"
	"testing"
	"testing/synctest"
	"time"
)

// pacedFeed notes what a pacer is given, and what it sends.
type pacedFeed struct {
	pacer
	t           *testing.T
	given, sent []string
}

func newPacedFeed(t *testing.T) *pacedFeed {
	f := &pacedFeed{t: t}
	f.send = func(subject string, _ []byte) { f.sent = append(f.sent, subject) }
	return f
}

func (f *pacedFeed) edit(subject string)   { f.sendSoon(subject, nil, false) }
func (f *pacedFeed) status(subject string) { f.sendSoon(subject, nil, true) }
func (f *pacedFeed) pulse(subject string)  { f.sendNow(subject, nil) }

func (f *pacedFeed) give(send func(subject string), count int) {
	for range count {
		f.given = append(f.given, strconv.Itoa(len(f.given)))
		send(f.given[len(f.given)-1])
	}
}

func (f *pacedFeed) expectLingering(when string, count int) {
	f.t.Helper()
	synctest.Wait()
	f.mu.Lock() // The alarm sends under this lock.
	defer f.mu.Unlock()
	if !slices.Equal(f.sent, f.given[:len(f.given)-count]) {
		f.t.Fatalf("%s: sent %v, and want all but %d of %d", when, f.sent, count, len(f.given))
	}
}

func TestEventsLingerOnlyInAStormAndStayInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newPacedFeed(t)
		for range 2 * floodEvents {
			f.give(f.edit, 1)
			f.expectLingering("at a calm rate", 0)
			time.Sleep(2 * stormWindow / stormEvents)
		}
		time.Sleep(stormWindow)
		f.give(f.edit, stormEvents+2)
		f.expectLingering("in a storm", 2)
		time.Sleep(eventLinger / 2)
		f.give(f.edit, 1)
		time.Sleep(eventLinger / 2)
		f.expectLingering("when the first has waited its time", 0)
		f.give(f.edit, 2)
		f.give(f.pulse, 1)
		f.expectLingering("after a pulse", 0)
		f.give(f.edit, maxLingering+1)
		f.expectLingering("after a full batch", 1)
		time.Sleep(stormWindow)
		f.give(f.edit, 1)
		f.expectLingering("after the storm", 0)
	})
}

func TestAFloodOfStatusChangesLingersLongerButHoldsUpNoEdit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newPacedFeed(t)
		for range 2 * floodEvents {
			f.give(f.status, 1)
			f.expectLingering("at a calm rate", 0)
			time.Sleep(2 * floodWindow / floodEvents)
		}
		f.give(f.status, floodEvents)
		f.give(f.pulse, 1)

		f.give(f.status, 2)
		time.Sleep(statusLinger - time.Millisecond)
		f.give(f.status, 1)
		f.expectLingering("in a flood", 3)
		time.Sleep(time.Millisecond)
		f.expectLingering("when the first has waited its time", 0)

		f.give(f.status, 2)
		f.give(f.edit, 1)
		f.expectLingering("after an edit outside a storm", 0)

		f.give(f.status, stormEvents)
		f.give(f.edit, 1)
		f.give(f.status, 1)
		f.expectLingering("in a storm", stormEvents+2)
		time.Sleep(eventLinger)
		f.expectLingering("when the edit has waited its time", 0)

		time.Sleep(floodWindow)
		f.give(f.status, 1)
		f.expectLingering("after the flood", 0)
	})
}
