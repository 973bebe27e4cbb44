package apiserver

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crdbus/crdbus/internal/document"
)

// harmlessAnnotations are kept on a Secret, as are those with harmlessAnnotationPrefix. Any other
// annotation may quote the data, as the last-applied configuration of kubectl does.
var harmlessAnnotations = []string{
	"kubernetes.io/service-account.name",
	"kubernetes.io/service-account.uid",
	"metacontroller.k8s.io/decorator-controller",
}

const harmlessAnnotationPrefix = "crdbus.dev/"

// secretMetadata rebuilds a Secret from the parts that cannot hold its data.
func secretMetadata(raw string) document.Document {
	secret := metav1.PartialObjectMetadata{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Secret"}}
	// Neither decoding nor encoding can fail on metadata that the API server has validated.
	_ = json.Unmarshal([]byte(gjson.Get(raw, "metadata").Raw), &secret.ObjectMeta)
	secret.ManagedFields = nil
	annotations := len(secret.Annotations)
	maps.DeleteFunc(secret.Annotations, func(name, _ string) bool {
		return !slices.Contains(harmlessAnnotations, name) && !strings.HasPrefix(name, harmlessAnnotationPrefix)
	})
	data, _ := json.Marshal(secret)
	if len(secret.Annotations) < annotations {
		return document.Document(data).LackingAnnotations()
	}
	return document.Document(data)
}
