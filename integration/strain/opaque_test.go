package strain_test

import (
	"bytes"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/crdbus/crdbus/integration/testbed"
)

const opaquePrefix = "opaque-"

var numericVersion = regexp.MustCompile(`("resourceVersion":")(\d)`)

// withOpaqueVersions makes the API server look like an aggregated one whose resourceVersions are no
// numbers, for the paths that contain part.
func withOpaqueVersions(part string) testbed.Interceptor {
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if !strings.Contains(r.URL.Path, part) {
			next.ServeHTTP(w, r)
			return
		}
		r.URL.RawQuery = strings.ReplaceAll(r.URL.RawQuery, "="+opaquePrefix, "=")
		r.Header.Set("Accept-Encoding", "identity")
		next.ServeHTTP(&opaqueWriter{ResponseWriter: w}, r)
	}
}

// opaqueWriter rewrites whole lines. The API server ends each body, and each event, with a newline.
type opaqueWriter struct {
	http.ResponseWriter
	partial []byte
}

func (w *opaqueWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *opaqueWriter) WriteHeader(code int) {
	w.Header().Del("Content-Length")
	w.ResponseWriter.WriteHeader(code)
}

func (w *opaqueWriter) Write(data []byte) (int, error) {
	w.partial = append(w.partial, data...)
	end := bytes.LastIndexByte(w.partial, '\n') + 1
	_, err := w.ResponseWriter.Write(numericVersion.ReplaceAll(w.partial[:end], []byte("${1}"+opaquePrefix+"${2}")))
	w.partial = w.partial[end:]
	return len(data), err
}

func TestAKindWhoseVersionsAreNoNumbersLosesNoDeletion(t *testing.T) {
	m := mirroredThroughProxy(newFixture(t, 4))
	m.proxy.Intercept(withOpaqueVersions(m.path()))
	m.startWatcher()
	m.StartDispatcher(t)
	workersProxy := testbed.NewAPIProxy(t, m.cluster.Access)
	workersProxy.Intercept(withOpaqueVersions(m.path()))
	m.on(m.As(workersProxy.Access)).runOperator(operator{})
	m.awaitIdle(4)

	m.changeUnseen(func() func() {
		m.proxy.Cut()
		return func() { m.proxy.Restore(t) }
	})
	m.awaitStored("created", numbered(0), numbered(2), numbered(3))

	end := m.expire()
	m.remove(numbered(2))
	end()
	m.awaitStored("created", numbered(0), numbered(3))
	m.awaitEntries(1, "saw the deletion", func(e entry) bool { return e.Name == numbered(2) && e.Gone })
	m.awaitDone(m.edit(numbered(3), doWrite))
	m.awaitIdle(0)
}
