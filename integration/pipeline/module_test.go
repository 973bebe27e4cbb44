package pipeline_test

import (
	"encoding/json"
	"os/exec"
	"strings"
	"testing"

	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
)

func goAtRoot(t *testing.T, args ...string) []byte {
	t.Helper()
	root, err := process.Root()
	testbed.Must(t, err)
	cmd := exec.CommandContext(t.Context(), "go", args...)
	cmd.Dir, cmd.Stderr = root, t.Output()
	output, err := cmd.Output()
	testbed.Must(t, err)
	return output
}

func TestWorkersLinksNeitherServer(t *testing.T) {
	t.Parallel()
	modules := string(goAtRoot(t, "list", "-deps", "-f", "{{with .Module}}{{.Path}}{{end}}", "./workers"))
	wantMention(t, modules, "github.com/nats-io/nats.go\n")
	for _, server := range []string{"github.com/nats-io/nats-server", "k8s.io/kubernetes"} {
		if strings.Contains(modules, server) {
			t.Errorf("a program that imports workers links %s", server)
		}
	}
}

// The linter checks each package's own imports. This checks what they bring with them.
func TestTheRolesLogicLinksNeitherNATSNorPrometheus(t *testing.T) {
	t.Parallel()
	linked := string(goAtRoot(t, "list", "-deps", "./dispatcher/internal/core", "./watcher/internal/...", "./workers/internal/lease"))
	wantMention(t, linked, "dispatcher/internal/queue\n", "watcher/internal/store\n", "internal/leaseholder\n")
	for _, library := range []string{"github.com/nats-io/", "github.com/prometheus/"} {
		if strings.Contains(linked, library) {
			t.Errorf("the roles' logic links %s", library)
		}
	}
}

// "go install" refuses a module that has either.
func TestRootModuleHasNoReplaceOrExclude(t *testing.T) {
	t.Parallel()
	var file struct{ Replace, Exclude []json.RawMessage }
	testbed.Must(t, json.Unmarshal(goAtRoot(t, "mod", "edit", "-json"), &file))
	if len(file.Replace)+len(file.Exclude) > 0 {
		t.Errorf("go.mod has %s %s", file.Replace, file.Exclude)
	}
}
