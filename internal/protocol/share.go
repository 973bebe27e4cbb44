package protocol

import "hash/crc32"

// Share is one replica's part of a stretch of changes that several route at once. All the changes of
// one object are in the same share, which keeps them in order. The zero value is every change.
type Share struct {
	// Index counts from zero, and is below Of.
	Index uint32 `json:"index"`
	Of    uint32 `json:"of"`
	// Until is the sequence of the stretch's last change.
	Until uint64 `json:"until"`
}

// Whole reports whether the changes are not divided.
func (s Share) Whole() bool { return s.Of == 0 }

// Has reports whether an object's changes are in the share.
func (s Share) Has(key Key) bool {
	return s.Whole() || crc32.ChecksumIEEE([]byte(key.String()))%s.Of == s.Index
}

// EndsBy reports whether no change after a sequence is in the share.
func (s Share) EndsBy(sequence uint64) bool { return !s.Whole() && sequence >= s.Until }
