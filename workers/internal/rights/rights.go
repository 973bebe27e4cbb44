// Package rights finds out what a worker may read, so that a read from memory is one that the API
// server would have allowed. It guarantees:
//
//   - A right that was revoked stops counting within a minute.
//   - Nobody waits for a review. Until one has allowed a read, the read counts as forbidden.
//   - Only rights that are asked about are reviewed, one at a time, and each at most twice a minute.
package rights

import (
	"context"
	"maps"
	"sync"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	authorization "k8s.io/client-go/kubernetes/typed/authorization/v1"
)

const (
	// A review counts for lifetime from when it was sent. A use after renewAfter has it repeated.
	lifetime, renewAfter = 50 * time.Second, 30 * time.Second
	reviewTimeout        = 10 * time.Second
	// maxWaiting bounds the reviews that wait their turn. Any other is asked for again by a later read.
	maxWaiting = 256
)

// right is a verb on every object of a resource in a namespace, or in all if that is empty.
type right struct {
	verb      string
	resource  schema.GroupResource
	namespace string
}

type verdict struct {
	allowed bool
	// sentAt is zero until the first review has ended. pending says that another has been asked for.
	sentAt  time.Time
	pending bool
}

// Reviews keeps the answers to SelfSubjectAccessReviews. It is safe for concurrent use.
type Reviews struct {
	server  authorization.SelfSubjectAccessReviewInterface
	waiting chan right

	mu       sync.Mutex
	verdicts map[right]verdict
	sweptAt  time.Time
}

// New sends nothing until Run.
func New(server authorization.SelfSubjectAccessReviewInterface) *Reviews {
	return &Reviews{server: server, waiting: make(chan right, maxWaiting), verdicts: map[right]verdict{}}
}

// Allow reports whether the worker is known to have a verb on every object of a resource in a
// namespace. The empty namespace stands for all, and for a resource that has none.
func (r *Reviews) Allow(verb string, resource schema.GroupResource, namespace string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	// One review for the whole cluster spares most workers one for each namespace.
	allowed, known := r.lookUp(right{verb, resource, ""})
	if known && !allowed && namespace != "" {
		allowed, _ = r.lookUp(right{verb, resource, namespace})
	}
	return allowed
}

// lookUp asks for a review if one is due. It needs the lock.
func (r *Reviews) lookUp(asked right) (allowed, known bool) {
	last := r.verdicts[asked]
	age := time.Since(last.sentAt)
	if age > renewAfter && !last.pending {
		select {
		case r.waiting <- asked:
			last.pending = true
			r.verdicts[asked] = last
		default:
		}
	}
	return last.allowed && age < lifetime, age < lifetime
}

// Run makes the reviews until ctx ends.
func (r *Reviews) Run(ctx context.Context) {
	for {
		select {
		case asked := <-r.waiting:
			r.record(asked, r.review(ctx, asked))
		case <-ctx.Done():
			return
		}
	}
}

// review takes a failure for a denial, which only sends reads to the API server.
func (r *Reviews) review(ctx context.Context, asked right) verdict {
	ctx, cancel := context.WithTimeout(ctx, reviewTimeout)
	defer cancel()
	sentAt := time.Now()
	review, err := r.server.Create(ctx, &authorizationv1.SelfSubjectAccessReview{
		Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &authorizationv1.ResourceAttributes{
			Verb: asked.verb, Group: asked.resource.Group, Resource: asked.resource.Resource, Namespace: asked.namespace,
		}},
	}, metav1.CreateOptions{})
	return verdict{allowed: err == nil && review.Status.Allowed, sentAt: sentAt}
}

func (r *Reviews) record(asked right, answer verdict) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.verdicts[asked] = answer
	if time.Since(r.sweptAt) > lifetime {
		r.sweptAt = time.Now()
		maps.DeleteFunc(r.verdicts, func(_ right, v verdict) bool { return !v.pending && time.Since(v.sentAt) > lifetime })
	}
}
