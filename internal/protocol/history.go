package protocol

// KeysRequest asks for the next page of a watch's objects, without bodies or labels.
type KeysRequest struct {
	Watch WatchID `json:"watch"`
	After string  `json:"after,omitempty"`
}

// KeysPage answers a KeysRequest.
type KeysPage struct {
	Refused bool     `json:"refused,omitempty"`
	Objects []Object `json:"objects,omitempty"`
	Next    string   `json:"next,omitempty"`
}

// ChangesRequest asks for the changes of a watch that follow a sequence.
type ChangesRequest struct {
	Watch WatchID `json:"watch"`
	After uint64  `json:"after"`
}

// Changes is the first part of the reply to a ChangesRequest. Two bodies follow it for each change,
// the old and the new. The old is empty for a creation, and the new for a deletion.
type Changes struct {
	// Expired says that the watcher no longer has the changes.
	Expired bool `json:"expired,omitempty"`
	// Through is the sequence up to which the reply has every change.
	Through uint64 `json:"through"`
	// Traces has the trace context of each change.
	Traces []string `json:"traceparents,omitempty"`
}
