package run

import (
	"context"
	"log/slog"
	"sync"

	"github.com/go-logr/logr"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/telemetry"
)

// onlyLogger has a value for logr's context key and for no other. That is how to recognise the key, which is private.
var onlyLogger = logr.NewContextWithSlogLogger(context.Background(), slog.Default())

// logContext is a context with a reconcile's logger in it. The logger is made when it is first asked
// for, since that formats its attributes, and most reconciles log nothing.
type logContext struct {
	context.Context
	base *slog.Logger
	key  protocol.Key

	once sync.Once
	log  *slog.Logger
}

func (c *logContext) logger() *slog.Logger {
	c.once.Do(func() {
		c.log = c.base.With("namespace", c.key.Namespace, "name", c.key.Name)
		if telemetry.Tracing() {
			c.log = telemetry.WithTraceIDs(c.log, c.Context)
		}
	})
	return c.log
}

func (c *logContext) Value(key any) any {
	if onlyLogger.Value(key) != nil {
		return c.logger()
	}
	return c.Context.Value(key)
}
