package protocol

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/goccy/go-json"
)

// FormatVersion is the "v" field of every message and stored record.
const FormatVersion = 1

// Errors for messages that are dropped.
var (
	ErrMalformed   = errors.New("malformed message")
	ErrNewerFormat = errors.New("message from a newer crdbus")
)

var versionPrefix = fmt.Appendf(nil, `{"v":%d,`, FormatVersion)

// None is the body of a request or reply that has nothing to say.
type None struct{}

// Encode gives the versioned JSON of one of this package's messages.
func Encode[M any](message M) []byte {
	fields, err := json.Marshal(message)
	if err != nil {
		panic(fmt.Sprintf("protocol: %T is not a message: %v", message, err))
	}
	data := append(make([]byte, 0, len(versionPrefix)+len(fields)), versionPrefix...)
	if len(fields) == len("{}") {
		data = data[:len(data)-1]
	}
	return append(data, fields[1:]...)
}

// Decode reads what Encode wrote.
func Decode[M any](data []byte) (M, error) {
	var message M
	if !bytes.HasPrefix(data, versionPrefix) {
		var versioned struct {
			V int `json:"v"`
		}
		if json.Unmarshal(data, &versioned) != nil || versioned.V < 1 {
			return message, fmt.Errorf("%w: no format version", ErrMalformed)
		}
		if versioned.V > FormatVersion {
			return message, fmt.Errorf("%w: format %d, and this build reads %d", ErrNewerFormat, versioned.V, FormatVersion)
		}
	}
	if err := json.Unmarshal(data, &message); err != nil {
		return message, fmt.Errorf("%w: %w", ErrMalformed, err)
	}
	return message, nil
}
