package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"path/filepath"
	"strings"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/kube"
)

// stage is a cluster with crdbus running on it, each role as a process of its own.
type stage struct {
	testbed.T
	cluster  *testbed.Cluster
	pipeline *testbed.Pipeline
	out      io.Writer
	actors   []actor
}

type actor struct {
	name string
	*process.Process
}

func newStage(t testbed.T, out io.Writer, apiServerFlags ...string) *stage {
	s := &stage{T: t, out: out}
	s.scene("Building crdbus")
	crdbus := testbed.Crdbus(t)

	s.scene("Starting etcd, kube-apiserver and NATS on loopback")
	s.cluster = testbed.NewCluster(t, devcluster.Options{APIServerFlags: apiServerFlags})
	bus := testbed.NewNATS(t, func(o *server.Options) { o.Username, o.Password = "dev", rand.Text() })
	s.pipeline = testbed.NewPipelineOn(t, s.cluster, bus)
	s.pipeline.Namespace = kube.DefaultNamespace

	s.scene("Starting crdbus")
	testbed.Must(t, s.pipeline.Spawn(t, crdbus, "install").Wait(t.Context()))
	for _, role := range []string{"watcher", "dispatcher", "worker"} {
		s.spawn("crdbus "+role, crdbus, role)
	}
	return s
}

func (s *stage) scene(title string) { fmt.Fprintf(s.out, "\n== %s\n", title) }

func (s *stage) say(format string, args ...any) { fmt.Fprintf(s.out, "   "+format+"\n", args...) }

// spawn starts a process that must live until the end, and then exit 0.
func (s *stage) spawn(name, executable string, args ...string) actor {
	a := actor{name, s.pipeline.Spawn(s, executable, args...)}
	s.actors = append(s.actors, a)
	s.say("%s is process %d", name, a.PID())
	return a
}

func (s *stage) play() {
	for _, story := range stories {
		story(s)
	}

	s.scene("Shutting down")
	ctx, cancel := context.WithTimeout(s.Context(), testbed.Patience)
	defer cancel()
	for i := len(s.actors) - 1; i >= 0; i-- {
		a := s.actors[i]
		s.checkAlive(a)
		if err := a.Terminate(ctx); err != nil {
			s.Fatalf("%s on SIGTERM: %v", a.name, err)
		}
	}
	s.say("all %d processes ran from start to end with no restart, and exited 0 on SIGTERM", len(s.actors))
}

func (s *stage) checkAlive(a actor) {
	if a.Exited() {
		s.Fatalf("%s exited: %v", a.name, a.Wait(s.Context()))
	}
}

func (s *stage) stay() {
	s.scene("Ready. In another terminal, for kubectl, crdbus or a worker:")
	fmt.Fprintln(s.out)
	for _, variable := range s.pipeline.Env() {
		name, value, _ := strings.Cut(variable, "=")
		fmt.Fprintf(s.out, "export %s='%s'\n", name, value)
	}
	fmt.Fprintln(s.out)
	s.say("try: %s status", testbed.Crdbus(s))
	s.say("try: go run ./workers/examples/gateway")
	s.say("the API server logs to %s", filepath.Join(s.cluster.Server.Dir, "log"))
	s.say("Ctrl-C stops everything and deletes the cluster")
	for {
		select {
		case <-s.Context().Done():
			return
		case <-time.After(time.Second):
			for _, a := range s.actors {
				s.checkAlive(a)
			}
		}
	}
}
