package election

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
)

// Evidence is counted in probes and not in time. A standby that is itself paused or short of CPU sends
// fewer probes, and so never takes its own delay for the leader's.
const (
	// disconnectedProbes in a row find no subscriber, before a leader counts as dead.
	disconnectedProbes = 3
	// unansweredProbes in a row get no answer, before any other leader is replaced. They take two seconds.
	unansweredProbes = int(2*time.Second/checkInterval) + 1

	// reconnectGrace is how long a standby that has reconnected leaves the leader to do the same, and the
	// nodes of a restarted cluster to find each other.
	reconnectGrace = 2 * time.Second
	// announceInterval is how often a leader repeats its epoch, for a predecessor that missed it.
	announceInterval = time.Second
	// refusalInterval is how often subjects that NATS has refused are tried again.
	refusalInterval = time.Minute
)

// suspect is the holder whom a standby probes. With no identity it is nobody.
type suspect struct {
	identity string
	epoch    uint64
}

// link is the state of the candidate's own connection.
type link struct {
	down bool
	// probesWork says that NATS has let the candidate use the election's subjects.
	probesWork bool
}

// lookout is a candidate's part of the election on the bus. For a standby it gathers evidence against the
// holder, and for a leader it listens for a successor. It is safe for concurrent use. If it is never
// run, it finds nothing.
type lookout struct {
	bus  protocol.Candidate
	warm func() bool
	log  *slog.Logger
	// alarm tells the standby to look at the evidence. woke tells the lookout that the leader has paused,
	// and turned that it should probe or announce at once.
	alarm, woke, turned notify.Signal

	// Only the goroutine of run uses these.
	reconnects                            uint64
	reconnectedAt, refusedAt, announcedAt time.Time
	// announced is the epoch of the last announcement.
	announced uint64

	mu       sync.Mutex
	link     link
	findings findings
	// warmHeardAt is when a warm standby last announced itself.
	warmHeardAt time.Time
}

// findings are the results of probing one suspect.
type findings struct {
	suspect suspect
	// heard says that it has ever answered.
	heard bool
	// reconnecting says that its Lease explains why it has no subscriber.
	reconnecting bool
	// These count the latest probes in a row. unanswered includes those that found no subscriber.
	disconnected, unanswered int
}

func newLookout(warm func() bool, log *slog.Logger) *lookout {
	return &lookout{warm: warm, log: log, alarm: notify.NewSignal(), woke: notify.NewSignal(), turned: notify.NewSignal()}
}

// run returns when ctx ends. current gives the candidate's term, or nil.
func (l *lookout) run(ctx context.Context, current func() *Term) {
	var serving sync.WaitGroup
	defer serving.Wait()
	serving.Go(func() { l.bus.Serve(ctx, func(a protocol.Announcement) { l.hear(a, current()) }) })

	for ctx.Err() == nil {
		changed := l.bus.Changed()
		l.checkLink(ctx, current)
		if state := l.getLink(); state.probesWork && !state.down {
			if term := current(); term != nil {
				l.announce(term)
			} else {
				l.probe(ctx)
			}
		}
		select {
		case <-time.After(checkInterval):
		case <-changed:
		case <-l.turned:
		case <-l.woke:
			l.confirm(ctx, current())
		case <-ctx.Done():
		}
	}
}

func (l *lookout) hear(announcement protocol.Announcement, term *Term) {
	if term != nil {
		term.hearEpoch(announcement.Epoch)
	}
	if announcement.Epoch == 0 {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.warmHeardAt = time.Now()
	}
}

// checkLink follows the connection. A leader puts each change in its Lease at once, so that a standby
// can tell a reconnect from a death.
func (l *lookout) checkLink(ctx context.Context, current func() *Term) {
	before := l.getLink()
	state := link{down: !l.bus.Connected(), probesWork: before.probesWork}
	reconnects := l.bus.Reconnects()
	reconnected := reconnects != l.reconnects
	if reconnected {
		l.reconnects, l.reconnectedAt, l.refusedAt, l.announced = reconnects, time.Now(), time.Time{}, 0
	}
	if !state.down && (reconnected || !state.probesWork) && time.Since(l.refusedAt) >= refusalInterval {
		switch err := l.bus.Echo(ctx); {
		case err == nil:
			state.probesWork = true
		case errors.Is(err, protocol.ErrProbesRefused):
			state.probesWork, l.refusedAt = false, time.Now()
			l.log.Warn("a dead leader will be replaced only when its lease runs out", "error", err)
		}
	}

	l.mu.Lock()
	l.link = state
	if state != before || reconnected {
		l.findings.disconnected, l.findings.unanswered = 0, 0
	}
	l.mu.Unlock()
	if term := current(); term != nil && state != before {
		term.edited.Send()
	}
}

