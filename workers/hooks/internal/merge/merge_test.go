package merge

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/yaml"
	"pgregory.net/rapid"

	"github.com/crdbus/crdbus/workers/hooks/internal/api"
)

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1") // the command line is parsed later, and so wins
	_ = flag.Set("rapid.checks", "1000")
	os.Exit(m.Run())
}

func parse(t *testing.T, text string) map[string]any {
	t.Helper()
	var object map[string]any
	if err := yaml.Unmarshal([]byte(text), &object); err != nil {
		t.Fatal(err)
	}
	return object
}

func TestMaps(t *testing.T) {
	for name, c := range map[string]struct{ live, last, desired, want string }{
		"removes what is no longer desired":   {`{a: 1, b: 2, c: 3}`, `{a: 1, b: 2}`, `{a: 5}`, `{a: 5, c: 3}`},
		"null against a map is an empty map":  {`{m: {a: 1, b: 2}}`, `{m: {a: 1}}`, `{m: null}`, `{m: {b: 2}}`},
		"a value of another type is replaced": {`{m: {a: 1}, l: [1]}`, `{}`, `{m: x, l: {a: 1}}`, `{m: x, l: {a: 1}}`},
		"plain lists are replaced":            {`{l: [a, b]}`, `{l: [a]}`, `{l: [c]}`, `{l: [c]}`},
		"one element without the key makes a list plain": {
			`{l: [{name: a}, {x: 1}]}`, `{}`, `{l: [{name: b}]}`, `{l: [{name: b}]}`,
		},
		"others' elements stay at the front": {
			`{l: [{name: sidecar}, {name: b, x: 1}, {name: gone}]}`, `{l: [{name: b}, {name: gone}]}`, `{l: [{name: a}, {name: b, z: 2}]}`,
			`{l: [{name: sidecar}, {name: a}, {name: b, x: 1, z: 2}]}`,
		},
		"the desired order wins, and others' elements keep what they followed": {
			`{l: [{name: a}, {name: mine}, {name: gone}, {name: too}, {name: b}, {name: last}]}`, `{l: [{name: a}, {name: gone}, {name: b}]}`,
			`{l: [{name: new}, {name: b}, {name: a}]}`, `{l: [{name: new}, {name: b}, {name: last}, {name: a}, {name: mine}, {name: too}]}`,
		},
		"mountPath outranks name": {
			`{l: [{name: v, mountPath: /a, x: 1}]}`, `{l: [{name: v, mountPath: /a}]}`, `{l: [{name: w, mountPath: /a}]}`,
			`{l: [{name: w, mountPath: /a, x: 1}]}`,
		},
		"TCP and UDP on one port both survive": {
			`{l: [{port: 53, protocol: TCP, nodePort: 1}, {port: 53, protocol: UDP, nodePort: 2}]}`,
			`{l: [{port: 53}, {port: 53, protocol: UDP}]}`, `{l: [{port: 53, protocol: UDP, name: u}, {port: 53, name: t}]}`,
			`{l: [{port: 53, protocol: UDP, nodePort: 2, name: u}, {port: 53, protocol: TCP, nodePort: 1, name: t}]}`,
		},
		"changing a lone port's protocol edits it": {
			`{l: [{port: 53, protocol: TCP, nodePort: 1}]}`, `{l: [{port: 53}]}`, `{l: [{port: 53, protocol: UDP}]}`,
			`{l: [{port: 53, protocol: UDP, nodePort: 1}]}`,
		},
		"other repeated keys pair up in order": {
			`{l: [{path: /, t: Exact, x: 1}, {path: /, t: Prefix}]}`, `{}`, `{l: [{path: /, t: Exact}, {path: /, t: Prefix}]}`,
			`{l: [{path: /, t: Exact, x: 1}, {path: /, t: Prefix}]}`,
		},
	} {
		t.Run(name, func(t *testing.T) {
			got := Maps(parse(t, c.live), parse(t, c.last), parse(t, c.desired))
			if !reflect.DeepEqual(got, parse(t, c.want)) {
				t.Errorf("got %s, want %s", Encode(got), c.want)
			}
		})
	}
}

