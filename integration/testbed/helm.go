package testbed

import (
	"sync"

	"github.com/crdbus/crdbus/integration/process"
)

var helmBinary = sync.OnceValues(func() (string, error) {
	return process.Build("helm", "scripts/go-build", "integration", "build", "-o", "../bin/helm", "helm.sh/helm/v4/cmd/helm")
})

// Helm returns the executable of the real Helm client, built into bin/ without the race detector.
func Helm(t T) string {
	t.Helper()
	executable, err := helmBinary()
	Must(t, err)
	return executable
}

// HelmEnv keeps Helm away from the user's own configuration, cache and plugins.
func HelmEnv(t T) []string {
	home := t.TempDir()
	return []string{"HELM_CACHE_HOME=" + home, "HELM_CONFIG_HOME=" + home, "HELM_DATA_HOME=" + home, "KUBECACHEDIR=" + home}
}
