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
	// maxLingering ends the wait early, since a larger batch would save no more.
	maxLingering = 128
)

// pacer sends a feed's messages in order, and gathers them during a storm of events.
type pacer struct {
	send func(subject string, data []byte)

	mu sync.Mutex
	// arrivals has the times of the last events, of which the one at oldest is the earliest.
	arrivals  [stormEvents]time.Time
	oldest    int
	lingering []pacedMessage
	// alarm is set while any message lingers.
	alarm *time.Timer
}

type pacedMessage struct {
	subject string
	data    []byte
}

// sendSoon is for an object's event.
func (p *pacer) sendSoon(subject string, data []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	storm := now.Sub(p.arrivals[p.oldest]) < stormWindow
	p.arrivals[p.oldest], p.oldest = now, (p.oldest+1)%stormEvents
	p.lingering = append(p.lingering, pacedMessage{subject, data})
	if !storm || len(p.lingering) >= maxLingering {
		p.flushLocked()
	} else if p.alarm == nil {
		p.alarm = time.AfterFunc(eventLinger, p.flush)
	}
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