// document draws an object whose field names start with owner, apart from the maps and
// associative lists, which all owners share.
func document(t *rapid.T, owner string, depth int) map[string]any {
	object := map[string]any{}
	for _, field := range rapid.SliceOfN(rapid.IntRange(0, 5), 0, 5).Draw(t, "fields") {
		switch {
		case field == 0:
			object[owner+"Number"] = rapid.Int64Range(0, 2).Draw(t, "number")
		case field == 1:
			object[owner+"Text"] = rapid.SampledFrom([]any{"a", "<b>", nil}).Draw(t, "text")
		case field == 2:
			object[owner+"List"] = []any{rapid.Int64Range(0, 2).Draw(t, "element")}
		case depth == 0:
		case field == 3:
			object["map"] = document(t, owner, depth-1)
		default:
			list := []any{}
			for _, id := range rapid.SliceOfNDistinct(rapid.IntRange(0, 3), 0, 4, rapid.ID).Draw(t, "ids") {
				element := document(t, owner, depth-1)
				if field == 4 {
					element["name"] = fmt.Sprint(id)
				} else {
					element["port"], element["protocol"] = int64(id/2), []string{"TCP", "UDP"}[id%2]
				}
				list = append(list, element)
			}
			object[[]string{"named", "ports"}[field-4]] = list
		}
	}
	return object
}

// leaves flattens an object, naming list elements by what identifies them.
func leaves(into map[string]any, path string, object map[string]any) map[string]any {
	for key, value := range object {
		switch key {
		case "map":
			leaves(into, path+"/map", value.(map[string]any))
		case "named", "ports":
			for _, element := range value.([]any) {
				fields := element.(map[string]any)
				leaves(into, fmt.Sprint(path, "/", key, fields["name"], fields["port"], fields["protocol"]), fields)
			}
		default:
			into[path+"/"+key] = value
		}
	}
	return into
}

func TestMergeSetsTheDesireAndIsIdempotent(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		last, desired := document(t, "our", 2), document(t, "our", 2)
		live := Maps(last, nil, document(t, "their", 2))
		arguments := []any{live, last, desired}
		before := runtime.DeepCopyJSONValue(arguments)

		merged := Maps(live, last, desired)

		if !reflect.DeepEqual(before, arguments) {
			t.Fatal("the merge changed its arguments")
		}
		got, want := leaves(map[string]any{}, "", merged), leaves(map[string]any{}, "", desired)
		for path, value := range want {
			if have, ok := got[path]; !ok || !reflect.DeepEqual(have, value) {
				t.Fatalf("%s = %v, want %v", path, have, value)
			}
		}
		if again := Maps(merged, desired, desired); !reflect.DeepEqual(again, merged) {
			t.Fatalf("a second merge changed\n%s into\n%s", Encode(merged), Encode(again))
		}
	})
}

func TestOthersFieldsSurviveAndOursAreRemoved(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		last, desired, theirs := document(t, "our", 2), document(t, "our", 2), document(t, "their", 2)
		last["map"], desired["map"], theirs["map"] = document(t, "our", 0), document(t, "our", 0), document(t, "their", 1)
		// What is inside something that we stop desiring goes with it, so theirs is kept out of those.
		delete(theirs, "ports")
		theirs["named"] = []any{map[string]any{"name": "sidecar", "theirText": "a"}}
		if desired["named"] == nil {
			desired["named"] = []any{}
		}
		got := leaves(map[string]any{}, "", Maps(Maps(last, nil, theirs), last, desired))
		for path, value := range leaves(map[string]any{}, "", theirs) {
			if have, ok := got[path]; !ok || !reflect.DeepEqual(have, value) {
				t.Fatalf("their %s = %v, want %v", path, have, value)
			}
		}
		want := leaves(map[string]any{}, "", desired)
		for path := range got {
			if _, wanted := want[path]; !wanted && strings.Contains(path, "/our") {
				t.Fatalf("our %s was not removed", path)
			}
		}
	})
}

