package load

import "fmt"

// Pattern is what a reconcile of the operator integration/bench/reader reads after its own Widget.
type Pattern string

// The patterns. Each but AllPods reads the objects of one app. The first pass has none.
const (
	EightDeployments Pattern = "Gets eight Deployments"
	PodsByLabel      Pattern = "Lists its 20 Pods by label"
	AllPods          Pattern = "Lists all Pods"
	OneSecret        Pattern = "Gets one Secret"
	// PodsByOwner is how the CronJob controller of the Kubebuilder book finds its children.
	PodsByOwner Pattern = "Lists its 20 Pods by an index of owners"
	// GatewayMix is like a Gateway controller's reads: references, of which some are missing, and its own proxies.
	GatewayMix Pattern = "Gets, misses and Lists of five kinds"
)

// An app has these objects, and one Secret, in Namespace. Its Pods have AppLabel.
const (
	DeploymentsEach = 8
	PodsEach        = 20
	Namespace       = "default"
	AppLabel        = "app.kubernetes.io/instance"
)

// A change to the ConfigMap RoundName starts a round: it wakes as many Widgets as its entry RoundKeys says.
const (
	RoundName = "round"
	RoundKeys = "keys"
)

// WidgetName names the nth Widget.
func WidgetName(n int) string { return fmt.Sprintf("widget-%06d", n) }

// AppName names the nth app, and its Secret.
func AppName(n int) string { return fmt.Sprintf("shop-%04d", n) }

// PartName names an app's nth Deployment or Pod.
func PartName(app string, n int) string { return fmt.Sprintf("%s-part-%02d", app, n) }

// ReaderSpec is the reader's one argument, as JSON.
type ReaderSpec struct {
	Spec
	// Apps is how many there are. The Widgets are dealt out among them.
	Apps       int
	CacheBytes int64
	// IndexOwners adds the index that PodsByOwner needs.
	IndexOwners bool
}

// Heap is what the reader says of its memory, after a collection.
type Heap struct{ Live int }
