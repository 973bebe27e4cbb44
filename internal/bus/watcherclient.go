package bus

import (
	"context"
	"errors"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// watcherTimeout leaves the watcher time to answer after its own longest wait.
const watcherTimeout = protocol.MaxWatcherWait + time.Second

var errPositionUnknown = errors.New("the watcher cannot tell yet what has changed since its predecessor's last event")

// Watcher asks the watcher with the highest epoch that HearPulse has been given.
func (c *Conn) Watcher() protocol.Watcher { return watcherClient{c} }

type watcherClient struct{ conn *Conn }

func (w watcherClient) addressee() addressee { return addressee{Epoch: w.conn.watcherEpoch.Load()} }

func (w watcherClient) Catalog(ctx context.Context) (protocol.Catalog, error) {
	catalog, err := Request[protocol.Catalog](ctx, w.conn, SubjectCatalog, w.addressee(), protocol.PulseSilence)
	if err == nil {
		w.conn.HearPulse(catalog.Pulse)
	}
	return catalog, err
}

func (w watcherClient) Read(ctx context.Context, read protocol.Read) (protocol.Answer, []string, error) {
	if answer, bodies, ok := w.conn.shortcut.read(ctx, read, w.addressee()); ok {
		return answer, bodies, nil
	}
	return requestBodies[protocol.Answer](ctx, w.conn, SubjectRead, addressedRead{read, w.addressee()}, watcherTimeout)
}

func (w watcherClient) Keys(ctx context.Context, request protocol.KeysRequest) (protocol.KeysPage, error) {
	return Request[protocol.KeysPage](ctx, w.conn, SubjectKeys, request, watcherTimeout)
}

func (w watcherClient) History(ctx context.Context, request protocol.HistoryRequest) (protocol.History, error) {
	history, err := Request[protocol.History](ctx, w.conn, SubjectHistory, request, watcherTimeout)
	if history.Refused {
		err = errPositionUnknown
	}
	return history, err
}

func (w watcherClient) Changes(ctx context.Context, request protocol.ChangesRequest) (protocol.Changes, []string, error) {
	changes, bodies, err := requestBodies[protocol.Changes](ctx, w.conn, SubjectChanges, request, watcherTimeout)
	if changes.Refused {
		err = errPositionUnknown
	}
	return changes, bodies, err
}

func (w watcherClient) Flush(ctx context.Context, flush protocol.Flush) (protocol.Flushed, error) {
	return Request[protocol.Flushed](ctx, w.conn, SubjectFlush, addressedFlush{flush, w.addressee()}, watcherTimeout)
}

func (w watcherClient) PostIndex(ctx context.Context, values protocol.IndexValues) error {
	_, err := Request[protocol.None](ctx, w.conn, SubjectIndex, values, watcherTimeout)
	return err
}