func TestDesiredElementsEndUpInTheDesiredOrder(t *testing.T) {
	named := func(t *rapid.T, label, letters string) (list []any) {
		for _, name := range rapid.SliceOfDistinct(rapid.SampledFrom(strings.Split(letters, "")), rapid.ID).Draw(t, label) {
			list = append(list, map[string]any{"name": name})
		}
		return list
	}
	rapid.Check(t, func(t *rapid.T) {
		live, last, desired := named(t, "live", "abcdXYZ"), named(t, "last", "abcd"), named(t, "desired", "abcd")
		merged := Maps(map[string]any{"l": live}, map[string]any{"l": last}, map[string]any{"l": desired})["l"].([]any)
		ours := slices.DeleteFunc(slices.Clone(merged), func(element any) bool {
			return !slices.ContainsFunc(desired, func(want any) bool { return reflect.DeepEqual(want, element) })
		})
		if fmt.Sprint(ours) != fmt.Sprint(desired) {
			t.Fatalf("got %v", merged)
		}
		for _, theirs := range []string{"X", "Y", "Z"} {
			if strings.Count(fmt.Sprint(merged), theirs) != strings.Count(fmt.Sprint(live), theirs) {
				t.Fatalf("%s was lost or repeated in %v", theirs, merged)
			}
		}
	})
}

func TestAnOutlineMergesAsTheWholeRecordWould(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		last, desired := document(t, "our", 2), document(t, "our", 2)
		live := Maps(last, nil, document(t, "their", 2))
		if got, want := Maps(live, outline(last).(map[string]any), desired), Maps(live, last, desired); !reflect.DeepEqual(got, want) {
			t.Fatalf("got  %s\nwant %s", Encode(got), Encode(want))
		}
	})
}

func TestARecordThatIsTooLargeIsSummarised(t *testing.T) {
	many := map[string]any{}
	for i := range 30_000 {
		many[fmt.Sprint("key-", i)] = "dg=="
	}
	for name, c := range map[string]struct {
		kind, annotation string
		data             map[string]any
	}{
		"one long value":           {"ConfigMap", "", map[string]any{"text": strings.Repeat("x", 300_000)}},
		"a value that is escaped":  {"ConfigMap", "", map[string]any{"text": strings.Repeat("<", 50_000)}},
		"many keys":                {"ConfigMap", "", many},
		"a Secret with many keys":  {"Secret", "", many},
		"an annotation of its own": {"ConfigMap", strings.Repeat("x", 200_000), map[string]any{}},
	} {
		desire := func(key, value string) map[string]any {
			data := maps.Clone(c.data)
			data[key] = value
			metadata := map[string]any{"name": "a", "annotations": map[string]any{"note": c.annotation}}
			return map[string]any{"apiVersion": "v1", "kind": c.kind, "metadata": metadata, "data": data}
		}
		live := Object(nil, desire("dropped", "YQ=="))
		if size := len(recordOn(live)) + len(c.annotation); size > 256<<10 {
			t.Errorf("%s: the annotations have %d bytes", name, size)
		}
		if !Recorded(live, desire("dropped", "YQ==")) || Recorded(live, desire("dropped", "Yg==")) || Recorded(live, desire("added", "YQ==")) {
			t.Errorf("%s: the summary does not tell what was desired", name)
		}
		if data := child(Object(live, desire("added", "YQ==")), "data"); len(data) != len(c.data)+1 || data["added"] == nil {
			t.Errorf("%s: a key that is no longer desired was kept", name)
		}
	}
}

