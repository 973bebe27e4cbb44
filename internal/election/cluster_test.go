package election

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
)

var (
	leaseName  = types.NamespacedName{Namespace: "system", Name: "under-test"}
	errNetwork = errors.New("connection reset")

	leaseDuration = DefaultDurations.LeaseDuration
	retryPeriod   = DefaultDurations.RetryPeriod
	validity      = DefaultDurations.validity()
)

// cluster runs candidates. It fails the test if an epoch does not grow, or if a term is valid after a
// later one's PreviousEnds.
type cluster struct {
	t       *testing.T
	server  server
	network network

	mu    sync.Mutex
	terms []*Term
}

func inBubble(t *testing.T, test func(*testing.T, *cluster)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { test(t, &cluster{t: t}) })
}

type candidate struct {
	*Election
	client *client
	// port is nil for a candidate that has no bus.
	port *port
	// stop ends Run and returns its error.
	stop func() error
}

func untilCancelled(ctx context.Context, _ *Term) error {
	<-ctx.Done()
	return ctx.Err()
}

// stand starts a candidate that has no bus.
func (c *cluster) stand(identity string, f faults, lead func(context.Context, *Term) error) candidate {
	return c.start(identity, f, Options{}, lead)
}

// join starts a candidate on the bus. As a leader, it keeps the workers that it reaches in the roster.
func (c *cluster) join(identity string, f faults, w wiring, configure ...func(*Options)) candidate {
	port := c.network.connect(identity, w)
	options := Options{Join: func(string) (protocol.Candidate, error) { return port, nil }}
	for _, change := range configure {
		change(&options)
	}
	joined := c.start(identity, f, options, func(ctx context.Context, term *Term) error {
		for retry.Sleep(ctx, 3*time.Second) {
			var roster []string
			for _, worker := range port.workers() {
				roster = append(roster, string(protocol.Encode(protocol.RosterEntry{Worker: worker})))
			}
			term.SetRoster(roster)
		}
		return nil
	})
	joined.port = port
	return joined
}

func (c *cluster) start(identity string, f faults, options Options, lead func(context.Context, *Term) error) candidate {
	leases := &client{server: &c.server, faults: f}
	options.Logger = slog.New(slog.DiscardHandler)
	election, err := newElection(&sharedLease{name: leaseName, identity: identity, durations: options.Durations.withDefaults(), leases: leases}, options)
	if err != nil {
		c.t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(c.t.Context())
	result := make(chan error, 1)
	var checks sync.WaitGroup
	go func() {
		result <- election.Run(ctx, func(leading context.Context, term *Term) error {
			checks.Go(c.begin(ctx, term))
			return lead(leading, term)
		})
	}()
	stop := sync.OnceValue(func() error {
		cancel()
		defer checks.Wait()
		return <-result
	})
	c.t.Cleanup(func() { _ = stop() })
	synctest.Wait()
	return candidate{Election: election, client: leases, stop: stop}
}

// kill ends a candidate with no word to anyone.
func (c candidate) kill() {
	c.client.setFaults(faults{requestErr: errNetwork})
	_ = c.stop()
}

func setFaults(f faults, candidates ...candidate) {
	for _, candidate := range candidates {
		candidate.client.setFaults(f)
	}
}

// begin records a term, and returns the check of its predecessors.
func (c *cluster) begin(ctx context.Context, term *Term) (check func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, other := range c.terms {
		// The reply to a claim may come after a later term has begun, so the order is that of the claims.
		if other.Epoch == term.Epoch || other.start.Before(term.start) && other.Epoch > term.Epoch {
			c.t.Errorf("epoch %d was claimed after epoch %d", term.Epoch, other.Epoch)
		}
	}
	c.terms = append(c.terms, term)
	return func() {
		for wait := time.Until(term.PreviousEnds); retry.Sleep(ctx, wait) && !term.ended(); wait = time.Second {
			c.mu.Lock()
			for _, other := range c.terms {
				if other.Epoch < term.Epoch && other.Valid() {
					c.t.Errorf("epoch %d is valid after the PreviousEnds of epoch %d", other.Epoch, term.Epoch)
				}
			}
			c.mu.Unlock()
		}
	}
}

func (c *cluster) countTerms() int {
	synctest.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.terms)
}

// wantTerms checks how many terms have begun, and returns the last.
func (c *cluster) wantTerms(want int) *Term {
	c.t.Helper()
	if got := c.countTerms(); got != want {
		c.t.Fatalf("%d terms have begun, want %d", got, want)
	}
	if want == 0 {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.terms[want-1]
}

// staysCalm checks that term stays valid, that no other begins, and that the candidates stay ready.
func (c *cluster) staysCalm(length time.Duration, term *Term, candidates ...candidate) {
	c.t.Helper()
	terms := c.countTerms()
	for began := time.Now(); time.Since(began) < length; time.Sleep(checkInterval) {
		c.wantTerms(terms)
		if !term.Valid() {
			c.t.Fatalf("the term is not valid after %v", time.Since(began))
		}
		for _, candidate := range candidates {
			if err := candidate.Ready(c.t.Context()); err != nil {
				c.t.Fatalf("not ready after %v: %v", time.Since(began), err)
			}
		}
	}
}

func (c *cluster) put(lease *coordinationv1.Lease) {
	c.t.Helper()
	if _, err := c.server.put(lease); err != nil {
		c.t.Fatal(err)
	}
}
