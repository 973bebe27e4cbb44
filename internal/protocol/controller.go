package protocol

import (
	"fmt"
	"slices"
	"time"
)

// Role is what a kind is to a controller.
type Role string

// The roles of a kind. Touched and Follows are learned from reconciles; the others are declared.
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
	// Routed says that Go code in a worker turns the kind's events into keys.
	Routed bool `json:"routed,omitempty"`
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

// Wants reports whether an object belongs to the claimant, or still carries one of the claimant's
// own finalizers.
func (c *Claim) Wants(value string, finalizers, own []string) bool {
	return slices.Contains(c.Values, value) ||
		slices.ContainsFunc(finalizers, func(f string) bool { return slices.Contains(own, f) })
}

// Controller is what one build declares of a controller.
type Controller struct {
	Name string `json:"name"`
	// Digest differs between any two builds or declarations.
	Digest string `json:"digest"`
	// Sources starts with the For kind.
	Sources     []Source      `json:"sources"`
	Claim       *Claim        `json:"claim,omitempty"`
	Finalizers  []string      `json:"finalizers,omitempty"`
	Namespaces  []string      `json:"namespaces,omitempty"`
	Singleton   string        `json:"singleton,omitempty"`
	Concurrency int           `json:"concurrency"`
	Limit       int           `json:"limit,omitempty"`
	Lease       time.Duration `json:"lease"`
	MinBackoff  time.Duration `json:"minBackoff"`
	MaxBackoff  time.Duration `json:"maxBackoff"`
	ResyncEvery time.Duration `json:"resyncEvery,omitempty"`
	// TimerCapsBackoff has the worker fill in Report.BackoffCap.
	TimerCapsBackoff bool `json:"timerCapsBackoff,omitempty"`
}

// Valid reports whether a dispatcher can run the controller.
func (c *Controller) Valid() bool {
	return c.Name != "" && len(c.Sources) > 0 && c.Sources[0].Role == For &&
		c.Concurrency > 0 && c.Lease > 0 && c.MinBackoff > 0 && c.MaxBackoff >= c.MinBackoff
}

// Covers reports whether an object in namespace is in scope. Cluster-scoped objects always are.
func (c *Controller) Covers(namespace string) bool {
	return namespace == "" || len(c.Namespaces) == 0 || slices.Contains(c.Namespaces, namespace)
}

// Overlap says why the claims of two controllers on a kind cannot both stand, or returns "".
func (c *Controller) Overlap(other *Controller, kind string) string {
	apart := len(c.Namespaces) > 0 && len(other.Namespaces) > 0 && !slices.ContainsFunc(c.Namespaces, other.Covers)
	if c.Claim == nil || other.Claim == nil || c.Name == other.Name || apart {
		return ""
	}
	if c.Claim.Path != other.Claim.Path {
		return fmt.Sprintf("controller %s claims %s by %s, but controller %s claims it by %s, so one object could match both",
			c.Name, kind, c.Claim.Path, other.Name, other.Claim.Path)
	}
	for _, value := range c.Claim.Values {
		if slices.Contains(other.Claim.Values, value) {
			return fmt.Sprintf("controllers %s and %s both claim %s with %s=%q", c.Name, other.Name, kind, c.Claim.Path, value)
		}
	}
	return ""
}
