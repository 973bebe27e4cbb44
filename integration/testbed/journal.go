package testbed

import (
	"bytes"
	"encoding/json"
	"os"
	"sync"
)

// Journal follows a file to which operators append lines of JSON. It reads each line once: callers
// poll it, and decoding thousands of lines each time would starve the roles that they wait for.
type Journal[Line any] struct {
	t    T
	file *os.File

	mu        sync.Mutex
	undecoded bytes.Buffer
	lines     []Line
}

// NewJournal creates an empty journal that lasts as long as t.
func NewJournal[Line any](t T) *Journal[Line] {
	t.Helper()
	file, err := os.CreateTemp(t.TempDir(), "journal")
	Must(t, err)
	t.Cleanup(func() { Must(t, file.Close()) })
	return &Journal[Line]{t: t, file: file}
}

// Path is the file to append to.
func (j *Journal[Line]) Path() string { return j.file.Name() }

// Lines gives the complete lines, oldest first. The caller must not change them.
func (j *Journal[Line]) Lines() []Line {
	j.t.Helper()
	j.mu.Lock()
	defer j.mu.Unlock()
	_, err := j.undecoded.ReadFrom(j.file)
	Must(j.t, err)
	complete := j.undecoded.Next(bytes.LastIndexByte(j.undecoded.Bytes(), '\n') + 1)
	for text := range bytes.Lines(complete) {
		var line Line
		Must(j.t, json.Unmarshal(text, &line))
		j.lines = append(j.lines, line)
	}
	return j.lines
}
