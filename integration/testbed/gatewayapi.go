package testbed

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"sigs.k8s.io/yaml"

	"github.com/crdbus/crdbus/integration/process"
)

// GatewayAPI returns the CRDs of the Gateway API's standard channel, by kind, from the release that
// go.mod requires.
func GatewayAPI(t T) map[string]CRD {
	t.Helper()
	root, err := process.Root()
	Must(t, err)
	download := exec.CommandContext(t.Context(), "go", "-C", root, "mod", "download", "-json", "sigs.k8s.io/gateway-api")
	download.Stderr = os.Stderr
	description, err := download.Output()
	Must(t, err)
	var module struct{ Dir string }
	Must(t, json.Unmarshal(description, &module))
	files, err := filepath.Glob(filepath.Join(module.Dir, "config", "crd", "standard", "*.yaml"))
	Must(t, err)

	crds := map[string]CRD{}
	for _, file := range files {
		manifest, err := os.ReadFile(file)
		Must(t, err)
		crd := &apiextensionsv1.CustomResourceDefinition{}
		Must(t, yaml.Unmarshal(manifest, crd))
		if crd.Kind == "CustomResourceDefinition" {
			crds[crd.Spec.Names.Kind] = CRD{crd}
		}
	}
	return crds
}
