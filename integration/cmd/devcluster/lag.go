//go:build !race

package main

import (
	"errors"
	"io/fs"
	"net"
	"os"
	"os/signal"
	"strings"
	"sync"
	"syscall"

	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3rpc"
	"google.golang.org/grpc"
)

// secondSocket is where a second API server finds etcd.
const secondSocket = "etcd-second.sock"

// serveSecond serves etcd on a further socket, whose watches stand still from SIGUSR1 until SIGUSR2.
// The API server on it then goes on reading and writing etcd, while its caches fall behind.
func serveSecond(s settings, etcd *etcdserver.EtcdServer) (stop func(), err error) {
	path := s.path(secondSocket)
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	l := &lag{}
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGUSR1, syscall.SIGUSR2)
	go l.follow(signals)

	server := v3rpc.Server(etcd, nil, nil, grpc.ChainStreamInterceptor(l.intercept))
	go func() { _ = server.Serve(listener) }() // It returns when the server is stopped.
	return server.Stop, nil
}

// lag holds back the messages of etcd's watches. Its lock is held for as long as they must wait.
type lag struct{ held sync.RWMutex }

func (l *lag) follow(signals <-chan os.Signal) {
	holding := false
	for received := range signals {
		switch {
		case received == syscall.SIGUSR1 && !holding:
			l.held.Lock()
			holding = true
		case received == syscall.SIGUSR2 && holding:
			l.held.Unlock()
			holding = false
		}
	}
}

func (l *lag) wait() {
	l.held.RLock()
	defer l.held.RUnlock()
}

func (l *lag) intercept(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, next grpc.StreamHandler) error {
	if strings.HasSuffix(info.FullMethod, "/Watch") {
		stream = laggingStream{stream, l}
	}
	return next(server, stream)
}

type laggingStream struct {
	grpc.ServerStream
	lag *lag
}

func (s laggingStream) SendMsg(message any) error {
	s.lag.wait()
	return s.ServerStream.SendMsg(message)
}
