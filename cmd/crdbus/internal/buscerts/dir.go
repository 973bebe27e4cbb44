package buscerts

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// InDir returns the set in dir, and generates it if dir is missing or empty.
func InDir(dir string, hosts []string) (Set, error) {
	set, err := readDir(dir)
	if err != nil || len(set) > 0 {
		return set, err
	}
	if set, err = Generate(hosts); err != nil {
		return nil, err
	}
	writeErr := writeDir(dir, set)
	// Another node may have got there first.
	if set, err = readDir(dir); len(set) > 0 {
		return set, err
	}
	return nil, errors.Join(writeErr, err)
}

func readDir(dir string) (Set, error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	set := Set{}
	for _, entry := range entries {
		if extension := filepath.Ext(entry.Name()); extension == ".crt" || extension == ".key" {
			if set[entry.Name()], err = os.ReadFile(filepath.Join(dir, entry.Name())); err != nil {
				return nil, err
			}
		}
	}
	return set, nil
}

// writeDir makes all of the set appear at once.
func writeDir(dir string, set Set) error {
	parent := filepath.Dir(filepath.Clean(dir))
	if err := os.MkdirAll(parent, 0o700); err != nil {
		return err
	}
	staging, err := os.MkdirTemp(parent, ".certificates-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(staging) }()
	for name, content := range set {
		if err := os.WriteFile(filepath.Join(staging, name), content, 0o600); err != nil {
			return err
		}
	}
	// Unlike os.Rename, this replaces an empty directory, and only an empty one.
	return syscall.Rename(staging, dir)
}
