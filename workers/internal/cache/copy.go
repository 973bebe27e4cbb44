package cache

import (
	"reflect"
	"sync"

	"k8s.io/apimachinery/pkg/runtime"
)

// copiers has, for each pointer type, its method DeepCopyInto, or the zero Value.
var copiers sync.Map

// copyInto replaces all that is in target with a deep copy of source, which is of the same type.
func copyInto(source, target runtime.Object) {
	into := reflect.ValueOf(target)
	copier := copierOf(into.Type())
	if !copier.IsValid() {
		into.Elem().Set(reflect.ValueOf(source.DeepCopyObject()).Elem())
		return
	}
	// This spares DeepCopyObject's allocation of the outermost struct, which is the largest part of a Pod.
	into.Elem().SetZero()
	copier.Call([]reflect.Value{reflect.ValueOf(source), into})
}

func copierOf(pointer reflect.Type) reflect.Value {
	if known, ok := copiers.Load(pointer); ok {
		return known.(reflect.Value)
	}
	var copier reflect.Value
	// A method that comes from an embedded field takes that field's type, and copies only that field.
	if method, ok := pointer.MethodByName("DeepCopyInto"); ok && method.Type.NumIn() == 2 && method.Type.In(1) == pointer {
		copier = method.Func
	}
	copiers.Store(pointer, copier)
	return copier
}
