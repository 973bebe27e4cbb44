package crds_test

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/crdchange"
	"github.com/crdbus/crdbus/workers/sharedcrd"
)

var (
	changeSeed  = flag.Uint64("seed", 1, "seed of the generated schemas, objects and changes")
	changeCount = flag.Uint64("changes", 40, "how many CRD changes to generate")
)

var objectNames = []string{"one", "two", "three"}

// The API server is the judge: every change is made in the end, by force if it was refused, and the
// objects are then read back.
func TestAChangeIsRefusedExactlyWhenItLosesData(t *testing.T) {
	t.Parallel()
	blind, err := dynamic.NewForConfig(testbed.Shared(t).User(t).Config)
	testbed.Must(t, err)
	var refused, accepted atomic.Uint64
	t.Cleanup(func() {
		t.Logf("seed %d: %d changes were refused, and %d accepted", *changeSeed, refused.Load(), accepted.Load())
		if refused.Load()+accepted.Load() >= 40 && (refused.Load() == 0 || accepted.Load() == 0) {
			t.Error("the generator gave only one outcome")
		}
	})
	for i := range *changeCount {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			if checkGeneratedChange(newWidgets(t), generator{rand.New(rand.NewPCG(*changeSeed, i))}, blind) {
				refused.Add(1)
			} else {
				accepted.Add(1)
			}
		})
	}
}

func checkGeneratedChange(w widgets, g generator, blind dynamic.Interface) (refused bool) {
	t := w.t
	schema := g.object(2)
	old := schema.String()
	w.installMarked(1, v1(old))
	t.Cleanup(func() { t.Logf("seed %d: from %s to %s", *changeSeed, old, schema) })
	testbed.Must(t, w.put("v1", "blank", nil))
	for _, name := range objectNames {
		testbed.Must(t, w.put("v1", name, g.fields(schema)))
	}
	for range 1 + g.IntN(2) {
		g.change(schema)
	}

	versions := []string{"v1", "v2"}
	changed := version("v1", served, old) + version("v2", stored, schema.String())
	switch g.IntN(4) {
	case 0: // The storage version moves to the new schema.
	case 1: // It has moved already, the objects are still in v1, and one of the two changes.
		w.installMarked(2, version("v1", served, old)+version("v2", stored, old))
		changed = pick(g, changed, version("v1", served, schema.String())+version("v2", stored, old))
	default:
		versions, changed = []string{"v1"}, v1(schema.String())
	}
	before := w.specs("v1")
	live, err := w.installed()
	testbed.Must(t, err)
	proposed := w.parse(w.marked(3, changed))
	_, blindErr := crdchange.Judge(t.Context(), blind, crdchange.Change{Live: live, Proposed: proposed[0], Owner: "only"})

	_, refusal := w.shared.Install(t.Context(), sharedcrd.Owner{Name: "only", Release: "3.0.0"}, proposed...)
	if _, refused = errors.AsType[*sharedcrd.IncompatibleError](refusal); !refused {
		testbed.Must(t, refusal)
	}
	w.installMarked(3, changed)
	loss := w.findLoss(before, versions)
	if (loss != "") != refused || strings.Contains(fmt.Sprint(refusal), secret) {
		t.Errorf("the refusal is %v, and the loss is %q, of %v under\n%s", refusal, loss, before, changed)
	}
	if _, refusedBlind := errors.AsType[*crdchange.LossError](blindErr); loss != "" && !refusedBlind {
		t.Errorf("with no right to list, the judgement was %v, although %s", blindErr, loss)
	}
	return refused
}

// marked gives every object a defaulted field for each release so far.
func (w widgets) marked(release int, versions string) string {
	markers := ""
	for i := range release {
		markers += fmt.Sprintf("release%d: {type: boolean, default: true}, ", i+1)
	}
	return w.definition(strings.ReplaceAll(versions, "spec:", markers+"spec:"))
}

// installMarked returns once the API server reads objects by the new definition.
func (w widgets) installMarked(release int, versions string) {
	owner := sharedcrd.Owner{Name: "only", Release: fmt.Sprintf("%d.0.0", release)}
	_, err := w.shared.ForceInstall(w.t.Context(), owner, w.parse(w.marked(release, versions))...)
	testbed.Must(w.t, err)
	if release == 1 {
		return
	}
	testbed.Eventually(w.t, func() error {
		blank, err := w.objects("v1").Get(w.t.Context(), "blank", metav1.GetOptions{})
		if err == nil && blank.Object[fmt.Sprint("release", release)] == nil {
			return errors.New("the old definition is still in force")
		}
		return err
	})
}

func (w widgets) specs(version string) map[string]any {
	specs := map[string]any{}
	for _, name := range objectNames {
		object, err := w.objects(version).Get(w.t.Context(), name, metav1.GetOptions{})
		testbed.Must(w.t, err)
		specs[name] = object.Object["spec"]
	}
	return specs
}

// findLoss says how the API server drops, changes or mistypes something of before, if it does.
func (w widgets) findLoss(before map[string]any, versions []string) string {
	for _, version := range versions {
		for name, spec := range w.specs(version) {
			if field := w.mistypedField(version, spec); field != "" {
				return fmt.Sprintf("%s has the wrong type at %s in %s", name, field, version)
			}
		}
	}
	// A write moves each object to the storage version.
	for _, name := range objectNames {
		_, err := w.objects("v1").Patch(w.t.Context(), name, types.MergePatchType, []byte(`{"metadata":{"labels":{"written":"again"}}}`), metav1.PatchOptions{})
		if !apierrors.IsInvalid(err) {
			testbed.Must(w.t, err)
		}
	}
	for _, version := range versions {
		if after := w.specs(version); !contains(after, before) {
			return fmt.Sprintf("%s shows %v", version, after)
		}
	}
	return ""
}

// mistypedField has the API server validate spec as new content.
func (w widgets) mistypedField(version string, spec any) string {
	blank, err := w.objects(version).Get(w.t.Context(), "blank", metav1.GetOptions{})
	testbed.Must(w.t, err)
	blank.Object["spec"] = spec
	_, err = w.objects(version).Update(w.t.Context(), blank, metav1.UpdateOptions{DryRun: []string{metav1.DryRunAll}})
	if !apierrors.IsInvalid(err) {
		testbed.Must(w.t, err)
	}
	cause, _ := apierrors.StatusCause(err, metav1.CauseTypeTypeInvalid)
	return cause.Field
}

// contains reports whether whole has all that part has. Its objects may have more fields.
func contains(whole, part any) bool {
	switch part := part.(type) {
	case map[string]any:
		fields, ok := whole.(map[string]any)
		for name, value := range part {
			if kept, found := fields[name]; !found || !contains(kept, value) {
				return false
			}
		}
		return ok
	case []any:
		items, ok := whole.([]any)
		return ok && slices.EqualFunc(items, part, contains)
	}
	return reflect.DeepEqual(whole, part)
}
