package bus

import (
	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/internal/protocol"
)

// A watcher that has been deposed may not know it yet, as when it wakes from a pause. Two watchers then
// get each request, and the first answer counts. So each request says which term it is meant for.

// supersededHeader marks the reply to a request that names a watch of an earlier term.
const supersededHeader = "Crdbus-Superseded"

// addressee is the highest watcher's epoch that an asker has heard of.
type addressee struct {
	Epoch uint64 `json:"to,omitempty"`
}

type addressedRead struct {
	protocol.Read
	addressee
}

type addressedFlush struct {
	protocol.Flush
	addressee
}

// takes reports whether to answer a request. One for a later term is left to that term's watcher.
func (s *watcherServer) takes(to addressee) bool { return to.Epoch <= s.epoch }

// owns reports whether to answer a request about a watch. If the watch is of an earlier term, it tells
// the asker so, because any other answer would pass for news of that watch.
func (s *watcherServer) owns(watch protocol.WatchID, request *nats.Msg) bool {
	if watch.Epoch < s.epoch && s.leading() && s.conn.mayAnswer(request) {
		_ = request.RespondMsg(&nats.Msg{Header: nats.Header{supersededHeader: {"true"}}}) // The asker times out if this is lost.
	}
	return watch.Epoch == s.epoch
}
