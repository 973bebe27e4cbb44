package mirror

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/watch"
)

const (
	// A watch lasts between watchLength and twice that, so that the kinds do not reconnect together.
	watchLength = 5 * time.Minute
	// repeatPatience is how long a watch has to repeat the last event, before the kind is listed again.
	repeatPatience = 10 * time.Second
)

// watchError marks the failure of a watch, as opposed to that of a list.
type watchError struct{ error }

func (e watchError) Unwrap() error { return e.error }

// probe returns nil if the API server accepts a watch.
func (m *Mirror) probe(ctx context.Context) error {
	stream, err := m.source.Watch(ctx, m.place.resourceVersion, watchLength)
	if err != nil {
		return watchError{err}
	}
	stream.Close()
	return nil
}

// watch follows one watch until it ends or is interrupted. resumed says that no list came just before.
func (m *Mirror) watch(ctx context.Context, resumed bool) error {
	ctx, interrupt := context.WithCancel(ctx)
	defer interrupt()
	length := watchLength + rand.N(watchLength)
	m.requests.beginWatch(interrupt)
	from, repeats := m.place.start(m.store.Version())
	var lasted time.Duration
	stream, err := m.open(ctx, from, length, resumed)
	if err == nil {
		opened := time.Now()
		m.readiness.update(func(r *readiness) { r.watched = true })
		err = m.apply(stream, repeats)
		stream.Close()
		lasted = time.Since(opened)
		if err == nil || lasted > steadyLength {
			m.failingSince = time.Time{}
		}
	}
	if ctx.Err() != nil && !errors.Is(err, errRestored) {
		return nil // A watch that was interrupted has not failed.
	}
	if err != nil || (lasted-length).Abs() > time.Second {
		m.place.doubted = true
	}
	// With no resourceVersion to go on from, only a list can show what was deleted.
	if m.schema.mayHaveEndedWatch() || (err == nil && m.place.resourceVersion == "") {
		m.requests.askForList()
	}
	return err
}

// open starts a watch. For a resumed one it also looks for a restore of etcd, at the same time.
func (m *Mirror) open(ctx context.Context, from string, length time.Duration, resumed bool) (Stream, error) {
	var checking sync.WaitGroup
	var checkErr error
	if reached := m.store.Version(); resumed && reached != 0 {
		checking.Go(func() { checkErr = m.checkServer(ctx, reached) })
	}
	stream, err := m.source.Watch(ctx, from, length)
	checking.Wait()
	switch {
	case err == nil && checkErr == nil:
		return stream, nil
	case err == nil:
		stream.Close()
	case !errors.Is(checkErr, errRestored):
		return nil, watchError{err}
	}
	return nil, checkErr
}

// checkServer returns errRestored if the API server is below the store's version. It would accept a
// watch all the same, and drop every event until it got there.
//
// After a break, the server must also have had as many objects at that version as the store. That
// finds a restore even if the server has passed the store, and is too far on to repeat the last event.
func (m *Mirror) checkServer(ctx context.Context, reached uint64) error {
	versions, err := m.source.VersionList(ctx, 1, "")
	if err != nil {
		return err
	}
	if versions.Version < reached {
		return errRestored
	}
	if m.place.doubted {
		if count, known := m.countAt(ctx, reached); known && int64(count) != m.store.Len() {
			return errRestored
		}
	}
	return nil
}

// apply gives a watch's events to the store.
func (m *Mirror) apply(stream Stream, repeats overlap) error {
	overdue := time.AfterFunc(repeatPatience, m.requests.askForList)
	defer overdue.Stop()
	for checking := true; ; {
		if checking && repeats.awaited.doc == "" {
			overdue.Stop()
			m.store.SetUnconfirmed(false)
			checking = false
		}
		eventType, doc, err := stream.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return watchError{err}
		}
		event, object := watchEvent{eventType, doc}, doc.Summary()
		news, err := repeats.take(event, object)
		if err != nil {
			return err
		}
		if !news {
			continue
		}
		m.place.advance(event, object)
		switch eventType {
		case watch.Bookmark:
			m.store.Advance(object.Version())
		case watch.Deleted:
			m.store.Delete(doc)
		default:
			m.store.Put(doc)
		}
		if m.store.Bytes() > m.maxBytes {
			return ErrTooLarge
		}
	}
}
