package inspect

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/crdbus/crdbus/internal/bus"
)

const busTimeout = 5 * time.Second

// Route says how to reach a bus.
type Route struct {
	// URL defaults to NATS_URL. With neither, a port is forwarded to the chart's bus in Namespace.
	URL       string
	Namespace string
	// Role is the bus role to connect as.
	Role   string
	Logger *slog.Logger
}

// Named reports whether the caller said where the bus is.
func (r Route) Named() bool { return r.URL != "" || os.Getenv("NATS_URL") != "" }

// Session is a connection to a bus, together with the cluster if there is a kubeconfig.
type Session struct {
	conn    *bus.Conn
	cluster *Cluster
}

// WithBus connects, and calls use. Cluster may be nil if the route is named.
func WithBus(ctx context.Context, cluster *Cluster, route Route, use func(context.Context, *Session) error) error {
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	options := bus.Options{URL: route.URL, Role: route.Role, Logger: route.Logger}
	if !route.Named() {
		var err error
		if options.URL, options.NATS, err = cluster.forwardToBus(ctx, route.Namespace, end); err != nil {
			return fmt.Errorf("this command needs the bus, and the cluster offers no way to it: %w\n"+
				"Pass --nats-url or set NATS_URL, with credentials in the URL or in NATS_USER and NATS_PASSWORD. "+
				"`crdbus run` offers its bus only with --nats-listen", err)
		}
	}
	conn, err := bus.Connect(options)
	if err != nil {
		return err
	}
	defer conn.Close()
	connecting, cancel := context.WithTimeout(ctx, busTimeout)
	defer cancel()
	if err = conn.Verify(connecting); errors.Is(err, context.DeadlineExceeded) {
		return errors.New("NATS does not answer: check --nats-url or NATS_URL, and the NATS_* credentials")
	} else if err == nil {
		err = use(ctx, &Session{conn, cluster})
	}
	if cause := context.Cause(ctx); errors.Is(cause, errForwardEnded) {
		return cause
	}
	return err
}

// ask puts a request to the leading dispatcher.
func ask[Reply, Request any](ctx context.Context, s *Session, subject string, request Request) (Reply, error) {
	reply, err := bus.Request[Reply](ctx, s.conn, subject, request, busTimeout)
	if err != nil {
		err = fmt.Errorf("no dispatcher answers on the bus; see `crdbus status` (%w)", err)
	}
	return reply, err
}
