// Package rights finds out what a worker may read, so that a read from memory is one that the API server
// would have allowed. It confirms no right that the API server has not confirmed within the last 40 s.
package rights

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	authorizationclient "k8s.io/client-go/kubernetes/typed/authorization/v1"
)

const (
	// rightLifetime is how long the API server's word on a right is believed. The rest of a minute is for
	// the API server's own caches.
	rightLifetime = 40 * time.Second
	// failureLifetime is how long a review that failed is not repeated.
	failureLifetime = 5 * time.Second
)

// Verb is a way to read objects.
type Verb string

// These are the verbs that a worker reads with.
const (
	Get  Verb = "get"
	List Verb = "list"
)

// Right is the right to read the objects of a resource. An empty Namespace or Name stands for all.
type Right struct {
	Verb            Verb
	Namespace, Name string
}

// Rights knows whether the worker may read the objects of one resource. In each rightLifetime
// it asks at most once for the cluster and twice for a namespace, for each verb. It is safe for concurrent use.
type Rights struct {
	reviews  authorizationclient.AuthorizationV1Interface
	resource schema.GroupResource

	mu sync.RWMutex
	// provenUntil has the rights that the API server has shown the worker to have.
	provenUntil map[Right]time.Time
	// asked has the reviews, whether under way or answered.
	asked   map[question]*review
	sweptAt time.Time
}

// question asks whether the worker has a right or, with byName, to which names in the namespace it has it.
type question struct {
	Right
	byName bool
}

type review struct {
	done chan struct{}
	// until is when the question may be asked again. The mu of Rights guards it.
	until time.Time
}

// New sends no request.
func New(reviews authorizationclient.AuthorizationV1Interface, resource schema.GroupResource) *Rights {
	return &Rights{reviews: reviews, resource: resource, provenUntil: map[Right]time.Time{}, asked: map[question]*review{}}
}

// Prove notes that the API server allowed a request, which was sent no earlier than at.
func (r *Rights) Prove(right Right, at time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.provenUntil[right] = at.Add(rightLifetime)
	r.sweep(at)
}

// sweep forgets, now and then, the rights and reviews that have run out. It needs the lock.
func (r *Rights) sweep(now time.Time) {
	if now.Sub(r.sweptAt) < rightLifetime {
		return
	}
	r.sweptAt = now
	maps.DeleteFunc(r.provenUntil, func(_ Right, until time.Time) bool { return until.Before(now) })
	maps.DeleteFunc(r.asked, func(_ question, asked *review) bool { return asked.until.Before(now) })
}

// Has reports whether the worker has one of some rights. If not, or if nobody can tell, the read must go
// to the API server, which has the last word.
func (r *Rights) Has(ctx context.Context, anyOf ...Right) bool {
	if slices.ContainsFunc(anyOf, r.proven) {
		return true
	}
	for _, right := range anyOf {
		inNamespace := Right{Verb: right.Verb, Namespace: right.Namespace}
		questions := []question{{Right: Right{Verb: right.Verb}}, {Right: inNamespace}}
		if right.Namespace != "" && right.Name != "" {
			questions = append(questions, question{Right: inNamespace, byName: true})
		}
		for _, q := range questions {
			if r.ask(ctx, q); r.proven(right) {
				return true
			}
		}
	}
	return false
}

func (r *Rights) proven(right Right) bool {
	r.mu.RLock()
	defer r.mu.RUnlock()
	now := time.Now()
	return now.Before(r.provenUntil[Right{Verb: right.Verb}]) ||
		now.Before(r.provenUntil[Right{Verb: right.Verb, Namespace: right.Namespace}]) || now.Before(r.provenUntil[right])
}

// ask returns once a question has a recent answer. Callers who ask at once share one request.
func (r *Rights) ask(ctx context.Context, q question) {
	now := time.Now()
	r.mu.Lock()
	latest := r.asked[q]
	if latest != nil && now.Before(latest.until) {
		r.mu.Unlock()
		select {
		case <-latest.done:
		case <-ctx.Done():
		}
		return
	}
	latest = &review{done: make(chan struct{}), until: now.Add(rightLifetime)}
	r.asked[q] = latest
	r.sweep(now)
	r.mu.Unlock()
	defer close(latest.done)

	granted, err := r.review(ctx, q)
	for _, right := range granted {
		r.Prove(right, now)
	}
	if err != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		latest.until = now
		if ctx.Err() == nil { // The end of this caller's time says nothing of the API server.
			latest.until = time.Now().Add(failureLifetime)
		}
	}
}

func (r *Rights) review(ctx context.Context, q question) (granted []Right, _ error) {
	if q.byName {
		return r.reviewNames(ctx, q.Right)
	}
	answer, err := r.reviews.SelfSubjectAccessReviews().Create(ctx, &authorizationv1.SelfSubjectAccessReview{
		Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &authorizationv1.ResourceAttributes{
			Verb: string(q.Verb), Group: r.resource.Group, Resource: r.resource.Resource, Namespace: q.Namespace,
		}},
	}, metav1.CreateOptions{})
	if err != nil || !answer.Status.Allowed {
		return nil, err
	}
	return []Right{q.Right}, nil
}

// reviewNames finds the rights that rules give by resourceNames. It believes no incomplete answer,
// since an authorizer that cannot list its rules may deny what another's rules allow.
func (r *Rights) reviewNames(ctx context.Context, right Right) (granted []Right, _ error) {
	answer, err := r.reviews.SelfSubjectRulesReviews().Create(ctx, &authorizationv1.SelfSubjectRulesReview{
		Spec: authorizationv1.SelfSubjectRulesReviewSpec{Namespace: right.Namespace},
	}, metav1.CreateOptions{})
	if err != nil || answer.Status.Incomplete {
		return nil, err
	}
	covers := func(values []string, wanted string) bool {
		return slices.Contains(values, wanted) || slices.Contains(values, rbacv1.ResourceAll)
	}
	for _, rule := range answer.Status.ResourceRules {
		if !covers(rule.Verbs, string(right.Verb)) || !covers(rule.APIGroups, r.resource.Group) || !covers(rule.Resources, r.resource.Resource) {
			continue
		}
		for _, name := range rule.ResourceNames {
			if name != "" {
				granted = append(granted, Right{right.Verb, right.Namespace, name})
			}
		}
	}
	return granted, nil
}
