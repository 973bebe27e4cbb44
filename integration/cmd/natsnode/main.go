// Natsnode is the NATS server that benchmarks and fault runs start as a child: a stock server that
// can lose its disk.
//
//	natsnode CONFIG
//
// SIGTERM is a lame-duck shutdown. After SIGUSR1 every write to a file fails, as on a full disk.
package main

import (
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/nats-io/nats-server/v2/server"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: natsnode CONFIG")
	}
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGUSR1)
	options, err := server.ProcessConfigFile(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	// A file cannot ask for less than 30 s.
	options.LameDuckGracePeriod, options.LameDuckDuration = 500*time.Millisecond, time.Second
	options.NoSigs, options.Logtime = true, true
	node, err := server.NewServer(options)
	if err != nil {
		log.Fatal(err)
	}
	node.ConfigureLogger()
	node.Start()
	for <-signals == syscall.SIGUSR1 {
		if err := syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{}); err != nil {
			log.Fatal(err)
		}
	}
	node.LameDuckShutdown()
}
