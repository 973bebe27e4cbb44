package process

import (
	"fmt"
	"math/rand/v2"
	"net"
	"runtime"
	"sync"
	"syscall"
)

// reservations keeps open a UDP socket on each port that has been given out. That does not stop a TCP
// server, and tells the tests of other processes that the port is taken.
var reservations sync.Map

// FreePort returns an unused loopback port that it has returned in no living process. The port lies below
// the ephemeral range, so no outgoing connection takes it while its server is down for a restart.
func FreePort() (int, error) {
	var err error
	for range 1000 {
		port := 12000 + rand.IntN(20000)
		address := fmt.Sprintf("127.0.0.1:%d", port)
		var reservation net.PacketConn
		if reservation, err = net.ListenPacket("udp", address); err != nil {
			continue
		}
		reservations.Store(port, reservation)
		if err = CheckFree(address); err == nil {
			return port, nil
		}
	}
	return 0, fmt.Errorf("find a free port: %w", err)
}

// CheckFree fails unless a server can listen on address. A port stays taken after its listener has closed if a
// child process is starting at that moment, since the child has a copy of every socket until it runs its program.
func CheckFree(address string) error {
	// No child may copy this listener either. On other systems package net takes the lock itself, and could deadlock.
	if runtime.GOOS == "linux" {
		syscall.ForkLock.RLock()
		defer syscall.ForkLock.RUnlock()
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	return listener.Close()
}
