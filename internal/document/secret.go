package document

import "strings"

// lackingAnnotations ends the outline of a Secret whose annotations are not all there. No Go type has
// such a field, so decoding drops it.
const lackingAnnotations = `,"lacksAnnotations":true}`

// LackingAnnotations marks the outline of a Secret from which annotations have been removed.
func (d Document) LackingAnnotations() Document { return d[:len(d)-1] + lackingAnnotations }

// LacksAnnotations reports whether the Secret has annotations that this outline does not show.
func (d Document) LacksAnnotations() bool { return strings.HasSuffix(string(d), lackingAnnotations) }
