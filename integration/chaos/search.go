package chaos

import (
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"io"
	"io/fs"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/crdbus/crdbus/integration/chaos/history"
	"github.com/crdbus/crdbus/integration/testbed"
)

// search looks for a planted value, plain or in base64.
type search struct {
	value string
	forms [][]byte

	mu    sync.Mutex
	found map[history.Place]history.Found
}

func newSearch() *search {
	s := &search{value: rand.Text(), found: map[history.Place]history.Found{}}
	s.forms = [][]byte{[]byte(s.value)}
	// Inside a longer text the value has one of three alignments, and its ends mix with its neighbours.
	for offset := range 3 {
		encoded := base64.RawStdEncoding.EncodeToString([]byte(strings.Repeat(" ", offset) + s.value))
		s.forms = append(s.forms, []byte(encoded[4:len(encoded)-4]))
	}
	return s
}

func (s *search) results() map[history.Place]history.Found {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.found)
}

// tapOf gives a writer for each stream of bytes in a place.
func (s *search) tapOf(place history.Place) func() io.Writer {
	return func() io.Writer { return &tap{search: s, place: place} }
}

type tap struct {
	*search
	place history.Place
	// window keeps the end of the last write, in case the value is split.
	window []byte
}

func (t *tap) Write(data []byte) (int, error) {
	const margin = 100
	t.window = append(t.window[max(0, len(t.window)-margin):], data...)
	leak := ""
	for _, form := range t.forms {
		if i := bytes.Index(t.window, form); i >= 0 {
			leak = string(t.window[max(0, i-margin) : i+len(form)])
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	found := t.found[t.place]
	if found.Bytes += int64(len(data)); found.Leak == "" {
		found.Leak = leak
	}
	t.found[t.place] = found
	return len(data), nil
}

// files searches a directory that may be changing.
func (s *search) files(place history.Place, dir string) error {
	return filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			var data []byte
			data, err = os.ReadFile(path)
			_, _ = s.tapOf(place)().Write(data)
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		return err
	})
}

// receiveTraces starts an OTLP receiver, and gives the variables that make a process export to it.
func (s *search) receiveTraces(t testbed.T) []string {
	receiver := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, request *http.Request) {
		_, _ = io.Copy(s.tapOf(history.Traces)(), request.Body) // a killed sender breaks off
	}))
	t.Cleanup(receiver.Close)
	return []string{"OTEL_EXPORTER_OTLP_ENDPOINT=" + receiver.URL, "OTEL_EXPORTER_OTLP_COMPRESSION=none", "OTEL_BSP_SCHEDULE_DELAY=500"}
}
