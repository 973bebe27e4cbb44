package mirror

import (
	"fmt"
	"testing"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/crdbus/crdbus/internal/document"
)

func TestEventsThatShareAVersionAreNeitherARestoreNorRepeated(t *testing.T) {
	var events []watchEvent
	for i, version := range []int{7, 7, 7, 8} {
		events = append(events, watchEvent{watch.Added, document.Document(fmt.Sprintf(`{"metadata":{"uid":"%d","resourceVersion":"%d"}}`, i, version))})
	}
	const seen = 2
	p := listedAt("5")
	for _, event := range events[:seen] {
		p.advance(event, event.doc.Summary())
	}
	p.doubted = true
	from, repeats := p.start(7)
	if from != "6" {
		t.Errorf("the watch starts from %s", from)
	}
	for i, event := range events {
		if news, err := repeats.take(event, event.doc.Summary()); err != nil || news != (i >= seen) {
			t.Errorf("event %d is news: %v, %v", i, news, err)
		}
	}
}
