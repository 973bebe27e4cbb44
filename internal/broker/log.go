package broker

import (
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"
)

// serverLog passes the NATS server's log to slog, and keeps its first fatal error.
type serverLog struct {
	logger  *slog.Logger
	failure atomic.Pointer[error]
}

func (l *serverLog) Tracef(string, ...any)              {}
func (l *serverLog) Debugf(string, ...any)              {}
func (l *serverLog) Noticef(format string, args ...any) { l.log(slog.LevelDebug, format, args) }
func (l *serverLog) Warnf(format string, args ...any)   { l.log(slog.LevelWarn, format, args) }
func (l *serverLog) Errorf(format string, args ...any)  { l.log(slog.LevelError, format, args) }

func (l *serverLog) Fatalf(format string, args ...any) {
	l.failure.CompareAndSwap(nil, new(fmt.Errorf(format, args...)))
	l.log(slog.LevelError, format, args)
}

func (l *serverLog) log(level slog.Level, format string, args []any) {
	l.logger.Log(context.Background(), level, fmt.Sprintf(format, args...))
}

func (l *serverLog) fatal() error {
	if failure := l.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}
