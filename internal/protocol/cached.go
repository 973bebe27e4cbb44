package protocol

// Cached is the part of a Read that says what the worker's cache has of the kind. Its numbers are
// serials: a store counts its changes, and gives each version of an object the number of the change
// that stored it. They mean something only within one watch.
type Cached struct {
	Watch WatchID `json:"watch"`
	// Serial is how far the cache has been told of changes.
	Serial uint64 `json:"serial"`
	// Answered is when this same read was last answered, if the cache still has any of its objects. The
	// bodies that have not changed since are left empty. If one has been evicted, the worker asks again with zero.
	Answered uint64 `json:"answered,omitempty"`
}

// CacheNews is the part of an Answer that keeps the worker's cache true.
type CacheNews struct {
	// Serial is that of the store's last change.
	Serial uint64 `json:"serial,omitempty"`
	// Serials has an entry for each body, which is zero if there is no such object.
	Serials []uint64 `json:"serials,omitempty"`
	// Touched lists the topics of the changes after Cached.Serial, unless AllTouched says that they are too many.
	Touched    []byte `json:"touched,omitempty"`
	AllTouched bool   `json:"allTouched,omitempty"`
}
