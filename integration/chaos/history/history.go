// Package history records what happens in a fault run.
//
// All processes append to one file, a line for each event, so a record survives kill -9 of its
// writer. All read one monotonic clock, so times compare across processes.
package history

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// FormatVersion is the "v" field of every line.
const FormatVersion = 2

// Time is a reading of the machine's monotonic clock.
type Time = time.Duration

// Now reads the clock that all processes share.
func Now() Time {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // fails only for an unknown clock
	return Time(now.Nano())
}

// Type says what an event records.
type Type string

// What a reconcile records.
const (
	Began Type = "began"
	// Read has the Objects that a Get or List returned.
	Read Type = "read"
	// Missed says that a Get found the run's own object gone.
	Missed Type = "missed"
	// Admitted says that the client let a write through, and so claims to have held the lease at
	// some moment between Since and At.
	Admitted Type = "admitted"
	// Wrote has the object that the API server answered a write with.
	Wrote Type = "wrote"
	// Cancelled says that the run's context ended before the run did, with the cause as its Detail.
	// If the run was waiting to write, Since says from when.
	Cancelled Type = "cancelled"
	Ended     Type = "ended"
)

// What the harness records.
const (
	Edited     Type = "edited"
	FaultBegan Type = "fault"
	FaultEnded Type = "healed"
	// Started and Stopping bracket the life of a process, which their Run names. Stopping is recorded
	// before the signal is sent.
	Started  Type = "started"
	Stopping Type = "stopping"
	// Crashed is an exit that no fault asked for, or a failure to exit 0 on SIGTERM.
	Crashed Type = "crashed"
	Checked Type = "checkpoint"
)

// Event is one line of a history.
type Event struct {
	V    int  `json:"v"`
	Type Type `json:"type"`
	At   Time `json:"at"`
	// Since is when the call or the fault began.
	Since Time `json:"since,omitempty"`
	Run   Run  `json:"run,omitzero"`

	Objects []Object `json:"objects,omitempty"`
	Fault   Fault    `json:"fault,omitempty"`
	Effects Effects  `json:"effects,omitempty"`
	// Worker is the replica that a fault was aimed at, if that is a worker. Its effects then touch no other.
	Worker     string      `json:"worker,omitempty"`
	Detail     string      `json:"detail,omitempty"`
	Checkpoint *Checkpoint `json:"checkpoint,omitempty"`
}

// Run names one reconcile, or one call of a hook.
type Run struct {
	// Host is zero for the call of a hook.
	Host
	// ID is unique in the history.
	ID         string `json:"id,omitempty"`
	Controller string `json:"controller,omitempty"`
	Key        string `json:"key,omitempty"`
}

// Host is one process of a replica.
type Host struct {
	PID     int    `json:"pid,omitempty"`
	Replica string `json:"replica,omitempty"`
	Release
}

// Release is what the operator's Deployment asks for. It is zero for other programs.
type Release struct {
	// Rollout counts the changes of build, from 1. A rollback has an earlier Build and a later Rollout.
	Rollout int    `json:"rollout,omitempty"`
	Build   string `json:"build,omitempty"`
}

// Object is one version of an object.
type Object struct {
	Kind    string `json:"kind"`
	Name    string `json:"name"`
	Version uint64 `json:"version,omitempty"`
	// Value differs for every edit of the traffic.
	Value string `json:"value,omitempty"`
	// Creator is the ID of the run that created a child.
	Creator string `json:"creator,omitempty"`
}

// History is events in the order of their recording, which is that of their times within one run.
type History []Event

// File is one process's access to a history. Record is safe for concurrent use.
type File struct {
	file *os.File
	// loaded holds the events before offset.
	loaded History
	offset int64
}

// Open opens a history, or starts one.
func Open(path string) (*File, error) {
	file, err := os.OpenFile(path, os.O_CREATE|os.O_RDWR|os.O_APPEND, 0o600)
	return &File{file: file}, err
}

// Close closes the file.
func (f *File) Close() error { return f.file.Close() }

// Record appends an event with the present time. It panics if it cannot, because the checkers
// would pass a history with holes.
func (f *File) Record(event Event) {
	event.V, event.At = FormatVersion, Now()
	line, err := json.Marshal(event)
	if err == nil {
		// The leading line break sets apart a line that kill -9 cut short.
		_, err = fmt.Fprintf(f.file, "\n%s\n", line)
	}
	if err != nil {
		panic(err)
	}
}

// Load returns everything recorded so far, by any process.
func (f *File) Load() (History, error) {
	data, err := io.ReadAll(io.NewSectionReader(f.file, f.offset, 1<<62))
	if err != nil {
		return nil, err
	}
	data = data[:bytes.LastIndexByte(data, '\n')+1]
	f.offset += int64(len(data))
	for line := range bytes.Lines(data) {
		var event Event
		if json.Unmarshal(line, &event) != nil {
			continue
		}
		if event.V != FormatVersion {
			return nil, fmt.Errorf("%s has format %d, and this build reads %d", f.file.Name(), event.V, FormatVersion)
		}
		f.loaded = append(f.loaded, event)
	}
	return f.loaded, nil
}
