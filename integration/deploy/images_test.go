//go:build deploy

// Package deploy checks the image, the compose files and the chart. It needs Docker on Linux, and
// pulls nothing. Run it with "make test-deploy".
package deploy

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
)

// prefix starts the name of all that this run makes in Docker.
var prefix = testbed.Unique("crdbus-test")

var (
	root string
	// crdbus is the static executable, which is also the one in the image.
	crdbus string

	// goImage stands in for Go's. Its "go build" copies what the host has compiled.
	goImage     = prefix + "-go"
	crdbusImage = prefix + "-crdbus"
	tracesImage = prefix + "-traces"
)

const goStandIn = `#!/bin/sh
set -eu
[ "$1" = build ] || exit 0
for package; do :; done
[ "$2" = -o ] && [ "$CGO_ENABLED" = 0 ] && [ -f "$package/main.go" ]
cp "/prebuilt/${package##*/}" "$3"
`

func TestMain(m *testing.M) {
	code := 1
	err := testbed.Run(context.Background(), func(t testbed.T) {
		buildImages(t)
		code = m.Run()
	})
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		code = 1
	}
	os.Exit(code)
}

func buildImages(t testbed.T) {
	var err error
	root, err = process.Root()
	testbed.Must(t, err)
	crdbus, err = process.Build("crdbus-static", "env", "CGO_ENABLED=0", "scripts/go-build", ".", "build", "-o", "bin/crdbus-static", "-ldflags=-s -w", "./cmd/crdbus")
	testbed.Must(t, err)
	cluster, err := devcluster.Binary()
	testbed.Must(t, err)

	programs := map[string]string{
		"prebuilt/crdbus":     crdbus,
		"prebuilt/devcluster": cluster,
		"prebuilt/setup":      testbed.Build(t, "deploy/compose/setup"),
		"prebuilt/profiles":   testbed.Build(t, "workers/examples/profiles"),
		"prebuilt/tracesink":  testbed.Build(t, "integration/deploy/tracesink"),
	}
	for _, tool := range []string{"sh", "cp", "mkdir"} {
		programs["bin/"+tool], err = exec.LookPath(tool)
		testbed.Must(t, err)
	}

	// Every stage that is built on the stand-in inherits its label.
	label := "dev.crdbus.test=" + prefix
	t.Cleanup(func() { docker(t, "image", "prune", "--all", "--force", "--filter", "label="+label) })
	load := exec.Command("docker", "import", "--change", "LABEL "+label, "--change", "ENV PATH=/bin", "-", goImage)
	load.Stdin = rootFilesystem(t, programs)
	run(t, load)

	traces := exec.Command("docker", "build", "--tag", tracesImage, "-")
	traces.Stdin = strings.NewReader("FROM " + goImage + "\nENTRYPOINT [\"/prebuilt/tracesink\"]\n")
	run(t, traces)

	docker(t, "build", "--force-rm", "--build-arg", "GO_IMAGE="+goImage, "--build-arg", "DEV_BASE_IMAGE="+goImage,
		"--target", "crdbus", "--tag", crdbusImage, root)
	t.Cleanup(func() { docker(t, "image", "rm", crdbusImage) })
}

var libraryPath = regexp.MustCompile(`(/\S+) \(0x`)

// rootFilesystem archives programs, by their path in the image, with the libraries that they load.
func rootFilesystem(t testbed.T, programs map[string]string) io.Reader {
	files := map[string][]byte{"bin/go": []byte(goStandIn), "etc/ssl/certs/ca-certificates.crt": nil}
	add := func(name, path string) {
		content, err := os.ReadFile(path)
		testbed.Must(t, err)
		files[name] = content
	}
	for name, path := range programs {
		add(name, path)
		libraries, _ := exec.Command("ldd", path).Output() // fails for a static program
		for _, match := range libraryPath.FindAllStringSubmatch(string(libraries), -1) {
			add(match[1][1:], match[1])
		}
	}
	var buffer bytes.Buffer
	archive, dirs := tar.NewWriter(&buffer), map[string]bool{".": true}
	for name, content := range files {
		for dir := filepath.Dir(name); !dirs[dir]; dir = filepath.Dir(dir) {
			dirs[dir] = true
			testbed.Must(t, archive.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: dir, Mode: 0o755}))
		}
		testbed.Must(t, archive.WriteHeader(&tar.Header{Name: name, Mode: 0o755, Size: int64(len(content))}))
		_, err := archive.Write(content)
		testbed.Must(t, err)
	}
	testbed.Must(t, archive.Close())
	return &buffer
}

// try returns a command's standard output.
func try(cmd *exec.Cmd) (string, error) {
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	cmd.Dir = cmp.Or(cmd.Dir, root)
	output, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s\n%s", cmd, err, process.Tail(string(output)), process.Tail(stderr.String()))
	}
	return strings.TrimSpace(string(output)), err
}

func run(t testbed.T, cmd *exec.Cmd) string {
	t.Helper()
	output, err := try(cmd)
	testbed.Must(t, err)
	return output
}

func docker(t testbed.T, args ...string) string {
	t.Helper()
	return run(t, exec.Command("docker", args...))
}

func inspect(t testbed.T, object, template string) string {
	t.Helper()
	return docker(t, "inspect", "--format", template, object)
}

func containerLog(container string) string {
	output, _ := exec.Command("docker", "logs", container).CombinedOutput() // its complaint is worth showing too
	return string(output)
}

func TestTheImageRunsAloneAndUnprivileged(t *testing.T) {
	if user := inspect(t, crdbusImage, "{{.Config.User}}"); user != "65532:65532" {
		t.Errorf("the image's user is %q", user)
	}
	version := docker(t, "run", "--rm", "--read-only", "--cap-drop=ALL", "--network=none", crdbusImage, "version")
	if !strings.HasPrefix(version, "crdbus ") {
		t.Errorf("crdbus version printed %q", version)
	}
}
