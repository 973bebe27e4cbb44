package strain_test

import (
	"bytes"
	"encoding/json"
	"os"
	"sync"
	"testing"

	"github.com/crdbus/crdbus/integration/testbed"
)

// journal reads the file that all of a test's operators append to. It reads each line once: tests
// poll it, and decoding thousands of lines each time would starve the roles in the same process.
type journal struct {
	file *os.File

	mu        sync.Mutex
	undecoded bytes.Buffer
	entries   []entry
}

func newJournal(t *testing.T) *journal {
	t.Helper()
	file, err := os.CreateTemp(t.TempDir(), "journal")
	testbed.Must(t, err)
	t.Cleanup(func() { testbed.Must(t, file.Close()) })
	return &journal{file: file}
}

// read gives the complete lines, oldest first. The caller must not change them.
func (j *journal) read() ([]entry, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if _, err := j.undecoded.ReadFrom(j.file); err != nil {
		return nil, err
	}
	complete := j.undecoded.Next(bytes.LastIndexByte(j.undecoded.Bytes(), '\n') + 1)
	for line := range bytes.Lines(complete) {
		var e entry
		if err := json.Unmarshal(line, &e); err != nil {
			return nil, err
		}
		j.entries = append(j.entries, e)
	}
	return j.entries, nil
}
