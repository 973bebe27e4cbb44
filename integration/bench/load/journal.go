package load

import "time"

// Edit is the part of a Widget's spec that says what a reconcile of the work Follow does.
type Edit struct {
	// SentAt is in nanoseconds since 1970.
	SentAt int64 `json:"sentAt,omitempty"`
	// Takes is how long the reconcile waits between its List and its write.
	Takes   time.Duration `json:"takes,omitempty"`
	Trouble Trouble       `json:"trouble,omitempty"`
}

// Trouble is a bug that an edit brings out in the reconciler.
type Trouble string

// The troubles.
const (
	// Hangs makes the wait ignore its context.
	Hangs Trouble = "hangs"
	// Kills ends the process.
	Kills Trouble = "kills"
)

// Follow lists the objects of the kind ListedKind, in Spec.Group, that have ListedLabel.
const (
	ListedKind  = "Gadget"
	ListedLabel = "listed"
)

// Outcome is how a reconcile ended.
type Outcome string

// The outcomes.
const (
	// Running is recorded at the start of a reconcile that takes time. A second record follows at its end.
	Running   Outcome = "running"
	Done      Outcome = "done"
	Gone      Outcome = "gone" // The object did not exist.
	Failed    Outcome = "failed"
	Cancelled Outcome = "cancelled"
)

// Run is one line of a journal, in JSON.
type Run struct {
	Name  string
	Build string
	PID   int
	// SentAt is that of the object which the reconcile read.
	SentAt       int64
	Began, Ended time.Time
	Outcome      Outcome
}