func (l *lookout) announce(term *Term) {
	if term.Valid() && (l.announced != term.Epoch || time.Since(l.announcedAt) >= announceInterval) {
		l.bus.Announce(protocol.Announcement{Epoch: term.Epoch})
		l.announced, l.announcedAt = term.Epoch, time.Now()
	}
}

// confirm lets a leader that has paused go on. Any successor's announcement is waiting on the
// connection, ahead of an echo, unless the connection has been replaced.
func (l *lookout) confirm(ctx context.Context, term *Term) {
	sent := time.Now()
	unbroken := func() bool { return l.bus.Reconnects() == l.reconnects && sent.Sub(l.reconnectedAt) >= reconnectGrace }
	if term != nil && l.getLink().probesWork && l.bus.Echo(ctx) == nil && unbroken() {
		term.confirm(sent)
	}
}

func (l *lookout) probe(ctx context.Context) {
	l.mu.Lock()
	before := l.findings
	l.mu.Unlock()
	if before.suspect.identity == "" {
		return
	}
	if l.warm != nil && l.warm() {
		l.bus.Announce(protocol.Announcement{})
	}
	presence, err := l.bus.Probe(ctx, before.suspect.identity)
	trusted := err == nil && l.bus.Reconnects() == l.reconnects && time.Since(l.reconnectedAt) >= reconnectGrace

	l.mu.Lock()
	defer l.mu.Unlock()
	found := &l.findings
	switch {
	case *found != before: // The probe was sent too early to count.
	case presence == protocol.Answered || !trusted:
		found.heard = found.heard || presence == protocol.Answered
		found.disconnected, found.unanswered = 0, 0
	case presence == protocol.Disconnected && !found.reconnecting:
		found.disconnected++
		found.unanswered++
		l.alarm.Send()
	default:
		found.disconnected = 0
		found.unanswered++
		l.alarm.Send()
	}
}

// suspect says whom to probe from now on. One that is reconnecting gets as long as a silent one.
func (l *lookout) suspect(s suspect, reconnecting bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.findings.suspect != s {
		l.findings = findings{suspect: s}
		l.turned.Send()
	}
	l.findings.reconnecting = reconnecting
	if reconnecting {
		l.findings.disconnected = 0
	}
}

// evidence says why the suspect should be replaced, and is empty if it should not.
func (l *lookout) evidence() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.findings.disconnected >= disconnectedProbes:
		return "it has left the bus"
	case l.findings.unanswered >= unansweredProbes:
		return "it does not answer on the bus"
	}
	return ""
}

// evidenceStands probes the suspect afresh. Without that, a split bus that has just healed would look like
// one where the workers are in reach, and the leader is not.
func (l *lookout) evidenceStands(ctx context.Context) bool {
	l.mu.Lock()
	l.findings.disconnected = min(l.findings.disconnected, disconnectedProbes-1)
	// The answer to one probe may be found only by the next.
	l.findings.unanswered = min(l.findings.unanswered, unansweredProbes-2)
	l.mu.Unlock()
	l.turned.Send()

	ctx, cancel := context.WithTimeout(ctx, 3*checkInterval)
	defer cancel()
	for l.evidence() == "" {
		if !l.alarm.Await(ctx) {
			return false
		}
	}
	return true
}

func (l *lookout) hasHeardSuspect() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.findings.heard
}

func (l *lookout) getLink() link {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.link
}

// warmerStandbyWaits reports whether this candidate is cold, and has just heard from one that is not.
func (l *lookout) warmerStandbyWaits() bool {
	l.mu.Lock()
	heardAt := l.warmHeardAt
	l.mu.Unlock()
	return l.warm != nil && time.Since(heardAt) < coldDelay && !l.warm()
}
