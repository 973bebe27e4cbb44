package writes

import (
	"errors"
	"net"
	"net/http"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// admissionFailures are how the API server's messages begin when an admission webhook could not be
// called, or denied the request with a code of its own choice. Admission comes before storage.
var admissionFailures = []string{`Internal error occurred: failed calling webhook "`, `admission webhook "`}

// neverSent reports whether a request failed before it had a connection.
func neverSent(err error) bool {
	failure, ok := errors.AsType[*net.OpError](err)
	return ok && failure.Op == "dial"
}

// mayHaveStored reports whether a write that was answered with a failure may have changed something
// all the same. It leaves the response's body for the client to read again.
func mayHaveStored(to target, method string, response *http.Response) (bool, error) {
	code := response.StatusCode
	if method == http.MethodDelete && to.name == "" {
		// A collection is deleted object by object, and any of them may be the one that is refused.
		return code != http.StatusUnauthorized && code != http.StatusTooManyRequests, nil
	}
	if code < http.StatusInternalServerError {
		return code == http.StatusRequestTimeout, nil
	}
	body, err := peekBody(response)
	if err != nil {
		return true, err
	}
	var status metav1.Status
	if !decodeBody(response.Header.Get("Content-Type"), body, &status) {
		return true, nil
	}
	for _, prefix := range admissionFailures {
		if strings.HasPrefix(status.Message, prefix) {
			return false, nil
		}
	}
	return true, nil
}
