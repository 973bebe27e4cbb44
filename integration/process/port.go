package process

import (
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
)

var givenPorts sync.Map

// FreePort returns an unused loopback port that it has not returned before. The port lies below
// the ephemeral range, so no outgoing connection takes it while its server is down for a restart.
func FreePort() (int, error) {
	var err error
	for range 1000 {
		port := 12000 + rand.IntN(20000)
		if _, given := givenPorts.LoadOrStore(port, true); given {
			continue
		}
		var listener net.Listener
		if listener, err = net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", port)); err == nil {
			return port, listener.Close()
		}
	}
	return 0, fmt.Errorf("find a free port: %w", err)
}
