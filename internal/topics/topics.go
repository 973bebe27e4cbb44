// Package topics lets a worker learn which of its cached answers may be out of date, though the
// watcher does not know what it has cached. It guarantees:
//
//   - A change touches every topic of each read whose answer it alters.
//   - Topics are short hashes that name no object. Two may coincide, which only costs a needless read.
//   - A Table's size, and the length of what it reports, are bounded however much changes.
package topics

import (
	"encoding/binary"
	"hash/crc32"

	"k8s.io/apimachinery/pkg/types"
)

// Topic stands for something by which reads find objects. It is the same in every process.
type Topic uint16

// OfKey is the topic of a Get. key is as protocol.Key prints it.
func OfKey(key string) Topic { return of('k', key) }

// OfNamespace is a topic of every List in a namespace, or in all if that is "".
func OfNamespace(namespace string) Topic { return of('n', namespace) }

// OfLabel is a topic of a List that requires a label, in a namespace or in all.
func OfLabel(namespace, name, value string) Topic { return of('l', namespace, name, value) }

// OfOwner is a topic of a List by controlling owner.
func OfOwner(uid types.UID) Topic { return of('o', string(uid)) }

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func of(sort byte, parts ...string) Topic {
	text := append(make([]byte, 0, 128), sort)
	for _, part := range parts {
		text = append(append(text, part...), 0)
	}
	return Topic(crc32.Checksum(text, castagnoli))
}

// blockSize topics share a block, which is made when one of them is first touched.
const blockSize = 256

// Table says when each topic was last touched, by a number that rises with each change. Its zero value
// is ready. It is not safe for concurrent use.
type Table struct {
	blocks [1 << 16 / blockSize]*block
	// allAt is when all topics were last touched together.
	allAt uint64
}

type block struct {
	latest uint64
	at     [blockSize]uint64
}

// Touch notes a change that concerns a topic.
func (t *Table) Touch(topic Topic, at uint64) {
	b := t.blocks[topic/blockSize]
	if b == nil {
		b = &block{}
		t.blocks[topic/blockSize] = b
	}
	b.latest, b.at[topic%blockSize] = at, at
}

// TouchAll notes a change that may concern any topic.
func (t *Table) TouchAll(at uint64) { *t = Table{allAt: at} }

// TouchedAfter reports whether a topic has been touched since the given change.
func (t *Table) TouchedAfter(topic Topic, after uint64) bool {
	b := t.blocks[topic/blockSize]
	return t.allAt > after || (b != nil && b.at[topic%blockSize] > after)
}

// maxListed is the number of topics above which a list of them costs more than it spares.
const maxListed = 4096

// List gives, for another table's TouchListed, the topics that have been touched since the given
// change. all says that any may have been.
func (t *Table) List(after uint64) (list []byte, all bool) {
	if t.allAt > after {
		return nil, true
	}
	for i, b := range &t.blocks {
		if b == nil || b.latest <= after {
			continue
		}
		for j, at := range &b.at {
			if at > after {
				list = binary.BigEndian.AppendUint16(list, uint16(i*blockSize+j))
			}
		}
		if len(list) > 2*maxListed {
			return nil, true
		}
	}
	return list, false
}

// TouchListed takes what another table's List gave.
func (t *Table) TouchListed(list []byte, all bool, at uint64) {
	if all {
		t.TouchAll(at)
	}
	for ; len(list) >= 2; list = list[2:] {
		t.Touch(Topic(binary.BigEndian.Uint16(list)), at)
	}
}
