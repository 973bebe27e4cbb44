package history

import (
	"fmt"
	"strings"
)

// The kinds of the workload.
const (
	Group     = "faults.example.com"
	Namespace = "default"

	KindWidget = "Widget"
	// KindGadget is installed and removed by the traffic.
	KindGadget = "Gadget"
	// KindPhantom is never installed.
	KindPhantom = "Phantom"
	KindChild   = "ConfigMap"
	// KindChore has objects whose reconciles take long, and start again as soon as they end.
	KindChore = "Chore"
	// KindTicket has objects that are created and deleted. They have no finalizer, and no name is used twice.
	KindTicket = "Ticket"
	// KindRelic has only untouched objects, so its watch gets no events.
	KindRelic = "Relic"
	// KindBundle is the parent kind of the hook controllers.
	KindBundle = "Bundle"

	// SecretName holds the planted value under SecretKey, and under "value" what the traffic edits.
	SecretName = "planted"
	SecretKey  = "password"
)

// The controllers of the workload.
const (
	// Widgets keeps each widget's status, child and gadget.
	Widgets = "widgets"
	// Gadgets keeps each gadget's status.
	Gadgets = "gadgets"
	// Observer only reads widgets, so no write of its own makes up for a lost wake-up.
	Observer = "observer"
	// Gated is an observer that has a predicate and requires gadgets.
	Gated = "gated"
	// Alarm sits out resyncs and sets a timer, so only that timer keeps it running.
	Alarm = "alarm"
	// Stranded waits for phantoms.
	Stranded = "stranded"
	// Chores has the long reconciles.
	Chores = "chores"
	// Tickets only reads tickets. RoutedTickets does so behind a predicate, so workers route its events.
	Tickets       = "tickets"
	RoutedTickets = "routed-tickets"
	// Relics only reads relics.
	Relics = "relics"
	// Composite is a hook controller that keeps each bundle's status and child. Decorator is one that
	// keeps an annotation.
	Composite = "composite"
	Decorator = "decorator"
)

// DecoratedAnnotation is where Decorator copies a bundle's value.
const DecoratedAnnotation = Group + "/value"

// UntouchedCount is how many tickets, relics and bundles are created before the first round and
// never changed. Only a new build has a reason to reconcile them.
const UntouchedCount = 10

const untouchedPrefix = "untouched-"

// UntouchedName names one of the untouched objects of a kind.
func UntouchedName(i int) string { return fmt.Sprint(untouchedPrefix, i) }

// IsUntouched reports whether a name is that of an untouched object, or of its child.
func IsUntouched(name string) bool { return strings.HasPrefix(name, untouchedPrefix) }

// Watchers is how many replicas the watcher has.
const Watchers = 2

// Concurrency is how many keys of a controller each worker runs at once.
const Concurrency = 4

// The widgets that the traffic leaves alone.
const (
	// FailingKey's reconcile fails or panics, quoting the Secret.
	FailingKey = "failing"
	// HangingKey's reconcile goes on writing until its context ends, and a little longer.
	HangingKey = "hanging"
	AlarmKey   = "alarm"
	// BystanderKey is edited once all else is at rest.
	BystanderKey = "bystander"
)

// Checkpoint is the state of things after a round, with the faults healed and the traffic stopped.
type Checkpoint struct {
	// HealedAt is when the round's last fault ended.
	HealedAt Time `json:"healedAt"`

	Widgets     []Widget `json:"widgets"`
	SecretValue string   `json:"secretValue"`
	// Gadgets is nil while the kind is not installed.
	Gadgets map[string]Gadget `json:"gadgets"`
	// Deferred has the value of each wrapped gadget.
	Deferred map[string]string `json:"deferred"`
	Bundles  []Bundle          `json:"bundles"`
	// Tickets has the names of those that exist.
	Tickets []string `json:"tickets"`
	// Release is the one that every operator runs.
	Release Release `json:"release"`

	// Waits is what crdbus says of a controller, a controller/key, or deferred/name.
	Waits map[string]Wait `json:"waits"`
	// Held has the attempts of each controller/key in the stream of held keys.
	Held    map[string]int `json:"held"`
	Streams []string       `json:"streams"`

	Processes []Process       `json:"processes"`
	Searches  map[Place]Found `json:"searches"`
}

// Widget is a widget and what belongs to it.
type Widget struct {
	Name     string `json:"name"`
	Deleting bool   `json:"deleting,omitempty"`
	Spec     Spec   `json:"spec"`
	Status   Status `json:"status"`

	Children []Object `json:"children"`
}

// Spec is what the traffic asks of a widget.
type Spec struct {
	Value string `json:"value"`
	// WorkMillis is how long a change takes to reconcile.
	WorkMillis int64 `json:"workMillis"`
	HasGadget  bool  `json:"hasGadget"`
	UsesSecret bool  `json:"usesSecret"`
}

// Status is what the last reconcile acted on.
type Status struct {
	Value       string `json:"value"`
	SecretValue string `json:"secretValue"`
}

// Gadget has the values in a gadget's spec and status.
type Gadget struct {
	Spec   string `json:"spec"`
	Status string `json:"status"`
}

// Bundle has the value in a bundle's spec, and the copies of it that the hooks ask for.
type Bundle struct {
	Name       string `json:"name"`
	Deleting   bool   `json:"deleting,omitempty"`
	Spec       string `json:"spec"`
	Status     string `json:"status"`
	Annotation string `json:"annotation"`
	Child      string `json:"child"`
}

// Wait is a state with its reason.
type Wait struct {
	State    string `json:"state"`
	Reason   string `json:"reason,omitempty"`
	Attempts int    `json:"attempts,omitempty"`
}

// Process is a sample of one replica.
type Process struct {
	Name       string `json:"name"`
	PID        int    `json:"pid"`
	Leading    bool   `json:"leading,omitempty"`
	Goroutines int    `json:"goroutines"`
	// HeapGoal is the size that starts the next collection, which follows the live heap.
	HeapGoal int `json:"heapGoal"`
}

// Place is somewhere that the Secret's value must never be.
type Place string

// The places that are searched.
const (
	BusTraffic Place = "bus traffic"
	BusStore   Place = "bus store"
	Logs       Place = "logs"
	Traces     Place = "traces"
	Statuses   Place = "status"
)

// Found is the result of searching a place.
type Found struct {
	Bytes int64 `json:"bytes"`
	// Leak is the text around the first match.
	Leak string `json:"leak,omitempty"`
}
