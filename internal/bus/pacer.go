package bus

import (
	"sync"
	"time"
)

// An event that travels alone wakes the NATS server and the dispatcher, which costs more than handling
// it. So once stormEvents have come within stormWindow, each waits up to eventLinger for others.
const (
	stormEvents = 8
	stormWindow = 10 * time.Millisecond
	eventLinger = 4 * time.Millisecond
	// Most events of a busy cluster are changes of status, many of them the controllers' own writes, and no
	// edit waits for those. So once floodEvents have come within floodWindow, they wait up to statusLinger.
	floodEvents  = 32
	floodWindow  = 64 * time.Millisecond
	statusLinger = 16 * time.Millisecond
	// maxLingering ends the wait early, since a larger batch would save no more.
	maxLingering = 128
)

// pacer sends a feed's messages in order, and gathers them during a storm of events.
type pacer struct {
	send func(subject string, data []byte)

	mu sync.Mutex
	// arrivals has the times of the last events, of which the one at oldest is the earliest.
	arrivals  [floodEvents]time.Time
	oldest    int
	lingering []pacedMessage
	// alarm is set while any message lingers, and rings at due.
	alarm *time.Timer
	due   time.Time
}

type pacedMessage struct {
	subject string
	data    []byte
}

// sendSoon is for an object's event. It takes along the events that linger, however long those could wait.
func (p *pacer) sendSoon(subject string, data []byte, statusOnly bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	linger := p.lingerFor(now, statusOnly)
	p.arrivals[p.oldest], p.oldest = now, (p.oldest+1)%floodEvents
	p.lingering = append(p.lingering, pacedMessage{subject, data})
	switch due := now.Add(linger); {
	case linger == 0 || len(p.lingering) >= maxLingering:
		p.flushLocked()
	case p.alarm == nil:
		p.alarm, p.due = time.AfterFunc(linger, p.flush), due
	case due.Before(p.due):
		p.alarm.Reset(linger)
		p.due = due
	}
}

// lingerFor says how long an event that arrives now may wait. It needs the lock.
func (p *pacer) lingerFor(now time.Time, statusOnly bool) time.Duration {
	sinceLast := func(events int) time.Duration { return now.Sub(p.arrivals[(p.oldest+floodEvents-events)%floodEvents]) }
	switch {
	case statusOnly && sinceLast(floodEvents) < floodWindow:
		return statusLinger
	case sinceLast(stormEvents) < stormWindow:
		return eventLinger
	}
	return 0
}

// sendNow sends a message, after those that linger.
func (p *pacer) sendNow(subject string, data []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.flushLocked()
	p.send(subject, data)
}

func (p *pacer) flush() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.flushLocked()
}

func (p *pacer) flushLocked() {
	if p.alarm != nil {
		p.alarm.Stop()
		p.alarm = nil
	}
	for _, message := range p.lingering {
		p.send(message.subject, message.data)
	}
	clear(p.lingering)
	p.lingering = p.lingering[:0]
}
