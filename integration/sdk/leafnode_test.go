package sdk

import (
	"context"
	"fmt"
	"net/url"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/bus"
)

// behindLeafNode returns a pipeline for roles that connect to a leaf node with no JetStream, and
// the same one for roles that connect to its hub.
func behindLeafNode(t *testing.T, domain string) (leaf, hub *testbed.Pipeline) {
	port := testbed.FreePort(t)
	// Without this on both sides, NATS keeps JetStream's requests from crossing a leaf connection.
	var sharedJetStream map[string]string
	if domain == "" {
		sharedJetStream = map[string]string{server.DEFAULT_GLOBAL_ACCOUNT: ""}
	}
	hub = testbed.NewPipelineOn(t, testbed.Shared(t), testbed.NewNATS(t, func(o *server.Options) {
		o.JetStreamDomain, o.JsAccDefaultDomain = domain, sharedJetStream
		o.LeafNode = server.LeafNodeOpts{Host: "127.0.0.1", Port: port}
	}))
	node := testbed.NewNATS(t, func(o *server.Options) {
		o.JetStream, o.JsAccDefaultDomain = false, sharedJetStream
		o.LeafNode.Remotes = []*server.RemoteLeafOpts{{URLs: []*url.URL{{Scheme: "nats", Host: fmt.Sprint("127.0.0.1:", port)}}}}
	})
	testbed.Eventually(t, func() error { return same(1, node.Server().NumLeafNodes()) })
	leaf = hub.As(hub.Access)
	leaf.NATS, leaf.NATSURL = node, node.URL
	return leaf, hub
}

func reconcilesThrough(t *testing.T, p *testbed.Pipeline) {
	cluster, widgets := testbed.Shared(t), testbed.NewCRD("Widget")
	w, read := p.NewWorker(t), &testbed.Log{}
	testbed.Must(t, w.Controller("widgets").For(widgets.Empty()).Complete(
		reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
			widget := widgets.Empty()
			err := w.Client().Get(ctx, request.NamespacedName, widget)
			fmt.Fprint(read, widget.GetName())
			return reconcile.Result{}, err
		})))
	p.RunWorker(t, w)
	cluster.Install(t, widgets)
	cluster.Apply(t, widgets.Object(p.Namespace, "first", nil))
	testbed.Eventually(t, func() error { return same(true, strings.Contains(read.String(), "first")) })
}

func TestWorkerRunsOnALeafNodeThatCannotReachJetStream(t *testing.T) {
	t.Parallel()
	leaf, hub := behindLeafNode(t, "hub")
	hub.Start(t)
	reconcilesThrough(t, leaf)
}

func TestEveryRoleRunsOnALeafNodeWhoseHubHasJetStream(t *testing.T) {
	t.Parallel()
	leaf, _ := behindLeafNode(t, "")
	js, err := jetstream.New(leaf.NATS.Connect(t))
	testbed.Must(t, err)
	testbed.Eventually(t, func() error { // the hub's subscriptions reach the leaf just after it connects
		_, err := js.AccountInfo(t.Context())
		return err
	})
	leaf.Start(t)
	reconcilesThrough(t, leaf)
	testbed.Eventually(t, func() error {
		_, err := js.Stream(t.Context(), bus.StreamHeld)
		return err
	})
}
