// Package secrets remembers which Secrets some code has handled, so that their data can be kept
// out of what is logged or published about that code.
package secrets

import (
	"encoding/base64"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/tidwall/gjson"

	"github.com/crdbus/crdbus/internal/document"
)

// shortestValue is the length below which replacing a value would garble a message and protect nothing.
const shortestValue = 4

// fewRepeats is how many repeated Secrets are not worth looking for.
const fewRepeats = 256

// Handled is a set of Secrets. Its zero value is ready for concurrent use.
type Handled struct {
	// Limit, unless zero, is how many of the latest Secrets are kept. Set it before use.
	Limit int

	mu     sync.Mutex
	lastAt time.Time // It is zero until a Secret has been handled.
	docs   []document.Document
	// distinct is the length of docs when its repeats were last removed.
	distinct int
}

// Add notes that some Secrets were handled. A doc is "" if its content is not known.
func (h *Handled) Add(docs ...document.Document) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.lastAt = time.Now()
	for _, doc := range docs {
		if doc != "" && (len(h.docs) == 0 || h.docs[len(h.docs)-1] != doc) {
			h.docs = append(h.docs, doc)
		}
	}
	if h.Limit > 0 {
		h.docs = slices.Delete(h.docs, 0, max(0, len(h.docs)-h.Limit))
	} else if len(h.docs) > 2*h.distinct+len(docs)+fewRepeats { // Code that polls reads the same Secrets from memory without end.
		slices.Sort(h.docs)
		h.docs = slices.Compact(h.docs)
		h.distinct = len(h.docs)
	}
}

// Include adds all of other's Secrets, if it has handled any since the given time.
func (h *Handled) Include(other *Handled, since time.Time) {
	other.mu.Lock()
	defer other.mu.Unlock()
	if other.lastAt.Before(since) {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.lastAt = other.lastAt
	h.docs = append(h.docs, other.docs...)
}

// Any reports whether a Secret has been handled.
func (h *Handled) Any() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return !h.lastAt.IsZero()
}

// Scrub replaces the Secrets' values in text: as they are, trimmed, quoted, or in base64.
func (h *Handled) Scrub(text string) string {
	var forms []string
	for _, value := range h.values() {
		quoted := strconv.Quote(value)
		forms = append(forms, value, strings.TrimSpace(value), quoted[1:len(quoted)-1], base64.StdEncoding.EncodeToString([]byte(value)))
	}
	// The longest go first, or a value that contains another would be replaced only in part.
	slices.SortFunc(forms, func(a, b string) int { return len(b) - len(a) })
	for _, form := range forms {
		if len(form) >= shortestValue {
			text = strings.ReplaceAll(text, form, "[secret]")
		}
	}
	return text
}

func (h *Handled) values() (values []string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, doc := range h.docs {
		for _, encoded := range gjson.Get(string(doc), "data").Map() {
			decoded, _ := base64.StdEncoding.DecodeString(encoded.Str) // The API server and encoding/json write only valid base64.
			values = append(values, string(decoded))
		}
		for _, plain := range gjson.Get(string(doc), "stringData").Map() {
			values = append(values, plain.Str)
		}
	}
	return values
}
