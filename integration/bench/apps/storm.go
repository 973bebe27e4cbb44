package apps

import (
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/testbed"
)

const stormWriters = 20

// Len counts the objects.
func (k *Kind) Len() int { return len(k.objects) }

// Storm changes every object once, as fast as etcd takes the writes.
func (k *Kind) Storm(t testbed.T) {
	writers, ctx := errgroup.WithContext(t.Context())
	for first := range stormWriters {
		writers.Go(func() error {
			return testbed.Run(ctx, func(t testbed.T) {
				for i := first; i < len(k.objects); i += stormWriters {
					k.objects[i].GetAnnotations()[load.EditAnnotation] = fmt.Sprintf("%d-%d", time.Now().UnixNano(), i)
					k.writer.Put(t, k.resource, k.objects[i])
				}
			})
		})
	}
	testbed.Must(t, writers.Wait())
}
