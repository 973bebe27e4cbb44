//go:build !unix

package broker

import "os"

// lockExclusively does nothing where directories cannot be locked.
func lockExclusively(*os.File) error { return nil }