func TestTheRecordKeepsWhatTheHookSentInMetacontrollersEncoding(t *testing.T) {
	desired := parse(t, `{kind: K, spec: {z: "<&>", big: 9007199254740993, a: null}, status: {s: 1}, metadata: {name: x, uid: u}}`)
	const want = `{"kind":"K","metadata":{"name":"x","uid":"u"},"spec":{"a":null,"big":9007199254740993,"z":"\u003c\u0026\u003e"},"status":{"s":1}}`
	if got := recordOn(Object(nil, desired)); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestAnUpdateKeepsLiveStatusAndSystemMetadata(t *testing.T) {
	live := Object(nil, parse(t, `{metadata: {name: x, resourceVersion: "1"}, status: {s: 1}}`))
	child(live, "metadata")["resourceVersion"] = "7"
	merged := Object(live, parse(t, `{metadata: {name: x, uid: other}, status: {s: 2}}`))
	metadata := child(merged, "metadata")
	if child(merged, "status")["s"] != int64(1) || metadata["resourceVersion"] != "7" || metadata["uid"] != nil {
		t.Errorf("got %s", Encode(merged))
	}
}

func TestRecordedComparesContent(t *testing.T) {
	desired := parse(t, `{metadata: {name: x}, spec: {a: "<", b: 1}}`)
	for text, want := range map[string]bool{
		`{ "spec": {"b": 1.0, "a": "<"}, "metadata": {"name": "x", "resourceVersion": "3"} }`: true,
		`{"metadata":{"name":"x"},"spec":{"a":"<","b":2}}`:                                    false,
		`not JSON`: false,
		``:         false,
	} {
		if got := Recorded(withAnnotation(desired, api.LastAppliedAnnotation, text), desired); got != want {
			t.Errorf("Recorded with %q = %t", text, got)
		}
	}
	if live := Object(nil, desired); !Recorded(live, live) {
		t.Error("a child that the hook echoes is out of date")
	}
}

func TestASecretsValuesStayOutOfTheRecord(t *testing.T) {
	const secret = `{apiVersion: v1, kind: Secret, stringData: {a: %s}, data: {%s},
		metadata: {name: s, annotations: {kubectl.kubernetes.io/last-applied-configuration: hunter2}}}`
	desired := parse(t, fmt.Sprintf(secret, "hunter2", "b: c3dvcmRmaXNo"))
	live := Object(nil, desired)
	if text := recordOn(live); slices.ContainsFunc([]string{"hunter2", "aHVudGVyMg", "c3dvcmRmaXNo"}, func(s string) bool { return strings.Contains(text, s) }) {
		t.Errorf("the record holds a value: %s", text)
	}
	if !Recorded(live, desired) || !Recorded(withAnnotation(live, api.LastAppliedAnnotation, string(Encode(desired))), desired) {
		t.Error("an unchanged Secret is out of date")
	}
	if Recorded(live, parse(t, fmt.Sprintf(secret, "changed", "b: c3dvcmRmaXNo"))) {
		t.Error("a changed value went unnoticed")
	}
	if got := child(Object(live, parse(t, fmt.Sprintf(secret, "hunter2", ""))), "data"); !reflect.DeepEqual(got, map[string]any{"a": "aHVudGVyMg=="}) {
		t.Errorf("after dropping a key, data = %v", got)
	}
}

func TestDifferencesGiveTheLiveValues(t *testing.T) {
	live := parse(t, `{metadata: {name: x}, spec: {cpu: 500m, same: 1, theirs: 1, rules: [{a: 1, defaulted: 2}]}}`)
	desired := parse(t, `{metadata: {name: x}, spec: {cpu: "0.5", same: 1, empty: null, dropped: 1, rules: [{a: 1}]}}`)
	want := map[string]any{"/spec/cpu": "500m", "/spec/dropped": nil, "/spec/rules/0/defaulted": int64(2)}
	if got := Differences(live, desired); !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
