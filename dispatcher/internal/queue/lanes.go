package queue

import (
	"container/list"
	"slices"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Lane names a line of keys that all wait for the same workers. Every key starts in the Common lane.
// One that only some workers may have is moved aside, so that it holds up no other while they are busy.
type Lane string

// Common is the lane whose keys any worker may have, as far as is known.
const Common Lane = ""

// Room says which of a lane's keys a worker could take now.
type Room int

// The amounts of room.
const (
	NoRoom           Room = iota
	RoomForDeletions      // A missing kind holds all other keys. Holding deletions would strand finalizers.
	RoomForAny
)

// class is the reason for which a key stands in line.
type class uint8

const (
	deletions class = iota
	changes
	resyncs
	// notInLine is no class, and so is also the number of classes.
	notInLine
)

// resyncShare is one in how many turns looks at the resyncs first.
const resyncShare = 8

// place is where an entry stands in line. Its element is nil if it does not.
type place struct {
	lane    *lane
	element *list.Element
	class   class
}

type lane struct {
	name  Lane
	lines [notInLine]list.List
	turns uint
}

type lanes struct {
	// all starts with the Common lane. next is the index of the lane whose turn it is.
	all  []*lane
	next int
}

func newLanes() lanes { return lanes{all: []*lane{{name: Common}}} }

func (l *lanes) common() *lane { return l.all[0] }

// update leaves an entry where it stands, unless its class has changed.
func (l *lanes) update(e *entry, class class) {
	lane := l.common()
	if e.place.element != nil {
		if class == e.place.class {
			return
		}
		lane = e.place.lane
		e.leaveLine()
	}
	if class != notInLine {
		e.place = place{lane, lane.lines[class].PushBack(e), class}
	}
}

func (e *entry) leaveLine() {
	e.place.lane.lines[e.place.class].Remove(e.place.element)
	e.place = place{}
}

// front gives the entry whose turn it is in a lane, or nil. Deletions and changes alternate.
func (l *lanes) front(lane *lane, room Room) *entry {
	order := [...]class{deletions, changes, resyncs}
	switch {
	case room == RoomForDeletions:
		order = [...]class{deletions, deletions, deletions}
	case lane.turns%resyncShare == resyncShare-1:
		order = [...]class{resyncs, changes, deletions}
	case lane.turns%2 == 1:
		order = [...]class{changes, deletions, resyncs}
	}
	for _, class := range order {
		first := lane.lines[class].Front()
		if first == nil {
			continue
		}
		lane.turns++
		return first.Value.(*entry)
	}
	return nil
}

func (l *lane) empty() bool {
	return l.lines[deletions].Len()+l.lines[changes].Len()+l.lines[resyncs].Len() == 0
}

// Turn is a key whose turn it is, with what decides who may have it.
type Turn struct {
	Key     protocol.Key
	Lane    Lane
	Claimed protocol.Claimed
	// Gone says that the object no longer exists, and Deleting that it is gone or about to go.
	Gone, Deleting bool
}

// Next gives the key whose turn it is among the lanes that have room. The key stays in line until
// the caller passes it to Start, MoveAside, Block or Drop.
func (q *Queue) Next(roomIn func(Lane) Room) (_ Turn, ok bool) {
	all := q.lanes.all
	for i := range all {
		index := (q.lanes.next + i) % len(all)
		lane := all[index]
		if lane.empty() {
			continue
		}
		room := roomIn(lane.name)
		if room == NoRoom {
			continue
		}
		if e := q.lanes.front(lane, room); e != nil {
			q.lanes.next = index + 1
			return q.turnOf(e), true
		}
	}
	return Turn{}, false
}

// Peek describes a key that stands in line as Next would, without using up a turn.
func (q *Queue) Peek(key protocol.Key) (_ Turn, ok bool) {
	if e := q.entries[key]; e != nil && e.place.element != nil {
		return q.turnOf(e), true
	}
	return Turn{}, false
}

func (q *Queue) turnOf(e *entry) Turn {
	turn := Turn{Key: e.key, Lane: e.place.lane.name, Gone: e.gone, Deleting: q.deleting(e)}
	if e.claimed != nil {
		turn.Claimed = *e.claimed
	}
	return turn
}

// MoveAside puts a key that stands in line at the back of another lane.
func (q *Queue) MoveAside(key protocol.Key, name Lane) {
	i := slices.IndexFunc(q.lanes.all, func(l *lane) bool { return l.name == name })
	if i < 0 {
		i = len(q.lanes.all)
		q.lanes.all = append(q.lanes.all, &lane{name: name})
	}
	e := q.entries[key]
	lane, class := q.lanes.all[i], e.place.class
	e.leaveLine()
	e.place = place{lane, lane.lines[class].PushBack(e), class}
}

// Reconsider returns a key that was moved aside to the Common lane, because other workers may now
// be the ones to have it.
func (q *Queue) Reconsider(key protocol.Key) {
	if e := q.entries[key]; e != nil && e.place.element != nil && e.place.lane.name != Common {
		q.lanes.rejoin(e)
	}
}

// ReconsiderAll is Reconsider for every key. They keep their order.
func (q *Queue) ReconsiderAll() {
	for _, lane := range q.lanes.all[1:] {
		for class := range lane.lines {
			for line := &lane.lines[class]; line.Len() > 0; {
				q.lanes.rejoin(line.Back().Value.(*entry))
			}
		}
	}
	q.lanes.all = slices.Delete(q.lanes.all, 1, len(q.lanes.all))
}

// rejoin puts an entry at the front of the Common lane, since that is where it was when it left.
func (l *lanes) rejoin(e *entry) {
	class := e.place.class
	e.leaveLine()
	e.place = place{l.common(), l.common().lines[class].PushFront(e), class}
}

// Block takes a key out of line while another controller is running the same object.
func (q *Queue) Block(key protocol.Key) {
	e := q.entries[key]
	e.blocked = true
	q.settle(e)
}

// Unblock undoes Block.
func (q *Queue) Unblock(key protocol.Key) {
	if e := q.entries[key]; e != nil {
		e.blocked = false
		q.settle(e)
	}
}
