package hooks

import (
	"fmt"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
)

// match checks that got has the fields of want. In want, null is a field that must be absent, {} a
// map that must be empty, and "*" any value. Lists must be equally long.
func match(path string, got, want any) error {
	switch want := want.(type) {
	case object:
		fields, ok := got.(object)
		if len(want) == 0 && (!ok || len(fields) > 0) {
			break
		}
		for key, value := range want {
			if err := match(path+"."+key, fields[key], value); err != nil {
				return err
			}
		}
		return nil
	case []any:
		elements, _ := got.([]any)
		if len(elements) != len(want) {
			break
		}
		for i := range want {
			if err := match(fmt.Sprintf("%s[%d]", path, i), elements[i], want[i]); err != nil {
				return err
			}
		}
		return nil
	default:
		if encode(got) == encode(want) || want == "*" && got != nil {
			return nil
		}
	}
	return fmt.Errorf("%s is %s, want %s", path, encode(got), encode(want))
}

func TestMatchRejectsWhatDiffers(t *testing.T) {
	f := &fixture{T: t, things: parts}
	got := f.parse(`a: 1, m: {b: 2}, l: [{c: 3}], e: {}`)
	testbed.Must(t, match("", got, f.parse(`a: "*", m: {b: 2, x: null}, l: [{c: 3}], e: {}`)))
	for _, want := range []string{`a: 2`, `a: null`, `x: "*"`, `x: {}`, `m: {}`, `m: {b: "2"}`, `l: []`, `l: [{c: 4}]`} {
		if match("", got, f.parse(want)) == nil {
			t.Errorf("%s matched", want)
		}
	}
}

// ref names an object, by default in the test's namespace.
func (f *fixture) ref(kind, name string) *unstructured.Unstructured {
	named := &unstructured.Unstructured{Object: f.parse(kind)}
	named.SetNamespace(f.id)
	named.SetName(name)
	return named
}

func (f *fixture) part(name string) *unstructured.Unstructured { return f.ref("$PART", name) }

func (f *fixture) check(named *unstructured.Unstructured, want string) (*unstructured.Unstructured, error) {
	current := named.DeepCopy()
	if err := cluster.Client.Get(f.Context(), client.ObjectKeyFromObject(named), current); err != nil || want == "" {
		return current, err
	}
	return current, match(named.GetName(), current.Object, f.parse(want))
}

// expect waits until the object exists and has the fields, and returns it.
func (f *fixture) expect(named *unstructured.Unstructured, want string) (current *unstructured.Unstructured) {
	f.Helper()
	testbed.Eventually(f, func() (err error) {
		current, err = f.check(named, want)
		return err
	})
	return current
}

// expectNow is expect without the wait.
func (f *fixture) expectNow(named *unstructured.Unstructured, want string) {
	f.Helper()
	_, err := f.check(named, want)
	testbed.Must(f, err)
}

func (f *fixture) expectUntouched(before ...*unstructured.Unstructured) {
	f.Helper()
	for _, o := range before {
		f.expectNow(o, `metadata: {resourceVersion: "`+o.GetResourceVersion()+`"}`)
	}
}

func (f *fixture) expectAbsent(named *unstructured.Unstructured) {
	f.Helper()
	if _, err := f.check(named, ""); !apierrors.IsNotFound(err) {
		f.Fatalf("%s should not exist; got %v", named.GetName(), err)
	}
}

// expectCall waits until the latest request to a hook has the fields.
func (f *fixture) expectCall(hook, want string) (latest call) {
	f.Helper()
	testbed.Eventually(f, func() error {
		calls := f.callsTo(hook)
		if len(calls) == 0 {
			return fmt.Errorf("the %s hook has not been called", hook)
		}
		latest = calls[len(calls)-1]
		return match(hook, latest.body, f.parse(want))
	})
	return latest
}

// expectCalls waits for n further calls to the sync hook.
func (f *fixture) expectCalls(n int) {
	f.Helper()
	want := len(f.callsTo("sync")) + n
	testbed.Eventually(f, func() error {
		if got := len(f.callsTo("sync")); got < want {
			return fmt.Errorf("%d calls, want %d", got, want)
		}
		return nil
	})
}

func (f *fixture) expectNoCalls() {
	f.Helper()
	testbed.Consistently(f, quiet, func() error {
		if calls := f.callsTo("sync"); len(calls) > 0 {
			return fmt.Errorf("the hook was called with %s", encode(calls[0].body))
		}
		return nil
	})
}

// quiet is how long a test watches for something that must not happen, where no later event can show it.
const quiet = time.Second

func (f *fixture) expectEvent(about *unstructured.Unstructured, reason, text string) {
	f.Helper()
	cluster.WaitEvent(f, about, reason, f.expand(text))
}

func (f *fixture) expectNoErrors(about ...*unstructured.Unstructured) {
	f.Helper()
	for _, o := range about {
		if events := strings.Join(cluster.Events(f, o), "\n"); strings.Contains(events, "Error: ") {
			f.Errorf("Events about %s:\n%s", o.GetName(), events)
		}
	}
}
