package testbed

import (
	"encoding/json"
	"fmt"

	"github.com/crdbus/crdbus/internal/controllerstatus"
	"github.com/crdbus/crdbus/internal/protocol"
)

// StatusReport is what `crdbus status -o json` prints, as a user's program would read it.
type StatusReport struct {
	Buses []struct {
		Lease, State, Message string
	}
	Controllers []ReportedController
}

// ReportedController is one controller of a StatusReport. Status is nil unless its bus is up.
type ReportedController struct {
	controllerstatus.Spec
	State protocol.ControllerState `json:"state"`
	*controllerstatus.Status
	Remedies  []Remedy
	Leftovers *struct {
		Finalizer string
		Objects   []protocol.Key
	}
}

// Remedy says what would end one of a controller's waits.
type Remedy struct{ Resource, Reason, Action string }

// Explanation is what `crdbus why -o json` prints.
type Explanation struct {
	Controllers []struct {
		protocol.KeyRecord
		ControllerState      protocol.ControllerState
		WaitingFor, Problems []json.RawMessage
	}
}

// AwaitStatus runs `crdbus status` until its report of the buses in namespace satisfies condition.
func AwaitStatus(t T, access Access, namespace string, condition func(StatusReport) bool) (report StatusReport) {
	t.Helper()
	crdbus := CrdbusCLI(t, access)
	Eventually(t, func() error {
		stdout, stderr, err := crdbus.Run("status", "--system-namespace", namespace, "-o", "json")
		if err != nil {
			return fmt.Errorf("%w: %s", err, stderr)
		}
		report = StatusReport{}
		if err := json.Unmarshal([]byte(stdout), &report); err != nil || condition(report) {
			return err
		}
		return fmt.Errorf("the status is still %s", stdout)
	})
	return report
}
