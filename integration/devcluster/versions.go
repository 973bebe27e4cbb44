package devcluster

// The Kubernetes versions that tests run on, which are those that crdbus supports.
const (
	// OldestVersion is the oldest release that the API server's --emulated-version accepts, three
	// before its own.
	OldestVersion = "1.34"
	// OwnVersion is the API server's own.
	OwnVersion = "1.37"
)
