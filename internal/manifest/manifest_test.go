package manifest_test

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/crdbus/crdbus/internal/manifest"
)

const clean = `apiVersion: v1
kind: ConfigMap
metadata:
  name: one
  labels: {tier: gold}
data:
  text: |
    café
    --- not a separator
---
apiVersion: example.com/v1
kind: Widget
metadata:
  name: two
  labels: {tier: gold}
spec: {enabled: true, big: 9007199254740993}
`

const (
	oneJSON = `{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "one", "labels": {"tier": "gold"}}, "data": {"text": "caf\u00e9\n--- not a separator\n"}}`
	twoJSON = "{\n\t" + `"apiVersion": "example.com\/v1", "kind": "Widget", "metadata": {"name": "two", "labels": {"tier": "gold"}}, "spec": {"enabled": true, "big": 9007199254740993}}`
)

func contents(t *testing.T, text string) (all []map[string]any) {
	t.Helper()
	objects, err := manifest.Parse("in", strings.NewReader(text))
	if err != nil {
		t.Fatal(err)
	}
	for _, object := range objects {
		all = append(all, object.Object)
	}
	return all
}

func TestEveryFormOfAFileReadsTheSame(t *testing.T) {
	want := contents(t, clean)
	if len(want) != 2 || want[1]["spec"].(map[string]any)["big"] != int64(9007199254740993) {
		t.Fatalf("the clean file gave %v", want)
	}
	crlf := strings.ReplaceAll(clean, "\n", "\r\n")
	utf16 := func(order unicode.Endianness, text string) string {
		encoded, _ := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(text)
		return encoded
	}
	for name, text := range map[string]string{
		"CRLF":            crlf,
		"CR":              strings.ReplaceAll(clean, "\n", "\r"),
		"BOM":             "\ufeff" + clean,
		"UTF-16LE":        utf16(unicode.LittleEndian, crlf),
		"UTF-16BE":        utf16(unicode.BigEndian, clean),
		"comments":        "# head\n" + strings.Replace(clean, "\n---\n", "\n--- # next\n# note\n", 1) + "---\n# tail",
		"empty documents": "---\n---\n\n---\nnull\n---\n" + clean + "...\n---",
		"anchors":         strings.Replace(clean, "labels: {tier: gold}", "labels: {<<: &base {tier: tin}, tier: gold}", 1),
		"YAML 1.1":        strings.Replace(clean, "enabled: true", "enabled: yes", 1),
		"JSON stream":     utf16(unicode.LittleEndian, oneJSON+"\r\n"+twoJSON),
		"JSON documents":  oneJSON + "\n---\n" + twoJSON,
		"List":            `{"apiVersion": "v1", "kind": "List", "items": [` + oneJSON + "," + twoJSON + "]}",
		"typed List": `{"apiVersion": "v1", "kind": "ConfigMapList", "items": [` +
			strings.Replace(oneJSON, `"apiVersion": "v1", "kind": "ConfigMap", `, "", 1) + "]}" + twoJSON,
	} {
		t.Run(name, func(t *testing.T) {
			if got := contents(t, text); !reflect.DeepEqual(got, want) {
				t.Fatalf("got %v, want %v", got, want)
			}
		})
	}
}

func TestErrorsNameTheFileAndLine(t *testing.T) {
	for want, text := range map[string]string{
		"in:19: mapping values are not allowed":     clean + "---\nkind: Pod\n  name: x\n",
		`in:10: key "apiVersion" repeats`:           strings.Replace(clean, "\n---\n", "\n", 1),
		"in:19: the object has no kind":             clean + "---\n# Next\napiVersion: v1\n",
		"in:1: Pod needs an apiVersion":             "kind: Pod\n",
		"in:1: Pod has no metadata.name":            "{apiVersion: v1, kind: Pod, metadata: {generateName: x}}",
		"in:1: Pod has bad metadata":                "{apiVersion: v1, kind: Pod, metadata: {name: x, namespace: 2024}}",
		`in:1: name "a/b"`:                          "{apiVersion: v1, kind: Pod, metadata: {name: a/b}}",
		"in:1: not a Kubernetes object":             "- one\n",
		"in:1: items[1]: the object has no kind":    `{"apiVersion": "v1", "kind": "List", "items": [` + oneJSON + `, {"apiVersion": "v1"}]}`,
		`in:3: duplicate field "kind"`:              oneJSON + "\n\n" + `{"kind": "A", "kind": "B"}`,
		"in:8: the text is not UTF-8":               strings.Replace(clean, "é", "\xe9", 1),
		"did not find expected <document start>":    clean + "...\nkind: Pod\n",
		"in:17: yaml: unknown anchor 'nowhere'":     clean + "---\nkind: *nowhere\n",
		"in:2: found character that cannot start a": "metadata:\n\tname: x\n",
	} {
		if objects, err := manifest.Parse("in", strings.NewReader(text)); err == nil || objects != nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %d objects and %v, want %s", len(objects), err, want)
		}
	}
}

