//go:build deploy

package deploy

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
)

// project is one run of the compose files, on ports and in a directory of its own.
type project struct {
	t       *testing.T
	name    string
	command []string
	env     []string
	hostDir string
	traces  string
}

func composeUp(t *testing.T, env []string, files ...string) *project {
	p := &project{t: t, name: testbed.Unique(prefix), command: []string{"docker", "compose"}, hostDir: t.TempDir()}
	if exec.Command("docker", "compose", "version").Run() != nil {
		p.command = []string{"docker-compose"}
	}
	p.command = append(p.command, "--project-name", p.name)
	for _, file := range files {
		p.command = append(p.command, "--file", file)
	}
	tracesPort := strconv.Itoa(testbed.FreePort(t))
	p.traces = "http://127.0.0.1:" + tracesPort
	p.env = append(slices.Clone(env), "CRDBUS_GO_IMAGE="+goImage, "CRDBUS_DEV_BASE_IMAGE="+goImage, "CRDBUS_TRACES_IMAGE="+tracesImage,
		"CRDBUS_HOST_DIR="+p.hostDir, "CRDBUS_TRACES_PORT="+tracesPort, "COMPOSE_HTTP_TIMEOUT=300")
	for _, name := range []string{"API", "NATS", "OTLP"} {
		p.env = append(p.env, fmt.Sprintf("CRDBUS_%s_PORT=%d", name, testbed.FreePort(t)))
	}

	t.Cleanup(func() {
		if t.Failed() {
			for _, container := range p.containers("") {
				t.Logf("log of %s:\n%s", container, process.Tail(containerLog(container)))
			}
		}
		p.compose("down", "--volumes", "--rmi", "local", "--timeout", "1")
	})
	p.compose("up", "--detach")
	return p
}

func (p *project) compose(args ...string) {
	p.t.Helper()
	run(p.t, testbed.Command(p.command[0], p.env, slices.Concat(p.command[1:], args)...))
}

// containers names a service's containers, or with "" all of the project's.
func (p *project) containers(service string) []string {
	args := []string{"ps", "--all", "--format", "{{.Names}}", "--filter", "label=com.docker.compose.project=" + p.name}
	if service != "" {
		args = append(args, "--filter", "label=com.docker.compose.service="+service)
	}
	return strings.Fields(docker(p.t, args...))
}

func (p *project) awaitHealthy(services ...string) {
	p.t.Helper()
	for _, service := range services {
		for _, container := range p.containers(service) {
			testbed.Eventually(p.t, func() error {
				if health := inspect(p.t, container, "{{.State.Health.Status}}"); health != "healthy" {
					return fmt.Errorf("%s is %s", container, health)
				}
				return nil
			})
		}
	}
}

// host reads a variable as a developer would, through a shell.
func (p *project) host(variable string) string {
	return run(p.t, testbed.Command("sh", nil, "-c", `. "$0/env" && printenv "$1"`, p.hostDir, variable))
}

func (p *project) story() story { return story{testbed.Connect(p.t, p.host("KUBECONFIG")), p.t} }

func (p *project) playOwnWorker(s story) {
	s.playOwnWorker(testbed.NewCRD("Widget"), p.host("NATS_URL"), certificate(p.host("NATS_CA"), p.host("NATS_CERT"), p.host("NATS_KEY")))
}

var hookWorkers = regexp.MustCompile(`(?m)^crdbus_workers\{controller="CompositeController/profiles/namespaces"\} (\d+)$`)

// awaitWorkers waits until the dispatcher counts that many workers for the hook example.
func (p *project) awaitWorkers(want int) {
	p.t.Helper()
	address := inspect(p.t, p.containers("dispatcher")[0], "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}")
	testbed.Eventually(p.t, func() error {
		metrics, err := get("http://" + address + ":8080/metrics")
		if match := hookWorkers.FindStringSubmatch(metrics); err == nil && (match == nil || match[1] != strconv.Itoa(want)) {
			err = fmt.Errorf("want %d workers, and the dispatcher says %q", want, match)
		}
		return err
	})
}

