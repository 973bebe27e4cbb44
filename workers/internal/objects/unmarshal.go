package objects

import (
	stdjson "encoding/json"
	"strings"

	jsonv1 "github.com/goccy/go-json"
	"github.com/goccy/go-json/v2"
	utiljson "k8s.io/apimachinery/pkg/util/json"
)

// kubernetesRules are those of encoding/json, except that names are case-sensitive, and that a whole
// number in a field of type any is an int64. The library has a Number of its own, so it must be told of Go's.
var kubernetesRules = json.JoinOptions(
	jsonv1.DefaultOptionsV1(), json.MatchCaseInsensitiveNames(false),
	json.WithUnmarshalers(json.JoinUnmarshalers(json.UnmarshalFunc(asKubernetes[any]), json.UnmarshalFunc(asKubernetes[stdjson.Number]))),
)

func asKubernetes[T any](data []byte, target *T) error { return utiljson.Unmarshal(data, target) }

// unmarshalTyped gives the result of Kubernetes' own decoder in under half the time.
func unmarshalTyped(text string, target any) error {
	return json.Unmarshal([]byte(text), target, kubernetesRules)
}

// unmarshalLoose gives the content of an unstructured object as Kubernetes' own decoder does.
func unmarshalLoose(text string) (content map[string]any, _ error) {
	if err := jsonv1.UnmarshalWithOption([]byte(text), &content, useNumber); err != nil {
		return nil, err
	}
	return content, utiljson.ConvertMapNumbers(content, 0)
}

// useNumber keeps the text of each number, which tells an int64 from a float64. The library offers that
// only on its slower Decoder for streams, so the setting is copied from one.
var useNumber = func() jsonv1.DecodeOptionFunc {
	var settings jsonv1.DecodeOption
	decoder := jsonv1.NewDecoder(strings.NewReader("0"))
	decoder.UseNumber()
	_ = decoder.DecodeWithOption(new(any), func(used *jsonv1.DecodeOption) { settings = *used }) // The input is valid.
	return func(option *jsonv1.DecodeOption) { option.Flags = settings.Flags }
}()
