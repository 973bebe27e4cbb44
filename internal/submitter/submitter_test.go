package submitter

import (
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestSealCoversOnlyWhatThePolicyChecked(t *testing.T) {
	marked := map[string]string{UnverifiedAnnotation: "true"}
	for name, test := range map[string]struct {
		markedThrough string
		wrapper       metav1.ObjectMeta
		want          bool
	}{
		"after a first install":            {"", metav1.ObjectMeta{ResourceVersion: "5"}, true},
		"written after the marking":        {"99", metav1.ObjectMeta{ResourceVersion: "100"}, true},
		"marked":                           {"99", metav1.ObjectMeta{ResourceVersion: "100", Annotations: marked}, false},
		"from a cache that lacks the mark": {"99", metav1.ObjectMeta{ResourceVersion: "98"}, false},
		"with a version that has no order": {"99", metav1.ObjectMeta{ResourceVersion: "x"}, false},
	} {
		if got := (Seal{MarkedThrough: test.markedThrough}).Covers(&test.wrapper); got != test.want {
			t.Errorf("a wrapper %s: got %t, want %t", name, got, test.want)
		}
	}
}
