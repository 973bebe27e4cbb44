// Package digest gives short names to lists of strings. The same list has the same name in every
// process and every release, which matters because some of the names are stored.
package digest

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
)

// Of gives 16 hexadecimal digits.
func Of(parts ...string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", parts))
	return hex.EncodeToString(sum[:8])
}
