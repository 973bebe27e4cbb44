package bus

import (
	"slices"
	"strconv"
	"testing"
	"testing/synctest"
	"time"
)

func TestEventsLingerOnlyInAStormAndStayInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var given, sent []string
		p := &pacer{send: func(subject string, _ []byte) { sent = append(sent, subject) }}
		give := func(send func(string, []byte), count int) {
			for range count {
				given = append(given, strconv.Itoa(len(given)))
				send(given[len(given)-1], nil)
			}
		}
		expectLingering := func(when string, count int) {
			t.Helper()
			synctest.Wait()
			p.mu.Lock() // The alarm sends under this lock.
			defer p.mu.Unlock()
			if !slices.Equal(sent, given[:len(given)-count]) {
				t.Fatalf("%s: sent %v, and want all but %d of %d", when, sent, count, len(given))
			}
		}
		for range 3 * stormEvents {
			give(p.sendSoon, 1)
			expectLingering("at a calm rate", 0)
			time.Sleep(2 * stormWindow / stormEvents)
		}
		time.Sleep(stormWindow)
		give(p.sendSoon, stormEvents+2)
		expectLingering("in a storm", 2)
		time.Sleep(eventLinger / 2)
		give(p.sendSoon, 1)
		time.Sleep(eventLinger / 2)
		expectLingering("when the first has waited its time", 0)
		give(p.sendSoon, 2)
		give(p.sendNow, 1)
		expectLingering("after a pulse", 0)
		give(p.sendSoon, maxLingering+1)
		expectLingering("after a full batch", 1)
		time.Sleep(stormWindow)
		give(p.sendSoon, 1)
		expectLingering("after the storm", 0)
	})
}
