package syncer

import (
	"errors"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

var errStranded = errors.New("it is kept, because the reply moves it to a namespace that does not exist")

// newcomers are the desired children that are not observed. One that has the name of a child which
// the reply leaves out may be that child with a mistake in it, and then deleting the old one would lose it.
type newcomers struct {
	// ineffective holds, by name, those that cannot become children of the parent.
	ineffective map[string][]*child
	// arriving holds the others, by kind and name.
	arriving map[kindAndName][]*child
}

type kindAndName struct {
	schema.GroupKind
	name string
}

func (p *pass) newcomers(children []*child) newcomers {
	n := newcomers{map[string][]*child{}, map[kindAndName][]*child{}}
	for _, c := range children {
		switch key := (kindAndName{c.id.GroupKind, c.id.Name}); {
		case p.observed[c.id] != nil:
		case !c.kind.writable() || !p.withinReach(c):
			n.ineffective[c.id.Name] = append(n.ineffective[c.id.Name], c)
		default:
			n.arriving[key] = append(n.arriving[key], c)
		}
	}
	return n
}

// misspell reports whether the reply seems to mean an observed child by one that cannot take effect.
// That one has its name, and either its Kind or an unknown Kind in its group.
func (n newcomers) misspell(old childID) bool {
	return slices.ContainsFunc(n.ineffective[old.Name], func(c *child) bool {
		unknown := !c.kind.writable() && !c.kind.declared
		return strings.EqualFold(c.id.Kind, old.Kind) || unknown && c.id.Group == old.Group
	})
}

// move reports whether the reply adds a namesake of an observed child in another namespace.
func (n newcomers) move(old childID) bool {
	return len(n.arriving[kindAndName{old.GroupKind, old.Name}]) > 0
}

// strand reports whether such a namesake has no namespace to be in. Call it once they have been written.
func (n newcomers) strand(old childID) bool {
	return slices.ContainsFunc(n.arriving[kindAndName{old.GroupKind, old.Name}], func(c *child) bool { return c.homeless })
}

// lacksNamespace reports whether a create failed because its namespace is not given or does not exist.
func lacksNamespace(err error) bool {
	if refusal, ok := errors.AsType[*apierrors.StatusError](err); ok && apierrors.IsNotFound(err) {
		details := refusal.Status().Details
		return details != nil && details.Kind == "namespaces"
	}
	return errors.Is(err, errNoNamespace)
}
