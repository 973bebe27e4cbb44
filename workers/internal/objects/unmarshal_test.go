package objects

import (
	"encoding/json"
	"maps"
	"math/rand"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/api/apitesting/fuzzer"
	"k8s.io/apimachinery/pkg/api/resource"
	metafuzzer "k8s.io/apimachinery/pkg/apis/meta/fuzzer"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/intstr"
	utiljson "k8s.io/apimachinery/pkg/util/json"
	"k8s.io/client-go/kubernetes/scheme"
)

// checkAgainstKubernetes fails unless unmarshalTyped gives the value that Kubernetes' decoder does, or both fail.
func checkAgainstKubernetes(t *testing.T, text string, goType reflect.Type) {
	t.Helper()
	got, want, input := reflect.New(goType).Interface(), reflect.New(goType).Interface(), strings.Clone(text)
	gotErr, wantErr := unmarshalTyped(input, got), utiljson.Unmarshal([]byte(text), want)
	if (gotErr == nil) != (wantErr == nil) {
		t.Fatalf("%v from %s: the error is %v, and Kubernetes' is %v", goType, text, gotErr, wantErr)
	}
	if wantErr == nil && !reflect.DeepEqual(got, want) {
		t.Fatalf("%v from %s differs from Kubernetes':\n%s", goType, text, cmp.Diff(want, got, cmp.Exporter(func(reflect.Type) bool { return true })))
	}
	if input != text {
		t.Fatalf("decoding %v changed its input to %s", goType, input)
	}
}

var (
	oddValues = []string{
		`null`, `true`, `0`, `-0`, `1`, `-1`, `1.0`, `1.5`, `1e2`, `300`, `9007199254740993`, `9223372036854775808`, `1e39`, `1e999`, `01`, `1.`,
		`""`, `"x"`, `"1"`, `"null"`, `"1Gi"`, `"1s"`, `"eA=="`, `"eA"`, `"e\nA=="`, `"10.0.0.1"`, `"2020-01-02T03:04:05Z"`, `"2020-01-02T3:04:05,5+24:00"`,
		`"\ud800"`, `"\ud83d\ude00\u0000<\/"`, "\"\xff\"", "\"\t\"", `"\x"`, `["\"",1.0]`, `["\\",1.0]`,
		`[]`, `[null]`, `[1]`, `[1, 2, 3]`, `["x", null]`, `[{"a":1,"b":2}, {}]`, `[1,]`,
		`{}`, `{"a":null}`, `{"a":1}`, `{"A":1}`, `{"\u0061":1}`, `{"b":2.0}`, `{"a":"x"}`, `{"1":1}`, `{"a":{"a":1},"a":{"b":2}}`, `{ "a" : [ 1 ] }`, `{"a":1,}`,
		`{"":"","b":",","b":":"}`, `{"c":"}"}`, `{"a":"x","b":null}`, `{"a":"x", "b":"y"}`, `{"a":"\"","b":"\n"}`, "{\"a\":\"\xff\"}", "{\"a\":\"\t\"}", `{"a":"x",}`,
	}
	jsonScalar = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|[\w.+-]+`)
)

func TestBuiltInKindsDecodeAsInKubernetes(t *testing.T) {
	random := rand.New(rand.NewSource(1))
	filler := fuzzer.FuzzerFor(metafuzzer.Funcs, random, scheme.Codecs).NilChance(0.3).NumElements(0, 2)
	types := slices.SortedFunc(maps.Values(scheme.Scheme.AllKnownTypes()), func(a, b reflect.Type) int {
		return strings.Compare(a.PkgPath()+a.Name(), b.PkgPath()+b.Name())
	})
	for _, goType := range slices.Compact(types) {
		object := reflect.New(goType).Interface()
		if _, single := object.(metav1.Object); !single {
			continue
		}
		filler.Fill(object)
		data, err := json.Marshal(object)
		if err != nil {
			t.Fatal(err)
		}
		text := string(data)
		variants, scalars := []string{text}, jsonScalar.FindAllStringIndex(text, -1)
		for range 8 {
			at := scalars[random.Intn(len(scalars))]
			for _, other := range []string{strings.ToUpper(text[at[0]:at[1]]), oddValues[random.Intn(len(oddValues))]} {
				variants = append(variants, text[:at[0]]+other+text[at[1]:])
			}
		}
		for _, variant := range variants {
			checkAgainstKubernetes(t, variant, goType)
		}
	}
}

type pair struct {
	A int `json:"a"`
	B int `json:"b"`
}

// verbatim records its calls, and then spoils the bytes that it was lent.
type verbatim struct{ Calls []string }

func (v *verbatim) UnmarshalJSON(data []byte) error {
	v.Calls = append(v.Calls, string(data))
	clear(data)
	return nil
}

type shouted string

func (s *shouted) UnmarshalText(text []byte) error {
	*s = shouted(strings.ToUpper(string(text)))
	return nil
}

func TestOddTypesAndValuesDecodeAsInKubernetes(t *testing.T) {
	type Pair pair
	type rival struct {
		A int `json:"a"`
	}
	type promoted struct{ verbatim }
	for _, example := range []any{
		false, int8(0), int64(0), uint(0), float32(0), 0.0, "", []byte{}, [2]byte{}, [2]int{}, []string{}, []pair{}, []*pair{}, []any{},
		map[string]string{}, map[string]int{}, map[string]pair{}, map[string]*pair{}, map[string]any{}, map[int]int{}, map[shouted]int{},
		pair{}, verbatim{}, promoted{}, []verbatim{}, map[string]verbatim{}, shouted(""), json.Number(""), json.RawMessage{}, time.Time{}, time.Second,
		metav1.Time{}, metav1.Duration{}, metav1.FieldsV1{}, resource.Quantity{}, intstr.IntOrString{}, runtime.RawExtension{},
		struct{ A any }{}, struct{ A, a int }{}, struct{ pair }{}, struct{ *pair }{}, struct{ *Pair }{},
		struct {
			pair
			*rival
		}{},
		struct {
			pair `json:",inline"`
			A    string `json:"a"`
		}{},
		struct {
			Pair `json:"a,inline"`
		}{},
		struct {
			A map[string]int `json:",inline"`
		}{},
		struct {
			A int `json:"-"`
		}{},
	} {
		tags := []reflect.StructTag{`json:"v,omitempty"`, ``}
		// The option string is meant for Go's own scalars. The two differ on it for a type that decodes itself.
		if reflect.PointerTo(reflect.TypeOf(example)).NumMethod() == 0 {
			tags = append(tags, `json:"v,string"`)
		}
		for _, fieldType := range []reflect.Type{reflect.TypeOf(example), reflect.PointerTo(reflect.TypeOf(example))} {
			for _, tag := range tags {
				goType := reflect.StructOf([]reflect.StructField{{Name: "V", Type: fieldType, Tag: tag}})
				for i, value := range oddValues {
					checkAgainstKubernetes(t, `{"v":`+value+`}`, goType)
					checkAgainstKubernetes(t, `{"V":`+value+`}`, goType)
					checkAgainstKubernetes(t, `{"v":`+value+`,"v":null}`, goType)
					checkAgainstKubernetes(t, `{"v":`+oddValues[max(i-1, 0)]+`,"v":`+value+`}`, goType)
				}
			}
		}
	}
	for _, value := range oddValues {
		for _, text := range []string{value, value + "\n", value + "}", `{"v":` + value + `}`, `{"v":` + value} {
			checkAgainstKubernetes(t, text, reflect.TypeFor[pair]())
		}
	}
}
