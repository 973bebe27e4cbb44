package cache

import (
	"reflect"
	"time"
)

// These approximate what the runtime spends beyond the bytes that a value needs.
const (
	allocationOverhead = 8
	mapOverhead        = 48
	// A map's slots come in groups of this many, and a map is on average two thirds full.
	mapGroup = 8
)

var timeType = reflect.TypeFor[time.Time]()

// heapSize estimates the memory that a decoded object keeps alive, besides the value itself. Such an
// object is a tree, but for the time zones that its times share with all others.
func heapSize(value reflect.Value) (bytes int) {
	switch value.Kind() {
	case reflect.String:
		return value.Len() + allocationOverhead*min(value.Len(), 1)
	case reflect.Pointer, reflect.Interface:
		if value.IsNil() {
			return 0
		}
		return allocationOverhead + int(value.Elem().Type().Size()) + heapSize(value.Elem())
	case reflect.Struct:
		if value.Type() == timeType {
			return 0
		}
		for i := range value.NumField() {
			bytes += heapSize(value.Field(i))
		}
	case reflect.Slice:
		bytes = value.Cap() * int(value.Type().Elem().Size())
		if value.Type().Elem().Kind() != reflect.Uint8 {
			for i := range value.Len() {
				bytes += heapSize(value.Index(i))
			}
		}
	case reflect.Map:
		if value.IsNil() {
			return 0
		}
		slot := int(value.Type().Key().Size()+value.Type().Elem().Size()) + 1
		bytes = mapOverhead + max(value.Len()*3/2, mapGroup)*slot
		for entries := value.MapRange(); entries.Next(); {
			bytes += heapSize(entries.Key()) + heapSize(entries.Value())
		}
	}
	return bytes
}
