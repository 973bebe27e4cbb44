package election

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"

	"github.com/crdbus/crdbus/internal/filelock"
)

// lockDir gives evidence of death to candidates that have no bus in common, such as a standalone
// operator and the process that replaces it. Each locks a file of its own for as long as it lives. An empty
// lockDir, or one that cannot be used, gives no evidence, and the Lease is then waited out.
type lockDir string

func (d lockDir) path(identity string) string {
	return filepath.Join(string(d), fmt.Sprintf("crdbus-candidate-%x.lock", sha256.Sum256([]byte(identity))))
}

// hold must be called before the candidate first claims the Lease.
func (d lockDir) hold(identity string) (release func()) {
	if d == "" {
		return func() {}
	}
	file, err := os.OpenFile(d.path(identity), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return func() {}
	}
	release = func() {
		d.clear(identity)
		_ = file.Close()
	}
	if filelock.Lock(file) != nil {
		release()
	}
	return release
}

// provesDead reports whether a candidate's file is here, and is not locked.
func (d lockDir) provesDead(identity string) bool {
	if d == "" {
		return false
	}
	file, err := os.OpenFile(d.path(identity), os.O_RDWR, 0)
	if err != nil {
		return false
	}
	defer file.Close()
	return filelock.Lock(file) == nil
}

func (d lockDir) clear(identity string) {
	if d != "" {
		_ = os.Remove(d.path(identity)) // A file that stays is empty, and names nobody who can lead.
	}
}
