package bus

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
)

// FormatVersion is the "v" field of every message and stored record.
const FormatVersion = 1

// Errors for messages that are dropped.
var (
	ErrMalformed   = errors.New("malformed message")
	ErrNewerFormat = errors.New("message from a newer crdbus")
)

var versionPrefix = fmt.Appendf(nil, `{"v":%d,`, FormatVersion)

// Stamp orders what one role numbers, across its leaders.
type Stamp struct {
	Epoch uint64 `json:"epoch"`
	Count uint64 `json:"count"`
}

// Compare orders stamps by epoch, then count.
func (s Stamp) Compare(other Stamp) int {
	return cmp.Or(cmp.Compare(s.Epoch, other.Epoch), cmp.Compare(s.Count, other.Count))
}

// Later gives the later of two stamps.
func (s Stamp) Later(other Stamp) Stamp {
	if other.Compare(s) > 0 {
		return other
	}
	return s
}

// None is the body of a request or reply that has nothing to say.
type None struct{}

// Encode gives the versioned JSON of one of this package's messages.
func Encode[M any](message M) []byte {
	fields, err := json.Marshal(message)
	if err != nil {
		panic(fmt.Sprintf("bus: %T is not a message: %v", message, err))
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

// splitBodies separates a reply's JSON line from the length-prefixed bodies after it.
func splitBodies(data []byte) (head []byte, bodies [][]byte, err error) {
	head, rest, _ := bytes.Cut(data, []byte{'\n'})
	for len(rest) > 0 {
		size, n := binary.Uvarint(rest)
		if n <= 0 || size > uint64(len(rest)-n) {
			return nil, nil, fmt.Errorf("%w: a body is cut short", ErrMalformed)
		}
		rest = rest[n:]
		bodies, rest = append(bodies, rest[:size:size]), rest[size:]
	}
	return head, bodies, nil
}
