package strain_test

import (
	"fmt"
	"net/url"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/dispatcher"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/watcher"
	"github.com/crdbus/crdbus/workers"
)

// splittableBus is a NATS cluster of three nodes, whose first can be cut off from the others.
type splittableBus struct {
	nodes [3]*testbed.NATS
	// routes has the proxies to and from the first node.
	routes []*testbed.TCPProxy
}

// newFixtureOnSplittableBus gives a fixture whose roles connect to the second node.
func newFixtureOnSplittableBus(t *testing.T) (*fixture, *splittableBus) {
	t.Helper()
	t.Parallel()
	b := &splittableBus{}
	var ports [len(b.nodes)]int
	for i := range ports {
		ports[i] = testbed.FreePort(t)
	}
	for from := range b.nodes {
		var routes []*url.URL
		for to, port := range ports {
			address := fmt.Sprint("127.0.0.1:", port)
			if (from == 0) != (to == 0) {
				proxy := testbed.NewTCPProxy(t, address)
				b.routes, address = append(b.routes, proxy), proxy.Address
			}
			routes = append(routes, &url.URL{Scheme: "nats", Host: address})
		}
		b.nodes[from] = testbed.NewNATS(t, func(options *server.Options) {
			options.ServerName, options.Routes = fmt.Sprint("node", from), routes
			// A node that learned another's own address would go round the proxies.
			options.Cluster = server.ClusterOpts{Name: "split", Host: "127.0.0.1", Port: ports[from], Advertise: testbed.FreeAddress(t), NoAdvertise: true}
		})
	}
	for _, node := range b.nodes {
		testbed.Eventually(t, func() error {
			if !node.Server().JetStreamIsCurrent() || node.Server().NumRemotes() < len(b.nodes)-1 {
				return fmt.Errorf("%s has not joined the cluster", node.Server().Name())
			}
			return nil
		})
	}
	cluster := testbed.Shared(t)
	return newFixtureOn(t, cluster, testbed.NewPipelineOn(t, cluster, b.nodes[1]), 0), b
}

// startOn runs a role that connects to the first of some nodes, and knows of the rest.
func (f *fixture) startOn(role string, nodes ...*testbed.NATS) {
	f.t.Helper()
	var urls []string
	for _, node := range nodes {
		urls = append(urls, node.URL)
	}
	natsURL, inOrder := strings.Join(urls, ","), []nats.Option{nats.DontRandomize()}
	var runner testbed.Runner
	var err error
	switch role {
	case "watcher":
		options := f.WatcherOptions()
		options.NATSURL, options.NATSOptions = natsURL, inOrder
		runner, err = watcher.New(options)
	case "dispatcher":
		options := f.DispatcherOptions()
		options.NATSURL, options.NATSOptions = natsURL, inOrder
		runner, err = dispatcher.New(options)
	default:
		w := f.NewWorker(f.t, func(options *workers.Options) { options.NATSURL, options.NATSOptions = natsURL, inOrder })
		runner, err = w, f.complete(operator{}).declare(w)
	}
	testbed.Must(f.t, err)
	testbed.StartRole(f.t, runner)
}

func TestLeadersOnACutOffNodeAreReplacedOnce(t *testing.T) {
	t.Parallel()
	for name, cutOff := range map[string]func(*testbed.TCPProxy){"routes close": (*testbed.TCPProxy).Cut, "routes go silent": (*testbed.TCPProxy).Freeze} {
		t.Run(name, func(t *testing.T) {
			f, b := newFixtureOnSplittableBus(t)
			f.runOperator(operator{})
			before := map[string]string{}
			for _, role := range electedRoles {
				f.startOn(role, b.nodes[0])
				before[role] = f.awaitProbedLeader(role)
			}
			f.awaitDone(f.edit("before", doWrite))
			for _, role := range electedRoles {
				f.startStandby(role)
			}

			for _, route := range b.routes {
				cutOff(route)
			}
			f.awaitDone(f.edit("during", doWrite))
			for _, role := range electedRoles {
				f.awaitSuccessor(role, before[role])
			}
			sameLeaders := f.sameLeaders()
			testbed.Consistently(t, 3*quietPeriod, sameLeaders)

			for _, route := range b.routes {
				route.Restore(t)
			}
			f.awaitDone(f.edit("after", doWrite))
			testbed.Must(t, sameLeaders())
		})
	}
}

func TestStandbysOnACutOffNodeReplaceNobody(t *testing.T) {
	f, b := newFixtureOnSplittableBus(t)
	f.Start(t)
	f.runOperator(operator{})
	f.awaitDone(f.edit("before", doWrite))
	sameLeaders := f.sameLeaders()
	for _, role := range electedRoles {
		f.startOn(role, b.nodes[0])
	}
	for _, route := range b.routes {
		route.Cut()
	}
	testbed.Consistently(t, 4*quietPeriod, sameLeaders)
	f.awaitDone(f.edit("during", doWrite))
}

func TestARoleThatIsAloneOnACutOffNodeMovesToAnother(t *testing.T) {
	t.Parallel()
	roles := append([]string{"worker"}, electedRoles...)
	for _, alone := range roles {
		t.Run(alone, func(t *testing.T) {
			f, b := newFixtureOnSplittableBus(t)
			for _, role := range roles {
				if role == alone {
					f.startOn(role, b.nodes[:]...)
				} else {
					f.startOn(role, b.nodes[1])
				}
			}
			f.awaitDone(f.edit("before", doWrite))
			sameLeaders := f.sameLeaders()
			for _, route := range b.routes {
				route.Cut()
			}
			f.awaitDone(f.edit("during", doWrite))
			testbed.Must(t, sameLeaders())
		})
	}
}

func TestTheDeathOfTheLeadersNodeChangesNoLeader(t *testing.T) {
	f, b := newFixtureOnSplittableBus(t)
	f.runOperator(operator{})
	for _, role := range electedRoles {
		f.startOn(role, b.nodes[:]...)
		f.awaitProbedLeader(role)
	}
	f.awaitDone(f.edit("before", doWrite))
	for _, role := range electedRoles {
		f.startStandby(role)
	}
	sameLeaders := f.sameLeaders()
	b.nodes[0].Stop()
	f.awaitDone(f.edit("after", doWrite))
	testbed.Consistently(t, 2*quietPeriod, sameLeaders)
}
