package observe_test

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"k8s.io/client-go/rest"

	"github.com/crdbus/crdbus/integration/testbed"
)

func TestEachRoleIsReadyAloneAndWaitsOutOutages(t *testing.T) {
	t.Parallel()
	for _, role := range []string{"watcher", "dispatcher", "worker"} {
		t.Run(role, func(t *testing.T) {
			t.Parallel()
			cluster := installed(t)
			proxy := testbed.NewAPIProxy(t, cluster.Access)
			p := testbed.NewPipeline(t, cluster).As(proxy.Access)
			p.NATS.Stop()
			proxy.Cut()
			address := testbed.FreeAddress(t)
			child := p.Spawn(t, testbed.Crdbus(t), role, "--http-listen", address)
			awaitHTTP(t, address, "/healthz", http.StatusOK)
			awaitHTTP(t, address, "/readyz", http.StatusServiceUnavailable, "NATS")

			p.NATS.Start(t)
			awaitHTTP(t, address, "/readyz", http.StatusServiceUnavailable, "refused")
			proxy.Restore(t)
			awaitHTTP(t, address, "/readyz", http.StatusOK)
			awaitHTTP(t, address, "/metrics", http.StatusOK, "go_goroutines")
			testbed.Must(t, child.Terminate(t.Context()))
		})
	}
}

func TestSIGTERMExitsZeroWhileWaitingForTheCluster(t *testing.T) {
	t.Parallel()
	cluster := testbed.Shared(t)
	proxy := testbed.NewAPIProxy(t, cluster.Access)
	proxy.Cut()
	p := testbed.NewPipeline(t, cluster).As(proxy.Access)
	p.NATS.Stop()
	for _, command := range []string{"watcher", "dispatcher", "worker", "run"} {
		address := testbed.FreeAddress(t)
		child := p.Spawn(t, testbed.Crdbus(t), command, "--http-listen", address)
		awaitHTTP(t, address, "/readyz", http.StatusServiceUnavailable)
		if err := child.Terminate(t.Context()); err != nil {
			t.Errorf("%s: %v", command, err)
		}
	}
}

func TestBadInputFailsAtOnceWithTheRemedy(t *testing.T) {
	t.Parallel()
	cluster := installed(t)
	p := testbed.NewPipeline(t, cluster)
	changed := func(change func(*rest.Config)) string {
		config := rest.CopyConfig(cluster.Config)
		change(config)
		return testbed.NewAccess(t, config).Kubeconfig
	}
	badToken := changed(func(c *rest.Config) { c.BearerToken = "wrong" })
	noAuthority := changed(func(c *rest.Config) { c.CAData, c.CAFile = nil, "" })
	empty := filepath.Join(t.TempDir(), "empty")
	testbed.Must(t, os.WriteFile(empty, nil, 0o600))
	noJetStream := testbed.NewNATS(t, func(o *server.Options) { o.JetStream = false })

	for line, remedy := range map[string]string{
		"watcher --kubeconfig " + empty + ".missing":      "check --kubeconfig",
		"dispatcher --kubeconfig " + empty:                "no cluster is configured",
		"worker --context nowhere":                        "nowhere",
		"watcher --kubeconfig " + badToken:                "credentials",
		"run --kubeconfig " + badToken:                    "credentials",
		"worker --kubeconfig " + noAuthority:              "certificate-authority",
		"dispatcher --nats-url " + noJetStream.URL:        "--jetstream",
		"dispatcher --http-listen " + p.NATS.Address:      "choose a free HOST:PORT",
		"dispatcher --system-namespace Not_A_Name":        "RFC 1123",
		"dispatcher --stream-replicas 9":                  "use 1 to 5",
		"watcher --max-kind-bytes 0":                      "positive size",
		"run --nats-listen " + testbed.FreeAddress(t):     "NATS_USER and NATS_PASSWORD",
		"run --store-dir " + filepath.Join(empty, "file"): "not a directory",
		"status --log-format xml":                         "use text or json",
		"status -o xml":                                   "text, json, yaml",
		"status nobody":                                   `no controller "nobody"`,
		"why pods":                                        "KIND/NAME",
		"why pods/a":                                      "no dispatcher answers",
		"events pods":                                     "start `crdbus watcher`",
	} {
		mustFail(t, p.Env(), strings.Fields(line), remedy)
	}
	mustFail(t, kubeconfigOnly(cluster.Access, p.Namespace), []string{"watcher"}, "NATS_URL")
	mustFail(t, kubeconfigOnly(cluster.Access, p.Namespace), []string{"events"}, "--nats-url", "--nats-listen")
}

func TestRunOffersItsBusOnlyWithCredentials(t *testing.T) {
	t.Parallel()
	cluster := installed(t)
	namespace, address, store := cluster.Namespace(t), testbed.FreeAddress(t), t.TempDir()
	env := kubeconfigOnly(cluster.Access, namespace)
	// A NATS_CA that is meant for some other server must not cut the roles off from the embedded one.
	authority := filepath.Join(t.TempDir(), "ca.crt")
	testbed.Must(t, os.WriteFile(authority, cluster.Config.CAData, 0o600))
	credentials := []string{"NATS_USER=me", "NATS_PASSWORD=s3cret", "NATS_CA=" + authority}
	child := testbed.Spawn(t, testbed.Command(testbed.Crdbus(t), append(credentials, env...),
		"run", "--store-dir", store, "--nats-listen", address))
	testbed.AwaitStatus(t, cluster.Access, namespace, func(report testbed.StatusReport) bool { return report.Buses[0].State == "Up" })

	mustPrint(t, env, []string{"why", "cm", "absent", "--nats-url", "nats://me:s3cret@" + address}, "configmaps  default/absent", "does not exist")
	mustFail(t, env, []string{"why", "cm/absent", "--nats-url", address}, "refused the credentials")
	mustFail(t, env, []string{"run", "--store-dir", store}, "in use by another process")
	testbed.Must(t, child.Terminate(t.Context()))
	mustPrint(t, env, []string{"status"}, "crdbus is down")
}
