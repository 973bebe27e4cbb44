package buscerts

import (
	"bytes"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
)

func TestNodesThatStartTogetherShareOneSet(t *testing.T) {
	for name, dir := range map[string]string{"missing": filepath.Join(t.TempDir(), "a", "certs"), "empty": t.TempDir()} {
		sets := make([]Set, 8)
		var nodes sync.WaitGroup
		for i := range sets {
			nodes.Go(func() {
				var err error
				if sets[i], err = InDir(dir, []string{"nats"}); err != nil {
					t.Errorf("%s directory: %v", name, err)
				}
			})
		}
		nodes.Wait()
		for _, set := range sets {
			if _, _, err := set.ServerTLS(); err != nil || !maps.EqualFunc(set, sets[0], bytes.Equal) {
				t.Errorf("%s directory: the sets differ, or are unusable: %v", name, err)
			}
		}
	}
}

func TestAnIncompleteSetIsAnErrorAndIsKept(t *testing.T) {
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "ca.crt"), []byte("mine"), 0o600); err != nil {
		t.Fatal(err)
	}
	set, err := InDir(dir, nil)
	if err != nil || string(set["ca.crt"]) != "mine" {
		t.Fatalf("got %q, %v", set, err)
	}
	if _, _, err := set.ServerTLS(); err == nil || !strings.Contains(err.Error(), "server.crt") {
		t.Errorf("got %v, want an error that names server.crt", err)
	}
}
