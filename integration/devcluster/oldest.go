package devcluster

// OldestVersion is the oldest release that the API server's --emulated-version accepts, three
// before its own.
const OldestVersion = "1.34"
