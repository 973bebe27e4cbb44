// Package strain_test puts crdbus under strain, on default settings: a slow API server, pauses,
// restarts, rollouts and keys that misbehave. It checks that nothing is cancelled, lost or done again.
package strain_test

import (
	"fmt"
	"os"
	"testing"

	"github.com/crdbus/crdbus/integration/testbed"
)

func TestMain(m *testing.M) {
	settings := os.Getenv(operatorVariable)
	if settings == "" {
		testbed.Main(m)
		return
	}
	if err := runOperatorProcess(settings); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