// awaitTrace waits for one trace that holds the reconcile of a profile and has passed every role.
func (p *project) awaitTrace(profile string) {
	p.t.Helper()
	testbed.Eventually(p.t, func() error {
		body, err := get(p.traces + "/spans")
		if err != nil {
			return err
		}
		var spans []struct {
			Trace, Name string
			Attributes  map[string]string
		}
		testbed.Must(p.t, json.Unmarshal([]byte(body), &spans))
		passed := map[[2]string]bool{}
		for _, span := range spans {
			passed[[2]string{span.Trace, span.Attributes["service.name"]}] = true
		}
		for _, span := range spans {
			if strings.HasPrefix(span.Name, "reconcile ") && strings.HasSuffix(span.Attributes["crdbus.key"], profile) &&
				passed[[2]string{span.Trace, "crdbus-watcher"}] && passed[[2]string{span.Trace, "crdbus-dispatcher"}] {
				return nil
			}
		}
		return fmt.Errorf("none of %d spans joins the reconcile of %s to the watcher and the dispatcher", len(spans), profile)
	})
}

func TestCompose(t *testing.T) {
	p := composeUp(t, nil, "docker-compose.yaml")
	p.awaitHealthy("cluster", "nats", "watcher", "dispatcher", "worker")
	for _, container := range p.containers("") {
		for _, address := range strings.Fields(inspect(t, container, "{{range .HostConfig.PortBindings}}{{range .}}[{{.HostIp}}] {{end}}{{end}}")) {
			if address != "[127.0.0.1]" {
				t.Errorf("%s publishes a port on %s", container, address)
			}
		}
	}
	s := p.story()

	t.Log("a profile waits for its CRD")
	profile := s.holdProfile()
	s.Install(t, podDefaults)
	s.awaitEquipped(profile)

	t.Log("a change is traced through every role")
	p.awaitTrace(s.newProfile())

	t.Log("a worker runs on the host")
	p.playOwnWorker(s)

	t.Log("the workers scale to three")
	p.compose("up", "--detach", "--no-deps", "--no-recreate", "--scale", "worker=3", "worker")
	p.awaitWorkers(3)
	workers := p.containers("worker")

	t.Log("one is killed")
	docker(t, "kill", workers[0])
	s.checkWorking()
	p.awaitWorkers(2)

	t.Log("another is cut off, and returns to work alone")
	network := p.name + "_default"
	docker(t, "network", "disconnect", network, workers[1])
	s.checkWorking()
	p.awaitWorkers(1)
	docker(t, "network", "connect", network, workers[1])
	p.awaitWorkers(2)
	docker(t, "stop", workers[2])
	s.checkWorking()

	t.Log("the dispatcher is killed, and does what came meanwhile")
	dispatcher := p.containers("dispatcher")[0]
	docker(t, "kill", dispatcher)
	profile = s.newProfile()
	docker(t, "start", dispatcher)
	s.awaitEquipped(profile)

	for _, container := range p.containers("") {
		if restarts := inspect(t, container, "{{.RestartCount}}"); restarts != "0" {
			t.Errorf("%s restarted %s times", container, restarts)
		}
	}
}

func TestComposeOnAnotherCluster(t *testing.T) {
	cluster := testbed.NewCluster(t, devcluster.Options{})
	p := composeUp(t, []string{"CRDBUS_KUBECONFIG=" + cluster.Kubeconfig}, "docker-compose.yaml", "docker-compose.own-cluster.yaml")
	if started := p.containers("cluster"); len(started) > 0 {
		t.Errorf("the dev cluster was started: %v", started)
	}
	s := p.story()
	if s.Config.Host != cluster.Config.Host {
		t.Fatalf("the host's kubeconfig names %s, not %s", s.Config.Host, cluster.Config.Host)
	}
	p.playOwnWorker(s)
	p.awaitHealthy("watcher", "dispatcher", "worker")
}
