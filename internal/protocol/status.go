package protocol

import (
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// KeyState is what a key is waiting for.
type KeyState string

// The states of a key.
const (
	KeyIdle      KeyState = "Idle"
	KeyGated     KeyState = "Gated" // Its controller requires a missing kind.
	KeyQueued    KeyState = "Queued"
	KeyRunning   KeyState = "Running"
	KeyRetrying  KeyState = "Retrying"
	KeyParked    KeyState = "Parked" // Its last reconcile touched a missing kind.
	KeyTimed     KeyState = "Timed"
	KeyFailed    KeyState = "Failed" // Its last reconcile ended with a terminal error.
	KeyUnclaimed KeyState = "Unclaimed"
)

// KeyRecord describes one key of one controller, in HELD and in answers.
type KeyRecord struct {
	Controller string   `json:"controller"`
	Key        Key      `json:"key"`
	State      KeyState `json:"state"`
	// WaitsFor lists the missing kinds of a gated key; Missing those that a reconcile touched.
	WaitsFor   []Ref         `json:"waitsFor,omitempty"`
	Missing    []Ref         `json:"missing,omitempty"`
	RetryAt    time.Time     `json:"retryAt,omitzero"`
	TimerAt    time.Time     `json:"timerAt,omitzero"`
	BackoffCap time.Duration `json:"backoffCap,omitempty"`
	Attempts   int           `json:"attempts,omitempty"`
	// Deaths counts the key's runs in a row during which the worker died.
	Deaths     int       `json:"deaths,omitempty"`
	Error      string    `json:"error,omitempty"`
	UID        types.UID `json:"uid,omitempty"`
	Generation int64     `json:"generation,omitempty"`
	Gone       bool      `json:"gone,omitempty"`
	Claimed    Claimed   `json:"claimed,omitzero"`
	Since      time.Time `json:"since,omitzero"`
	// Interests are those of the key's last run. Only HELD has them.
	Interests []Interest `json:"interests,omitempty"`
	Worker    string     `json:"worker,omitempty"`
	Trace     string     `json:"traceparent,omitempty"`
	// These say of a running key when it started, that its reconcile goes on although its context has
	// ended, and that its worker's heartbeats are missing.
	StartedAt    time.Time `json:"startedAt,omitzero"`
	Hung         bool      `json:"hung,omitempty"`
	WorkerSilent bool      `json:"workerSilent,omitempty"`
}

// ControllerState says whether a controller gets work.
type ControllerState string

// The states of a controller.
const (
	ControllerRunning  ControllerState = "Running"
	ControllerWaiting  ControllerState = "Waiting"
	ControllerNoWorker ControllerState = "NoWorker"
	ControllerRefused  ControllerState = "Refused"
	ControllerStopped  ControllerState = "Stopped" // every worker has a problem that stops it
)

// KeyCounts counts a controller's keys by state.
type KeyCounts struct {
	Gated     int `json:"gated"`
	Parked    int `json:"parked"`
	Queued    int `json:"queued"`
	Running   int `json:"running"`
	Retrying  int `json:"retrying"`
	Failed    int `json:"failed"`
	Timed     int `json:"timed"`
	Unclaimed int `json:"unclaimed"`
}

// KindStatus is a kind as one controller uses it.
type KindStatus struct {
	Role Role `json:"role"`
	Kind
}

// ControllerStatus is the dispatcher's view of one controller.
type ControllerStatus struct {
	Name  string          `json:"name"`
	State ControllerState `json:"state"`
	// Message says why the controller is refused, or why its routing fails.
	Message string       `json:"message,omitempty"`
	Workers int          `json:"workers"`
	Keys    KeyCounts    `json:"keys"`
	Kinds   []KindStatus `json:"kinds"`
	Claim   *Claim       `json:"claim,omitempty"`
	// UnclaimedValues and Failures are samples.
	UnclaimedValues []string    `json:"unclaimedValues,omitempty"`
	Failures        []KeyRecord `json:"failures,omitempty"`
	Finalizers      []string    `json:"finalizers,omitempty"`
	Problems        []Problem   `json:"problems,omitempty"`
}

// Status is the dispatcher's view of every controller.
type Status struct {
	Epoch uint64 `json:"epoch"`
	// Settled is false while a new leader is still learning of its controllers.
	Settled     bool               `json:"settled"`
	WatcherUp   bool               `json:"watcherUp"`
	Controllers []ControllerStatus `json:"controllers"`
}

// Explain asks what every controller of a kind is doing with one object.
type Explain struct {
	Group    string `json:"group"`
	Resource string `json:"resource"`
	Key      Key    `json:"key"`
}

// Explanation answers an Explain.
type Explanation struct {
	Keys []KeyRecord `json:"keys"`
}
