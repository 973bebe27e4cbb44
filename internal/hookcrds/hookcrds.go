// Package hookcrds holds the definitions of CompositeController, DecoratorController and
// ControllerRevision. They accept the objects that Metacontroller's own definitions accept, so
// either set serves both programs.
package hookcrds

import "embed"

// Files holds one YAML file for each definition.
//
//go:embed *.yaml
var Files embed.FS
