package document

import "testing"

func TestAnOutlineKeepsOnlyWhatIsRouted(t *testing.T) {
	const doc = `{"kind":"K","metadata":{"name":"a","resourceVersion":"1","labels":{"k":"v","l":"w"},"annotations":{"a.b":"c","d":"e"}},` +
		`"spec":{"class":{"on":true,"size":1},"ports":[80],"other":"x"},"status":{}}`
	paths := []string{"spec.class.on", "spec.ports.0", "spec.unset.name", "metadata.labels.k", `metadata.annotations.a\.b`}
	const want = `{"metadata":{"name":"a","labels":{"k":"v","l":"w"},"annotations":{"a.b":"c"}},"spec":{"class":{"on":true},"ports":[80]}}`
	if got := NewOutliner(paths).Outline(doc); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
