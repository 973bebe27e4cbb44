package syncer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

var errStranded = errors.New("it is kept, because the reply moves it to a namespace where it could not be created")

// newcomers are the desired children that are not observed. One that has the name of a child which
// the reply leaves out may be that child with a mistake in it, and then deleting the old one would lose it.
type newcomers struct {
	// ineffective holds, by name, those that cannot become children of the parent.
	ineffective map[string][]*child
	// arriving holds the others, by kind and name.
	arriving map[kindAndName][]*child
	// ofKind holds the same children as arriving, by kind.
	ofKind map[schema.GroupKind][]*child
}

type kindAndName struct {
	schema.GroupKind
	name string
}

func (p *pass) newcomers(children []*child) newcomers {
	n := newcomers{map[string][]*child{}, map[kindAndName][]*child{}, map[schema.GroupKind][]*child{}}
	for _, c := range children {
		switch key := (kindAndName{c.id.GroupKind, c.id.Name}); {
		case p.observed[c.id] != nil:
		case !c.kind.writable() || !p.withinReach(c):
			n.ineffective[c.id.Name] = append(n.ineffective[c.id.Name], c)
		default:
			n.arriving[key] = append(n.arriving[key], c)
			n.ofKind[key.GroupKind] = append(n.ofKind[key.GroupKind], c)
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

// moves returns the namesakes of an observed child that the reply adds in other namespaces.
func (n newcomers) moves(old childID) []*child {
	return n.arriving[kindAndName{old.GroupKind, old.Name}]
}

// checkMove fails unless every such namesake has been written, or lacks only the node ports or cluster IP
// that the old children hold. Call it after the writes.
func (p *pass) checkMove(ctx context.Context, namesakes []*child, old []*unstructured.Unstructured) error {
	for _, c := range namesakes {
		if c.written {
			continue
		}
		if c.id.GroupKind != serviceKind || !c.invalid || p.rehearseCreate(ctx, p.asCreated(c), old...) != nil {
			return errStranded
		}
	}
	return nil
}

// checkReplacements fails if a dry run shows that a newcomer is invalid. It may be meant to replace
// any of the old children of its kind, as when a name holds a hash of the content.
func (p *pass) checkReplacements(ctx context.Context, arriving []*child, old []*unstructured.Unstructured) error {
	if terminating(p.parent) {
		return nil // its children are going anyway, and a finalize hook may wait for that
	}
	rehearsals := make([]func() error, len(arriving))
	for i, c := range arriving {
		rehearsals[i] = func() error {
			if c.kind.Namespaced && c.id.Namespace == "" || isMalformed(p.rehearseCreate(ctx, p.asCreated(c), old...)) {
				return fmt.Errorf("it is kept, because %s, which may be meant to replace it, is invalid", c.id)
			}
			return nil
		}
	}
	if refusals := concurrently(rehearsals); len(refusals) > 0 {
		return refusals[0]
	}
	return nil
}

// isMalformed reports whether the API server refused an object for its own content. A quota or an
// admission webhook may refuse one only because the old child is still there.
func isMalformed(err error) bool {
	refused := apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) || apierrors.IsRequestEntityTooLargeError(err)
	return refused && !strings.HasPrefix(err.Error(), "admission webhook ")
}