func TestReadCRDsSkipsOnlyWhatIsNoCRD(t *testing.T) {
	const crd = "apiVersion: apiextensions.k8s.io/v1\nkind: CustomResourceDefinition\nmetadata: {name: widgets.example.com}\n"
	for name, test := range map[string]struct{ other, note, problem string }{
		"a kustomization":    {other: "resources: [a.yaml]\npatches: [{target: {kind: CustomResourceDefinition}}]", note: "b.yaml skipped"},
		"one with a kind":    {other: "apiVersion: kustomize.config.k8s.io/v1beta1\nkind: Kustomization", note: "b.yaml skipped"},
		"a JSON patch":       {other: `[{"op": "add"}]`, note: "b.yaml skipped"},
		"a template":         {other: "{{- if .Values.on }}\nkind: Service\n{{- end }}", note: "b.yaml skipped"},
		"an empty file":      {note: "b.yaml skipped"},
		"a bundle":           {other: "{apiVersion: v1, kind: Namespace, metadata: {name: shop}}\n---\n" + crd, note: "b.yaml:1: Namespace shop skipped"},
		"a broken CRD":       {other: crd + "spec: [", problem: "b.yaml:4"},
		"a misspelt kind":    {other: strings.Replace(crd, "Custom", "Custon", 1), problem: "CustonResourceDefinition of"},
		"an old API version": {other: strings.Replace(crd, "/v1", "/v1beta1", 1), problem: "v1beta1 is not"},
		"a CRD cut in two":   {other: crd + "---\nspec: {}", problem: "b.yaml:5: the object has no kind"},
		"a list with a slip": {other: "{apiVersion: v1, kind: List, items: [{kind: CustomResourceDefinition}]}", problem: "needs an apiVersion"},
	} {
		dir := t.TempDir()
		for file, text := range map[string]string{"a.yaml": crd, "b.yaml": test.other} {
			if err := os.WriteFile(filepath.Join(dir, file), []byte(text), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		crds, notes, err := manifest.Source{Paths: []string{dir}}.ReadCRDs()
		if test.problem != "" {
			if err == nil || !strings.Contains(err.Error(), test.problem) {
				t.Errorf("%s: got %v, want %q", name, err, test.problem)
			}
		} else if err != nil || len(crds) != 1+strings.Count(test.other, crd) || len(notes) != 1 || !strings.Contains(notes[0], test.note) {
			t.Errorf("%s: got %d CRDs, %q and %v, want the note %q", name, len(crds), notes, err, test.note)
		}
	}
	if _, _, err := (manifest.Source{Paths: []string{"-"}, Stdin: strings.NewReader(oneJSON)}).ReadCRDs(); err == nil {
		t.Error("input with no CRD was accepted")
	}
}

func TestFoldersAreReadAsKubectlDoes(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{"b.yml", "a.json", "notes.txt", "sub/c.yaml"} {
		path := filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte("{apiVersion: v1, kind: Pod, metadata: {name: "+filepath.Base(name)+"}}"), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for recursive, want := range map[bool][]string{false: {"a.json", "b.yml", "one"}, true: {"a.json", "b.yml", "c.yaml", "one"}} {
		objects, err := manifest.Source{Paths: []string{dir, "-"}, Recursive: recursive, Stdin: strings.NewReader(oneJSON)}.Read()
		var got []string
		for _, object := range objects {
			got = append(got, object.GetName())
		}
		if err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("recursive %t: got %v and %v, want %v", recursive, got, err, want)
		}
	}
	if _, err := (manifest.Source{Paths: []string{t.TempDir()}}).Read(); err == nil {
		t.Error("an empty folder was accepted")
	}
}
