// Package manifest reads Kubernetes objects from files, folders and standard input.
//
// It reads everything or nothing: one bad document fails the whole read, with its file and line.
// Values mean what they mean to kubectl. Line endings, a byte order mark, UTF-16, comments,
// anchors and empty documents make no difference, and a List stands for its items.
package manifest

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

// maxFileBytes stops a device or a stray archive from filling memory.
const maxFileBytes = 256 << 20

var extensions = []string{".yaml", ".yml", ".json"}

// Position is a place in a file.
type Position struct {
	File string
	Line int
}

func (p Position) String() string { return fmt.Sprintf("%s:%d", p.File, p.Line) }

// Object has an apiVersion, a kind and a name. Position is where its document starts.
type Object struct {
	*unstructured.Unstructured
	Position Position
}

// Source names what to read, as kubectl's -f and -R do.
type Source struct {
	// Paths are files, folders, or "-" for Stdin.
	Paths     []string
	Recursive bool
	Stdin     io.Reader
}

// Read returns the objects in the order given; a folder is read in lexical order. Finding no
// object at all is an error.
func (s Source) Read() ([]Object, error) {
	objects, err := s.read(nil)
	if err == nil && len(objects) == 0 {
		return nil, s.foundNo("objects")
	}
	return objects, err
}

func (s Source) foundNo(what string) error {
	return fmt.Errorf("no %s in %s (a folder is searched for %s files, and its subfolders only with -R)",
		what, strings.Join(s.Paths, ", "), strings.Join(extensions, ", "))
}

// skipFunc reports whether to leave out a file that was found in a folder. A nil one leaves out none.
type skipFunc func(name, text string) bool

func (s Source) read(skip skipFunc) ([]Object, error) {
	var objects []Object
	for _, path := range s.Paths {
		found, err := s.readPath(path, skip)
		if err != nil {
			return nil, err
		}
		objects = append(objects, found...)
	}
	return objects, nil
}

func (s Source) readPath(path string, skip skipFunc) ([]Object, error) {
	if path == "-" {
		return Parse("<stdin>", s.Stdin)
	}
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	if !info.IsDir() {
		return readFile(path, nil)
	}
	var objects []Object
	// The separator makes WalkDir follow a path that is itself a link to a folder.
	root := path + string(filepath.Separator)
	err = filepath.WalkDir(root, func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && name != root && !s.Recursive:
			return filepath.SkipDir
		case entry.IsDir() || !slices.Contains(extensions, strings.ToLower(filepath.Ext(name))):
			return nil
		}
		found, err := readFile(name, skip)
		objects = append(objects, found...)
		return err
	})
	return objects, err
}

func readFile(name string, skip skipFunc) ([]Object, error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	text, err := readText(name, file)
	if err = errors.Join(err, file.Close()); err != nil || (skip != nil && skip(name, text)) {
		return nil, err
	}
	return parseText(name, text)
}
