package protocol

import "time"

// Role is what a kind is to a controller.
type Role string

// The roles of a kind. Two are learned from reconciles: Touched is a kind that one found missing, and
// Follows a kind that one passed to WakeOn. The others are declared.
const (
	For      Role = "For"
	Owns     Role = "Owns"
	Watches  Role = "Watches"
	Requires Role = "Requires"
	Reads    Role = "Reads"
	Touched  Role = "Touched"
	Follows  Role = "Follows"
)

// Gates reports whether keys are held while a kind in this role is missing.
func (r Role) Gates() bool { return r == For || r == Requires }

// Source is one declared kind.
type Source struct {
	Role Role `json:"role"`
	Ref  Ref  `json:"ref"`
	// RoutedByWorker says that a worker turns the kind's events into keys, because that takes Go code or the
	// objects' bodies. Otherwise the source is plain, and the dispatcher does so itself.
	RoutedByWorker bool `json:"routed,omitempty"`
}

// Claim is a controller's share of its kind: the objects with one of Values at Path.
type Claim struct {
	Path   string   `json:"path"`
	Values []string `json:"values"`
}

// Claimed says by which value a controller came to have a key. Once the object has another value, or
// is gone, this is all that tells which of the controller's builds should clean up after it.
type Claimed struct {
	Path  string `json:"path,omitempty"`
	Value string `json:"value,omitempty"`
	// Kept says that the key is the controller's even if no build claims the value, as when the object
	// still carries the controller's finalizer.
	Kept bool `json:"kept,omitempty"`
}

// Controller is what one build declares of a controller.
type Controller struct {
	Name string `json:"name"`
	// Digest differs between any two builds or declarations.
	Digest string `json:"digest"`
	// DeclaredAt is when the worker declared the controller, by its own clock. Builds are ordered by
	// their earliest, so that every dispatcher agrees on which is the newest.
	DeclaredAt time.Time `json:"declaredAt,omitzero"`
	// Sources starts with the For kind.
	Sources []Source `json:"sources"`
	Claim   *Claim   `json:"claim,omitempty"`
	// Finalizers are those that the controller says it uses. The dispatcher learns more from reports.
	Finalizers []string `json:"finalizers,omitempty"`
	// Namespaces is empty if the controller works in all.
	Namespaces []string `json:"namespaces,omitempty"`
	// Singleton names a group of controllers that run in only one worker at a time, all in the same.
	Singleton string `json:"singleton,omitempty"`
	// Concurrency bounds the keys that run at once in each worker, and Limit, unless zero, in all together.
	Concurrency int `json:"concurrency"`
	Limit       int `json:"limit,omitempty"`
	// Lease is the least time for which a worker keeps a key after its last heartbeat.
	Lease      time.Duration `json:"lease"`
	MinBackoff time.Duration `json:"minBackoff"`
	MaxBackoff time.Duration `json:"maxBackoff"`
	// ResyncEvery, unless zero, is the longest time between two resyncs.
	ResyncEvery time.Duration `json:"resyncEvery,omitempty"`
	// TimerCapsBackoff has the worker fill in Report.BackoffCap.
	TimerCapsBackoff bool `json:"timerCapsBackoff,omitempty"`
}

// Valid reports whether a dispatcher can run the controller.
func (c *Controller) Valid() bool {
	return c.Name != "" && len(c.Sources) > 0 && c.Sources[0].Role == For &&
		c.Concurrency > 0 && c.Lease > 0 && c.MinBackoff > 0 && c.MaxBackoff >= c.MinBackoff
}
