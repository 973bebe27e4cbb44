// Package inspect answers a person's questions: what waits and why, what is happening to one
// object, and what passes on the feed. It guarantees:
//
//   - What a dispatcher left behind is never shown as current.
//   - Every wait comes with its remedy.
//   - Text from the cluster reaches a terminal with no control characters.
package inspect

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"

	"github.com/crdbus/crdbus/internal/controllerstatus"
	"github.com/crdbus/crdbus/internal/election"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	// requestTimeout has room for a whole report from an API server that takes seconds for each request.
	requestTimeout = 40 * time.Second
	// startPatience is how long to wait for a new leader's first report.
	startPatience = 4 * time.Second
)

// Report is the output of `crdbus status`.
type Report struct {
	Buses       []Bus        `json:"buses"`
	Controllers []Controller `json:"controllers"`
}

// BusState says how far a bus's controllers can be believed.
type BusState string

// The states of a bus.
const (
	BusUp         BusState = "Up"
	BusNoWatcher  BusState = "NoWatcher"
	BusStarting   BusState = "Starting"
	BusUnreported BusState = "Unreported"
	BusDown       BusState = "Down"
	BusUnverified BusState = "Unverified"
)

// Bus is one installation of crdbus, or one standalone operator.
type Bus struct {
	Lease   string   `json:"lease"`
	State   BusState `json:"state"`
	Message string   `json:"message,omitempty"`
}

// controllerUnknown is the state of a controller whose report may be out of date.
const controllerUnknown protocol.ControllerState = "Unknown"

// Controller is one controller. Its Status is nil unless its bus is up, so that nothing out of date is shown.
type Controller struct {
	controllerstatus.Spec
	State protocol.ControllerState `json:"state"`
	*controllerstatus.Status
	Remedies  []Remedy   `json:"remedies,omitempty"`
	Leftovers *Leftovers `json:"leftovers,omitempty"`
}

// Cluster reads crdbus's state with a kubeconfig alone.
type Cluster struct {
	config  *rest.Config
	dynamic dynamic.Interface
	leases  coordinationclient.LeasesGetter
}

// NewCluster makes no request.
func NewCluster(config *rest.Config) (*Cluster, error) {
	client, err := dynamic.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	leases, err := coordinationclient.NewForConfig(config)
	return &Cluster{config, client, leases}, err
}

// Query selects what a Report covers.
type Query struct {
	// Namespace is crdbus's own. With OnlyNamespace, buses in others are left out.
	Namespace     string
	OnlyNamespace bool
	// Names selects controllers; empty means all.
	Names []string
}

func (q Query) ownLease() string { return q.Namespace + "/" + election.DispatcherLease }

// Status describes the controllers, and the buses that they run on.
func (c *Cluster) Status(ctx context.Context, query Query) (Report, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	objects, err := c.Controllers(ctx, query)
	if err != nil {
		return Report{}, err
	}
	buses := c.buses(ctx, query, objects)
	// Read again: a new leader may have caught up while its Lease was being checked.
	if objects, err = c.Controllers(ctx, query); err != nil {
		return Report{}, err
	}

	report := Report{Buses: []Bus{}, Controllers: []Controller{}}
	for _, lease := range slices.Sorted(maps.Keys(buses)) {
		report.Buses = append(report.Buses, *buses[lease])
	}
	for _, object := range objects {
		b := buses[object.Spec.Lease]
		if b == nil {
			continue // its bus has only just appeared
		}
		controller := Controller{Spec: object.Spec, State: controllerUnknown}
		if b.State == BusUp || b.State == BusNoWatcher {
			controller.State, controller.Status, controller.Remedies = object.Status.State, &object.Status, remedies(object.Status)
			controller.Leftovers = c.leftovers(ctx, object.Status)
		}
		report.Controllers = append(report.Controllers, controller)
	}
	return report, nil
}

// buses checks the Lease of each object's bus, and crdbus's own.
func (c *Cluster) buses(ctx context.Context, query Query, objects []*controllerstatus.Object) map[string]*Bus {
	buses := map[string]*Bus{}
	for _, object := range objects {
		buses[object.Spec.Lease] = &Bus{Lease: object.Spec.Lease}
	}
	own := &Bus{Lease: query.ownLease()}
	if buses[own.Lease] == nil && len(query.Names) == 0 {
		buses[own.Lease] = own
	}
	var checks sync.WaitGroup
	for _, b := range buses {
		checks.Go(func() { b.State, b.Message = c.check(ctx, b.Lease) })
	}
	checks.Wait()
	// Where only standalone operators run, crdbus's own bus is not expected to.
	if len(buses) > 1 && (own.Message == neverRan || own.State == BusUnverified) {
		delete(buses, own.Lease)
	}
	return buses
}

