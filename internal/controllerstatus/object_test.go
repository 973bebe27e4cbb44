package controllerstatus

import (
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/validation"
)

func TestObjectNamesAreValidAndDistinct(t *testing.T) {
	hashed := Spec{Name: "a/b", Lease: defaultLease}.ObjectName()
	seen := map[string]Spec{}
	for _, lease := range []string{defaultLease, "other/crdbus-dispatcher", "crdbus-system/operator"} {
		for _, name := range []string{"sites", "Sites", "a/b", "a-b", "a.b", "*", "é", "-a-", hashed, strings.Repeat("a", 253), strings.Repeat("a", 254)} {
			spec := Spec{Name: name, Lease: lease}
			got := spec.ObjectName()
			if faults := validation.IsDNS1123Subdomain(got); len(faults) > 0 {
				t.Errorf("%+v gives %q: %v", spec, got, faults)
			}
			if other, taken := seen[got]; taken {
				t.Errorf("%+v and %+v both give %q", spec, other, got)
			}
			seen[got] = spec
		}
	}
	if seen["sites"] != (Spec{Name: "sites", Lease: defaultLease}) {
		t.Error("a plain name on the default bus is not kept")
	}
}
