// Package filelock takes locks that the operating system gives up when their process dies.
package filelock

import "os"

// Lock fails at once if another open file has the lock, which holds until file is closed. Where files
// cannot be locked, it fails with errors.ErrUnsupported.
func Lock(file *os.File) error { return lock(file) }
