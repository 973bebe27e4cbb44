package system

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
)

// Role is what a replica runs.
type Role string

// The roles. Manager is the operator on controller-runtime, and the others make up crdbus.
const (
	NATS       Role = "NATS"
	Watcher    Role = "watcher"
	Dispatcher Role = "dispatcher"
	Worker     Role = "worker"
	Manager    Role = "manager"
)

// Replica is a place for one process after another.
type Replica struct {
	// Process is the latest.
	*process.Process
	Role Role
	// Address is where it serves HTTP.
	Address string

	node testbed.NATSNode // only for NATS
}

// Ready is the replica's readiness check. A watcher must also hold a number of objects.
func (r *Replica) Ready(ctx context.Context, objects int) error {
	path := "/readyz"
	if r.Role == NATS {
		path = "/healthz"
	}
	if _, err := r.get(ctx, path); err != nil || r.Role != Watcher {
		return err
	}
	held, err := r.Metric(ctx, "crdbus_watcher_objects")
	if err == nil && held < objects {
		err = fmt.Errorf("a watcher holds %d of %d objects", held, objects)
	}
	return err
}

func (r *Replica) leads(ctx context.Context) bool {
	if r.Role == Manager {
		_, err := r.get(ctx, "/leads")
		return err == nil
	}
	leader, _ := r.Metric(ctx, "crdbus_leader")
	return leader == 1
}

// Metric adds up the series of a metric of a watcher or dispatcher. It is zero if there are none.
func (r *Replica) Metric(ctx context.Context, name string) (sum int, err error) {
	text, err := r.get(ctx, "/metrics")
	for line := range strings.Lines(text) {
		if !strings.HasPrefix(line, name+"{") && !strings.HasPrefix(line, name+" ") {
			continue
		}
		fields := strings.Fields(line)
		value, err := strconv.ParseFloat(fields[len(fields)-1], 64)
		if err != nil {
			return 0, err
		}
		sum += int(value)
	}
	return sum, err
}

func (r *Replica) get(ctx context.Context, path string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	return testbed.Fetch(ctx, "http://"+r.Address+path)
}
