package pipeline_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

// These tests spell subjects, streams and fields as the manual does, and not through package bus,
// because outside programs rely on them.

type plainMessage struct {
	V      int    `json:"v"`
	Type   string `json:"type"`
	State  string `json:"state"`
	Object struct {
		Name string `json:"name"`
	} `json:"object"`
	Key struct {
		Name string `json:"name"`
	} `json:"key"`
}

// replay reads what a stream holds under a subject, with a NATS client that knows nothing of crdbus.
func (f *fixture) replay(js jetstream.JetStream, stream, subject string) (messages []plainMessage, err error) {
	consumer, err := js.CreateConsumer(f.t.Context(), stream, jetstream.ConsumerConfig{FilterSubject: subject, AckPolicy: jetstream.AckNonePolicy})
	if err != nil {
		return nil, err
	}
	batch, err := consumer.FetchNoWait(1000)
	if err != nil {
		return nil, err
	}
	for msg := range batch.Messages() {
		var message plainMessage
		if err := json.Unmarshal(msg.Data(), &message); err != nil || message.V != 1 {
			f.t.Fatalf("%s carries %s", msg.Subject(), msg.Data())
		}
		messages = append(messages, message)
	}
	return messages, batch.Error()
}

func (f *fixture) plainClient() jetstream.JetStream {
	js, err := jetstream.New(f.NATS.Connect(f.t))
	testbed.Must(f.t, err)
	return js
}

func (f *fixture) groupToken() string { return strings.ReplaceAll(f.widgets.Spec.Group, ".", "_") }

func TestPlainClientReplaysOneKind(t *testing.T) {
	f := newFixture(t)
	gadgets := testbed.NewCRDIn(f.widgets.Spec.Group, "Gadget")
	f.Start(t)
	js := f.plainClient()
	testbed.Eventually(t, func() error {
		_, err := js.Stream(t.Context(), "CRDBUS_EVENTS")
		return err
	})
	r := f.run(controller{declare: func(b *workers.Builder) { b.Owns(gadgets.Empty()) }})
	f.waitKind("widgets", "widgets", protocol.Absent, protocol.ReasonNotInstalled)
	waitFeed := func(want ...string) {
		t.Helper()
		testbed.Eventually(t, func() error {
			messages, err := f.replay(js, "CRDBUS_EVENTS", "crdbus.events."+f.groupToken()+".*.widgets.*")
			var story []string
			for _, m := range messages {
				if m.State != "Pending" && m.State != "Terminating" { // these may be too brief to be seen
					story = append(story, m.Type+" "+m.State+m.Object.Name)
				}
			}
			if story = slices.Compact(story); err == nil && !slices.Equal(story, want) {
				err = fmt.Errorf("the feed says %q", story)
			}
			return err
		})
	}
	waitFeed("kind Absent")

	f.cluster.Install(t, f.widgets, gadgets)
	f.waitKind("widgets", "widgets", protocol.Established, "")
	f.cluster.Apply(t, gadgets.Object(f.namespace, "another-kind", nil))
	widget := f.applyWidgets("one")
	f.cluster.Patch(t, widget, `{"spec":{"size":2}}`)
	testbed.Must(t, f.cluster.Client.Delete(t.Context(), widget))
	r.waitGone("one")
	f.cluster.Uninstall(t, f.widgets)

	waitFeed("kind Absent", "kind Established", "added one", "modified one", "deleted one", "kind Absent")
}

func TestPlainClientReadsHeldKeysAfterANATSRestart(t *testing.T) {
	f := newFixture(t)
	gadgets := testbed.NewCRD("Gadget")
	f.cluster.Install(t, f.widgets)
	names := numbered(3)
	f.applyWidgets(names...)
	f.StartWatcher(t)
	dispatcher := f.StartDispatcher(t)
	r := f.run(controller{declare: func(b *workers.Builder) { b.Requires(gadgets.Empty()) }})
	waitHeld := func(want []string) {
		t.Helper()
		js := f.plainClient()
		testbed.Eventually(t, func() error {
			messages, err := f.replay(js, "CRDBUS_HELD", "crdbus.held.key.widgets.>")
			var held []string
			for _, m := range messages {
				if held = append(held, m.Key.Name); m.State != "Gated" {
					return fmt.Errorf("%s is %s", m.Key.Name, m.State)
				}
			}
			if slices.Sort(held); err == nil && !slices.Equal(held, want) {
				err = fmt.Errorf("the held keys are %q", held)
			}
			return err
		})
	}
	waitHeld(names)

	// With no dispatcher to write them again, the keys can only come from the server's files.
	dispatcher.Stop()
	f.NATS.Restart(t)
	waitHeld(names)

	f.StartDispatcher(t)
	f.cluster.Install(t, gadgets)
	r.waitNames(names...)
	waitHeld(nil)
}

func TestWorkSubscriptionLastsAsLongAsItsKind(t *testing.T) {
	f := newFixture(t)
	// A CRD whose kind name is taken exists, but is not established until the name is free.
	squatter := testbed.NewCRDIn(f.widgets.Spec.Group, "Squatter")
	squatter.Spec.Names.ShortNames = []string{"widgets"}
	f.cluster.Install(t, squatter)
	f.Start(t)
	r := f.run(controller{})
	subscriptions := func(want int) func() error {
		return func() error {
			all, err := f.NATS.Server().Subsz(&server.SubszOptions{Subscriptions: true, Limit: 10_000})
			testbed.Must(t, err)
			work := slices.DeleteFunc(all.Subs, func(s server.SubDetail) bool { return !strings.HasPrefix(s.Subject, "crdbus.work.") })
			if len(work) != want || (want > 0 && !strings.HasPrefix(work[0].Subject, "crdbus.work."+f.groupToken()+".v1.widgets.")) {
				return fmt.Errorf("the work subscriptions are %+v", work)
			}
			return nil
		}
	}
	f.waitKind("widgets", "widgets", protocol.Absent, protocol.ReasonNotInstalled)
	testbed.Must(t, subscriptions(0)())

	f.cluster.Apply(t, f.widgets.DeepCopy())
	f.waitKind("widgets", "widgets", protocol.Pending, protocol.ReasonNotEstablished)
	testbed.Consistently(t, quietPeriod, subscriptions(0))

	f.cluster.Uninstall(t, squatter)
	f.cluster.Install(t, f.widgets)
	testbed.Eventually(t, subscriptions(1))
	r.waitSaw(f.applyWidgets("one"))

	f.cluster.Uninstall(t, f.widgets)
	testbed.Eventually(t, subscriptions(0))
	r.waitGone("one")
}
