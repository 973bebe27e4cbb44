// Package crds is for programs that serve hooks and install the hook CRDs themselves, instead of
// running `crdbus install`.
package crds

import "github.com/crdbus/crdbus/internal/hookcrds"

// Files holds one YAML file each for CompositeController, DecoratorController and ControllerRevision.
var Files = hookcrds.Files
