package bus

import (
	"strings"
	"testing"
)

func TestTokensAreSafeAndDistinct(t *testing.T) {
	texts := []string{"", "%", ".", "_", "a.b", "a_b", "a..b", "*", ">", "a b", "a\r\nPUB x", "system:node", "é", "%2A",
		strings.Repeat("a", 253), strings.Repeat(":", 253), strings.Repeat(":", 254)}
	seen := map[string]string{}
	for _, text := range texts {
		got := token(text)
		if got == "" || len(got) > maxToken || strings.ContainsAny(got, ".*> \t\r\n") {
			t.Errorf("token(%q) = %q", text, got)
		}
		if other, taken := seen[got]; taken {
			t.Errorf("%q and %q both give %q", text, other, got)
		}
		seen[got] = text
	}
}
