package load

import "time"

// Routing is the Go code that the operator integration/bench/router puts the changes of Pods through.
type Routing string

// The predicate passes one update in ten. The map functions give the first Deployment of the Pod's app.
const (
	ForWithPredicate Routing = "For with a predicate"
	WatchesWithMap   Routing = "Watches with a map function"
	WatchesSlowly    Routing = "Watches with a map function that waits 3 ms"
)

// SlowMapTakes is the time of one call under WatchesSlowly. An update makes two.
const SlowMapTakes = 3 * time.Millisecond

// EditAnnotation has the number of a storm's edit.
const EditAnnotation = "example.com/edit"

// RouterSpec is the router's one argument, as JSON. Its Stats count events, and not reconciles.
type RouterSpec struct {
	Spec
	Routing Routing
}
