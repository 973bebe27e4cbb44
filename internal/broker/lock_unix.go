//go:build unix

package broker

import (
	"os"
	"syscall"
)

// lockExclusively holds until the file is closed or the process dies.
func lockExclusively(file *os.File) error {
	return syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
}
