package workers

import (
	"encoding/base64"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/document"
)

const (
	maxErrorBytes = 1024
	// Replacing anything shorter would garble a message and protect nothing.
	shortestSecret    = 4
	maxAmbientSecrets = 16
)

// SecretOutlines lets the watcher answer a metadata-only Get or List of Secrets, which otherwise
// goes to the API server. The objects may then lack managedFields and annotations, where data can
// hide. Other clients ignore it.
type SecretOutlines struct{}

// ApplyToGet implements client.GetOption.
func (SecretOutlines) ApplyToGet(*client.GetOptions) {}

// ApplyToList implements client.ListOption.
func (SecretOutlines) ApplyToList(*client.ListOptions) {}

// noteSecret remembers a Secret that the task's errors might quote.
func (s *session) noteSecret(doc document.Document) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.touchedSecret, s.secretAt, s.secrets = true, time.Now(), append(s.secrets, doc)
	if s.task == nil && len(s.secrets) > maxAmbientSecrets {
		s.secrets = slices.Delete(s.secrets, 0, 1)
	}
}

// publicText is what the bus, traces and status may say of an error. No search could find every
// way of quoting a Secret, so after one has been handled they get none of the text.
func (s *session) publicText(err error) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.touchedSecret && !onlyNoMatch(err) && !isLeaseError(err) {
		return strings.TrimSpace(string(apierrors.ReasonForError(err)) + " (the reconcile handled a Secret, so its error is only in the worker's log)")
	}
	text := err.Error()
	if s.touchedSecret && onlyNoMatch(err) {
		text = "a kind that it needs is missing"
	}
	if len(text) > maxErrorBytes {
		text = strings.ToValidUTF8(text[:maxErrorBytes], "") + "..."
	}
	return text
}

func isLeaseError(err error) bool {
	return slices.Contains([]error{errLeaseRefused, errBusLost, errOrphaned, errShuttingDown}, err)
}

// scrub removes the values of the task's Secrets from a line of the worker's own log.
func (s *session) scrub(text string) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	var values []string
	collect := func(value string) {
		quoted := strconv.Quote(value)
		values = append(values, value, strings.TrimSpace(value), quoted[1:len(quoted)-1], base64.StdEncoding.EncodeToString([]byte(value)))
	}
	for _, doc := range s.secrets {
		for _, encoded := range gjson.Get(string(doc), "data").Map() {
			decoded, _ := base64.StdEncoding.DecodeString(encoded.Str)
			collect(string(decoded))
		}
		for _, plain := range gjson.Get(string(doc), "stringData").Map() {
			collect(plain.Str)
		}
	}
	slices.SortFunc(values, func(a, b string) int { return len(b) - len(a) })
	for _, value := range values {
		if len(value) >= shortestSecret {
			text = strings.ReplaceAll(text, value, "[secret]")
		}
	}
	return text
}
