package objects

import (
	"encoding"
	"reflect"
	"regexp"
	"sync"
	"unsafe"

	jsonv1 "github.com/goccy/go-json"
	"github.com/goccy/go-json/v2"
	utiljson "k8s.io/apimachinery/pkg/util/json"
)

// kubernetesRules are those of encoding/json, except that names are case-sensitive. The old wording of errors
// is left out because it costs a second pass, and no error of this decoder is shown.
var kubernetesRules = json.JoinOptions(
	jsonv1.DefaultOptionsV1(), json.MatchCaseInsensitiveNames(false), jsonv1.ReportErrorsWithLegacySemantics(false))

var withStringMaps = json.JoinOptions(kubernetesRules, json.WithUnmarshalers(json.UnmarshalFunc(decodeStringMap)))

// unmarshal decodes into the zero value that target points to, with the result that Kubernetes' own decoder gives.
// It tries a much quicker one first, and leaves to Kubernetes' every error, and the types on which the two could differ.
func unmarshal(text string, target any) error {
	if decodeQuickly(text, target) {
		return nil
	}
	reflect.ValueOf(target).Elem().SetZero()
	return utiljson.Unmarshal([]byte(text), target)
}

func decodeQuickly(text string, target any) (ok bool) {
	content, loose := target.(*map[string]any)
	if (loose && !hasOnlyShortIntegers(text)) || (!loose && !decodesAlike(reflect.TypeOf(target))) {
		return false
	}
	options := withStringMaps
	if loose {
		options = kubernetesRules // It has no such map, and any function would slow it.
	}
	// The decoder works on a copy of its input, so neither it nor an UnmarshalJSON method can change the text.
	if json.Unmarshal(unsafe.Slice(unsafe.StringData(text), len(text)), target, options) != nil {
		return false
	}
	if loose {
		withIntegers(*content)
	}
	return true
}

// hasOnlyShortIntegers reports whether every number in some JSON is written as an integer that a float64 holds exactly.
func hasOnlyShortIntegers(text string) bool {
	const exactDigits = 15
	for i, digits := 0, 0; i < len(text); i++ {
		switch c := text[i]; {
		case c >= '0' && c <= '9':
			if digits++; digits > exactDigits {
				return false
			}
			continue
		case digits > 0 && (c == '.' || c == 'e' || c == 'E'):
			return false
		case c == '"':
			for i++; i < len(text) && text[i] != '"'; i++ {
				if text[i] == '\\' {
					i++
				}
			}
		}
		digits = 0
	}
	return true
}

// withIntegers turns every float64 into an int64. It changes maps and slices in place.
func withIntegers(value any) (_ any, replaced bool) {
	switch value := value.(type) {
	case float64:
		return int64(value), true
	case map[string]any:
		for name, member := range value {
			if integer, replaced := withIntegers(member); replaced {
				value[name] = integer
			}
		}
	case []any:
		for i, element := range value {
			value[i], _ = withIntegers(element)
		}
	}
	return value, false
}

// alikeTypes remembers, by reflect.Type, what decodesAlike has found.
var alikeTypes sync.Map

// decodesAlike reports whether the two decoders are known to treat a type in the same way.
func decodesAlike(t reflect.Type) bool {
	alike, known := alikeTypes.Load(t)
	if !known {
		alike = isOrdinary(t, map[reflect.Type]bool{})
		alikeTypes.Store(t, alike)
	}
	return alike.(bool)
}

// ordinaryTag matches the json tags that every version of encoding/json reads in the same way.
var ordinaryTag = regexp.MustCompile(`^[\w$./-]*(,(omitempty|omitzero|inline))*$`)

func isOrdinary(t reflect.Type, seen map[reflect.Type]bool) bool {
	if seen[t] {
		return true
	}
	seen[t] = true
	if implements[json.UnmarshalerFrom](t) {
		return false // Only the quick decoder would call it.
	}
	if implements[json.Unmarshaler](t) {
		// Kubernetes' decoder overlooks the methods that a struct with no name gets from its embedded fields.
		return t.Name() != ""
	}
	if implements[encoding.TextUnmarshaler](t) {
		return false // They differ on null.
	}
	switch t.Kind() {
	case reflect.String:
		return t != reflect.TypeFor[jsonv1.Number]() // Only the quick decoder would take "" for a number.
	case reflect.Interface:
		return false // Only Kubernetes' decoder would store whole numbers as int64.
	case reflect.Pointer, reflect.Slice, reflect.Array:
		return isOrdinary(t.Elem(), seen)
	case reflect.Map:
		return t.Key().Kind() == reflect.String && !implements[encoding.TextUnmarshaler](t.Key()) && isOrdinary(t.Elem(), seen)
	case reflect.Struct:
		for field := range t.Fields() {
			tag := field.Tag.Get("json")
			ignored := tag == "-" || (!field.IsExported() && !field.Anonymous)
			if !ignored && (!ordinaryTag.MatchString(tag) || !isOrdinary(field.Type, seen)) {
				return false
			}
		}
	default:
	}
	return true
}

func implements[I any](t reflect.Type) bool {
	return reflect.PointerTo(t).Implements(reflect.TypeFor[I]())
}
