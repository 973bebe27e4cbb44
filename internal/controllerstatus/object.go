// Package controllerstatus keeps one controllers.crdbus.dev object for each controller, so that
// whoever has a kubeconfig can see what waits, and why. It guarantees:
//
//   - An object is written only when it changes, and at a bounded rate.
//   - A missing CRD, missing rights or a slow API server never holds up the dispatcher.
//   - An object, and with it the controller's finalizers, outlives the bus. Only forgetting removes it.
//   - Buses that share a cluster never write or delete each other's objects.
package controllerstatus

import (
	"context"
	"crypto/sha256"
	"fmt"
	"regexp"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/dynamic"

	"github.com/crdbus/crdbus/internal/election"
	"github.com/crdbus/crdbus/internal/kube"
	"github.com/crdbus/crdbus/internal/protocol"
)

// Resource is where the objects are served.
var Resource = schema.GroupVersionResource{Group: "crdbus.dev", Version: "v1alpha1", Resource: "controllers"}

const (
	// ForgetAnnotation asks the dispatcher to forget a controller. It deletes the object, or
	// removes the annotation if a worker still runs the controller.
	ForgetAnnotation = "crdbus.dev/forget"

	busLabel     = "crdbus.dev/bus"
	defaultLease = kube.DefaultNamespace + "/" + election.DispatcherLease
)

// Object is one controller's report.
type Object struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              Spec   `json:"spec"`
	Status            Status `json:"status"`
}

// Spec says which controller an object is about.
type Spec struct {
	Name string `json:"name"`
	// Lease identifies the bus, by its dispatcher's Lease as NAMESPACE/NAME.
	Lease string `json:"lease"`
}

// Status is what the dispatcher last knew of a controller.
type Status struct {
	State   protocol.ControllerState `json:"state"`
	Message string                   `json:"message,omitempty"`
	Workers int                      `json:"workers"`
	// Held counts the keys that wait for a kind or a claimant, and WaitingFor names those kinds.
	Held            int                `json:"held"`
	WaitingFor      []string           `json:"waitingFor,omitempty"`
	Keys            protocol.KeyCounts `json:"keys"`
	Kinds           []Kind             `json:"kinds,omitempty"`
	Claim           *protocol.Claim    `json:"claim,omitempty"`
	UnclaimedValues []string           `json:"unclaimedValues,omitempty"`
	Failures        []Failure          `json:"failures,omitempty"`
	Problems        []protocol.Problem `json:"problems,omitempty"`
	Finalizers      []string           `json:"finalizers,omitempty"`
	Conditions      []metav1.Condition `json:"conditions,omitempty"`
}

// Kind is a kind as one controller uses it.
type Kind struct {
	Role               protocol.Role `json:"role"`
	protocol.KindID    `json:",inline"`
	Kind               string `json:"kind,omitempty"`
	protocol.Condition `json:",inline"`
	Since              metav1.Time `json:"since"`
}

// Failure is a key whose last reconcile failed.
type Failure struct {
	Key      string `json:"key"`
	Attempts int    `json:"attempts"`
	Error    string `json:"error"`
}

// ForKind is the kind whose objects the controller reconciles.
func (s Status) ForKind() protocol.KindID {
	if i := slices.IndexFunc(s.Kinds, func(k Kind) bool { return k.Role == protocol.For }); i >= 0 {
		return s.Kinds[i].KindID
	}
	return protocol.KindID{}
}

var notAlphanumeric = regexp.MustCompile(`[^a-z0-9]+`)

// ObjectName is the controller's own name on the default bus, if Kubernetes accepts that. Any other
// gets a hash after two hyphens, which no plain name has.
func (s Spec) ObjectName() string {
	if s.Lease == defaultLease && !strings.Contains(s.Name, "--") && len(validation.IsDNS1123Subdomain(s.Name)) == 0 {
		return s.Name
	}
	const longestStem = 100
	stem := notAlphanumeric.ReplaceAllString(strings.ToLower(s.Name), "-")
	if stem = strings.Trim(stem[:min(len(stem), longestStem)], "-"); stem == "" {
		stem = "controller"
	}
	return stem + "--" + hash(s.Lease+" "+s.Name)
}

func hash(text string) string {
	sum := sha256.Sum256([]byte(text))
	return fmt.Sprintf("%x", sum[:6])
}

// List returns the objects of every bus.
func List(ctx context.Context, client dynamic.Interface) ([]*Object, error) {
	list, err := client.Resource(Resource).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	objects := make([]*Object, len(list.Items))
	for i := range list.Items {
		if objects[i], err = Decode(&list.Items[i]); err != nil {
			return nil, err
		}
	}
	return objects, nil
}

// Decode reads an object as the dynamic client returns it.
func Decode(raw *unstructured.Unstructured) (*Object, error) {
	object := &Object{}
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(raw.Object, object); err != nil {
		return nil, fmt.Errorf("%s %s: %w", Resource.GroupResource(), raw.GetName(), err)
	}
	object.ManagedFields = nil
	return object, nil
}
