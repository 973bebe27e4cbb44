package manifest

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"

	yamlv3 "go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"sigs.k8s.io/yaml"
)

var (
	lineEndings   = strings.NewReplacer("\r\n", "\n", "\r", "\n")
	documentStart = regexp.MustCompile(`^---(\s|$)`)
	yamlProblem   = regexp.MustCompile(`line (\d+): (.*)`)
)

// Parse reads the YAML documents or JSON values in r. name stands for r in positions and errors.
func Parse(name string, r io.Reader) ([]Object, error) {
	text, err := readText(name, r)
	if err != nil {
		return nil, err
	}
	return parseText(name, text)
}

// readText returns UTF-8 whose lines end with a line feed.
func readText(name string, r io.Reader) (string, error) {
	toUTF8 := transform.Chain(unicode.BOMOverride(transform.Nop), encoding.UTF8Validator)
	data, err := io.ReadAll(io.LimitReader(transform.NewReader(r, toUTF8), maxFileBytes+1))
	switch {
	case errors.Is(err, encoding.ErrInvalidUTF8):
		return "", fmt.Errorf("%s: the text is not UTF-8; save the file as UTF-8", Position{name, 1 + bytes.Count(data, []byte("\n"))})
	case err != nil:
		return "", fmt.Errorf("%s: %w", name, err)
	case len(data) > maxFileBytes:
		return "", fmt.Errorf("%s: larger than %d MiB; split it", name, maxFileBytes>>20)
	}
	return lineEndings.Replace(string(data)), nil
}

func parseText(name, text string) ([]Object, error) {
	var objects []Object
	for _, doc := range split(name, text) {
		values, err := doc.values()
		if err != nil {
			return nil, err
		}
		for _, v := range values {
			found, err := v.objects()
			if err != nil {
				return nil, err
			}
			objects = append(objects, found...)
		}
	}
	return objects, nil
}

// document is the text between two "---" marks.
type document struct {
	start Position
	text  string
}

func split(name, text string) []document {
	var (
		docs         []document
		from, offset int
		start        = Position{name, 1}
		number       = 1
	)
	for line := range strings.Lines(text) {
		if documentStart.MatchString(line) {
			docs = append(docs, document{start, text[from:offset]})
			from, start = offset+len("---"), Position{name, number}
		}
		offset += len(line)
		number++
	}
	return append(docs, document{start, text[from:]})
}

// at turns a line of the document, counted from 1, into a position in the file.
func (d document) at(line int) Position {
	return Position{d.start.File, d.start.Line + line - 1}
}

func (d document) values() ([]value, error) {
	if values, ok := d.jsonValues(); ok {
		return values, nil
	}
	line, err := d.checkYAML()
	if err != nil {
		return nil, err
	}
	// kubectl's converter reads YAML 1.1, where "yes" is true; the checker above reads 1.2.
	data, err := yaml.YAMLToJSON([]byte(d.text))
	if err != nil {
		return nil, d.yamlError(err)
	}
	return []value{{d.at(line), data}}, nil
}

// jsonValues reads a stream of JSON objects, whose escapes and tabs YAML would refuse.
func (d document) jsonValues() ([]value, bool) {
	if !strings.HasPrefix(strings.TrimSpace(d.text), "{") {
		return nil, false
	}
	var (
		values  []value
		counted int
		line    = 1
		decoder = json.NewDecoder(strings.NewReader(d.text))
	)
	for {
		var raw json.RawMessage
		if err := decoder.Decode(&raw); err != nil {
			return values, errors.Is(err, io.EOF)
		}
		begin := int(decoder.InputOffset()) - len(raw)
		line += strings.Count(d.text[counted:begin], "\n")
		counted = begin
		values = append(values, value{d.at(line), raw})
	}
}

// checkYAML returns the line of the document's first value. It refuses what the converter would
// drop in silence: a repeated key, which is how a forgotten "---" looks, and text after the end.
func (d document) checkYAML() (int, error) {
	decoder := yamlv3.NewDecoder(strings.NewReader(d.text))
	var root, rest yamlv3.Node
	if err := decoder.Decode(&root); errors.Is(err, io.EOF) {
		return 1, nil
	} else if err != nil {
		return 0, d.yamlError(err)
	}
	if err := decoder.Decode(&rest); err == nil {
		return 0, fmt.Errorf("%s: a second document needs a --- line before it", d.at(rest.Line))
	} else if !errors.Is(err, io.EOF) {
		return 0, d.yamlError(err)
	}
	return root.Content[0].Line, d.checkKeys(&root)
}

func (d document) checkKeys(node *yamlv3.Node) error {
	lines := map[string]int{}
	for i, child := range node.Content {
		if node.Kind == yamlv3.MappingNode && i%2 == 0 && child.Value != "<<" {
			if first, repeated := lines[child.Value]; repeated {
				return fmt.Errorf("%s: key %q repeats the one on line %d; if another object starts here, put --- before it",
					d.at(child.Line), child.Value, d.at(first).Line)
			}
			lines[child.Value] = child.Line
		}
		if err := d.checkKeys(child); err != nil {
			return err
		}
	}
	return nil
}

// yamlError moves the parser's line number, which counts from the document, into the file.
func (d document) yamlError(err error) error {
	match := yamlProblem.FindStringSubmatch(err.Error())
	if match == nil {
		return fmt.Errorf("%s: %w", d.start, err)
	}
	line, _ := strconv.Atoi(match[1]) // The pattern admits only digits.
	return fmt.Errorf("%s: %s", d.at(line), match[2])
}
