package cache

import (
	"math/bits"
	"reflect"
)

// These are facts of Go's runtime.
const (
	// An allocation above largestClass takes whole pages.
	smallestBlock, largestClass, pageSize = 16, 32 << 10, 8 << 10
	// A map has a header, and slots that come in groups. Past one group it has a table, of which seven
	// eighths may be full, and which doubles.
	mapHeader, mapTable, groupSlots = 48, 48, 8
)

// allocated is about the most that the runtime spends on an allocation of some size.
func allocated(size int) int {
	if size > largestClass {
		return roundUp(size, pageSize)
	}
	if size > 256 {
		size += size / 8 // The size classes are about this far apart.
	}
	return roundUp(size, smallestBlock)
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

func mapSize(value reflect.Value) int {
	slot := int(value.Type().Key().Size()+value.Type().Elem().Size()) + 1
	switch count := value.Len(); {
	case count == 0:
		return mapHeader
	case count <= groupSlots:
		return mapHeader + allocated(groupSlots*slot)
	default:
		return mapHeader + mapTable + allocated(slot<<bits.Len(uint(count*8/7-1)))
	}
}

// heapSize estimates the memory that a decoded object keeps alive, besides the value itself. Such an
// object is a tree, as long as the unexported pointers to structs are left out. Those lead to what
// all objects share, such as a time's zone or a protobuf message's descriptor, which has cycles.
func heapSize(value reflect.Value) (bytes int) {
	switch value.Kind() {
	case reflect.String:
		return allocated(value.Len())
	case reflect.Pointer, reflect.Interface:
		if value.IsNil() || isHiddenStruct(value) {
			return 0
		}
		return allocated(int(value.Elem().Type().Size())) + heapSize(value.Elem())
	case reflect.Struct:
		for i := range value.NumField() {
			bytes += heapSize(value.Field(i))
		}
	case reflect.Slice:
		bytes = allocated(value.Cap() * int(value.Type().Elem().Size()))
		if value.Type().Elem().Kind() != reflect.Uint8 {
			for i := range value.Len() {
				bytes += heapSize(value.Index(i))
			}
		}
	case reflect.Map:
		if value.IsNil() {
			return 0
		}
		bytes = mapSize(value)
		for entries := value.MapRange(); entries.Next(); {
			bytes += heapSize(entries.Key()) + heapSize(entries.Value())
		}
	}
	return bytes
}

// isHiddenStruct reports whether a value is a pointer to a struct that was reached through an unexported field.
func isHiddenStruct(value reflect.Value) bool {
	return !value.CanInterface() && value.Kind() == reflect.Pointer && value.Elem().Kind() == reflect.Struct
}
