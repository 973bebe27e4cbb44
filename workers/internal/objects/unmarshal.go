package objects

import (
	stdjson "encoding/json"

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