// StatusOrFault is Status for a watcher, to whom a failed request is one more state.
func (c *Cluster) StatusOrFault(ctx context.Context, query Query) Report {
	report, err := c.Status(ctx, query)
	if err != nil {
		return Report{Buses: []Bus{{query.ownLease(), BusUnverified, err.Error()}}, Controllers: []Controller{}}
	}
	return report
}

// Controllers returns the objects that a query selects, by bus and name, whether or not they are current.
func (c *Cluster) Controllers(ctx context.Context, query Query) ([]*controllerstatus.Object, error) {
	objects, err := controllerstatus.List(ctx, c.dynamic)
	if apierrors.IsNotFound(err) {
		return nil, fmt.Errorf("crdbus is not installed in the cluster at %s: run `crdbus install`", c.config.Host)
	}
	if err != nil {
		return nil, fmt.Errorf("list the controllers: %w", err)
	}
	objects = slices.DeleteFunc(objects, func(object *controllerstatus.Object) bool {
		return (query.OnlyNamespace && leaseName(object.Spec.Lease).Namespace != query.Namespace) ||
			(len(query.Names) > 0 && !slices.Contains(query.Names, object.Spec.Name))
	})
	for _, name := range query.Names {
		if !slices.ContainsFunc(objects, func(object *controllerstatus.Object) bool { return object.Spec.Name == name }) {
			return nil, fmt.Errorf("there is no controller %q; `crdbus status` lists them", name)
		}
	}
	slices.SortFunc(objects, func(a, b *controllerstatus.Object) int {
		return cmp.Or(strings.Compare(a.Spec.Lease, b.Spec.Lease), strings.Compare(a.Spec.Name, b.Spec.Name))
	})
	return objects, nil
}

const neverRan = "crdbus is down: no dispatcher has taken this Lease; start `crdbus run` or `crdbus dispatcher`"

func (c *Cluster) check(ctx context.Context, lease string) (BusState, string) {
	var leadership election.Leadership
	giveUp := time.Now().Add(startPatience)
	err := wait.PollUntilContextCancel(ctx, 200*time.Millisecond, true, func(ctx context.Context) (_ bool, err error) {
		leadership, err = election.Inspect(ctx, c.leases, leaseName(lease))
		return !leadership.Alive || leadership.Note != "" || time.Now().After(giveUp), err
	})
	switch {
	case err != nil:
		return BusUnverified, "cannot tell whether crdbus is up: " + err.Error()
	case leadership.RenewedAt.IsZero():
		return BusDown, neverRan
	case !leadership.Alive:
		return BusDown, describeVacancy(leadership)
	case leadership.NoBus:
		return BusDown, "crdbus is down: the dispatcher cannot reach NATS; check that NATS runs, and the network between them"
	case leadership.Note == controllerstatus.NoteCurrent:
		return BusUp, ""
	case leadership.Note == controllerstatus.NoteNoWatcher:
		return BusNoWatcher, "the watcher is down, so changes go unnoticed; " + startWatcher
	case leadership.Note == "":
		return BusStarting, "a dispatcher has just taken over; ask again in a moment"
	}
	return BusUnreported, "the dispatcher is at work, but cannot write status: " + leadership.Note
}

func describeVacancy(leadership election.Leadership) string {
	message := "crdbus is down: no dispatcher has led since " + leadership.RenewedAt.UTC().Format(time.RFC3339)
	if time.Now().Before(leadership.RunsOutAt) {
		message += "; a standby that cannot tell whether the last is dead waits for its Lease to run out, at " + leadership.RunsOutAt.UTC().Format(time.RFC3339)
	}
	return message + "; check that one runs, and that it reaches NATS and the API server"
}

func leaseName(lease string) types.NamespacedName {
	namespace, name, _ := strings.Cut(lease, "/")
	return types.NamespacedName{Namespace: namespace, Name: name}
}
