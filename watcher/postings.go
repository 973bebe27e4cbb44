package watcher

import (
	"cmp"
	"iter"
	"strings"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/third_party/forked/golang/btree"

	"github.com/crdbus/crdbus/internal/document"
)

// term is something that objects are looked up by.
type term struct{ name, value string }

// ownerTerm cannot be a label's term, since no label has an empty name.
func ownerTerm(uid types.UID) term { return term{value: string(uid)} }

func termsOf(doc document.Document) []term {
	terms := []term{ownerTerm(doc.Summary().Owner.UID)}
	for name, value := range doc.Labels() {
		terms = append(terms, term{name, value})
	}
	return terms
}

type posting struct {
	term
	object *object
}

// postings orders objects by term, then by key as the API server does, so that the objects of one
// term in one namespace are adjacent.
type postings struct{ tree *btree.BTree[posting] }

func newPostings() postings {
	return postings{btree.New(16, func(a, b posting) bool {
		if a.term == b.term {
			return a.object.key < b.object.key
		}
		return cmp.Or(strings.Compare(a.name, b.name), strings.Compare(a.value, b.value)) < 0
	})}
}

func (p postings) add(t term, o *object)    { p.tree.ReplaceOrInsert(posting{t, o}) }
func (p postings) remove(t term, o *object) { p.tree.Delete(posting{t, o}) }

// snapshot is a lazy copy. Taking it counts as a write; reading it needs no lock.
func (p postings) snapshot() postings { return postings{p.tree.Clone()} }

func (p postings) get(key string) *object {
	found, _ := p.tree.Get(posting{object: &object{key: key}})
	return found.object
}

// each yields the objects of a term whose keys have a prefix and come after a key.
func (p postings) each(t term, prefix, after string) iter.Seq[*object] {
	return func(yield func(*object) bool) {
		p.tree.AscendGreaterOrEqual(posting{t, &object{key: max(prefix, after+"\x00")}}, func(next posting) bool {
			return next.term == t && strings.HasPrefix(next.object.key, prefix) && yield(next.object)
		})
	}
}

// rarest picks a term with few objects, in time proportional to the fewest.
func (p postings) rarest(terms []term, prefix string) term {
	for bound := 16; len(terms) > 1; bound *= 4 {
		for _, t := range terms {
			count := 0
			for range p.each(t, prefix, "") {
				if count++; count == bound {
					break
				}
			}
			if count < bound {
				return t
			}
		}
	}
	return terms[0]
}
