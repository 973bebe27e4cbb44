//go:build !race

package main

import (
	"errors"
	"net/url"

	"go.etcd.io/etcd/server/v3/embed"
)

// startEtcd serves on a socket in the cluster's directory: etcd checks no credentials, so it gets
// no port.
func startEtcd(s settings) (etcd *embed.Etcd, endpoint string, err error) {
	socket := url.URL{Scheme: "unix", Path: s.path("etcd.sock")}

	config := embed.NewConfig()
	config.Dir = s.path("etcd")
	config.ListenClientUrls = []url.URL{socket}
	config.ListenPeerUrls = nil
	config.EnableGRPCGateway = false
	config.LogLevel = "error"
	config.UnsafeNoFsync = true // survives the death of the process, though not of the machine
	config.TickMs, config.ElectionMs = 20, 200
	config.QuotaBackendBytes = 8 << 30

	if etcd, err = embed.StartEtcd(config); err != nil {
		return nil, "", err
	}
	select {
	case <-etcd.Server.ReadyNotify():
		return etcd, socket.String(), nil
	case <-etcd.Server.StopNotify():
		etcd.Close()
		return nil, "", errors.New("it stopped before it was ready")
	}
}
