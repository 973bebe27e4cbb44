package rights

import (
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes/typed/authorization/v1/fake"
	clienttesting "k8s.io/client-go/testing"
)

// authorizer allows the namespace "open", and in any other gives its rules.
type authorizer struct {
	clienttesting.Fake
	rules authorizationv1.SubjectRulesReviewStatus
	err   error
}

func newAuthorizer() (*authorizer, *Rights) {
	a := &authorizer{}
	a.AddReactor("create", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		object := action.(clienttesting.CreateAction).GetObject()
		switch review := object.(type) {
		case *authorizationv1.SelfSubjectAccessReview:
			review.Status.Allowed = review.Spec.ResourceAttributes.Namespace == "open"
		case *authorizationv1.SelfSubjectRulesReview:
			review.Status = a.rules
		}
		return true, object, a.err
	})
	return a, New(&fake.FakeAuthorizationV1{Fake: &a.Fake}, schema.GroupResource{Resource: "secrets"})
}

func TestANamespaceIsReviewedOnceForAllItsSecrets(t *testing.T) {
	a, rights := newAuthorizer()
	for i := range 50 {
		for namespace, want := range map[string]bool{"open": true, "closed": false} {
			if got := rights.Has(t.Context(), Right{Verb: Get, Namespace: namespace, Name: fmt.Sprint(i)}); got != want {
				t.Fatalf("in %s, Has gave %t", namespace, got)
			}
		}
	}
	if got := len(a.Actions()); got != 4 {
		t.Errorf("%d reviews, but want one for the cluster, one for each namespace, and one of rules", got)
	}
}

func TestOnlyCompleteRulesThatNameASecretGiveTheRightToIt(t *testing.T) {
	for _, test := range []struct {
		verb, group, resource, name string
		incomplete, want            bool
	}{
		{"get", "", "secrets", "a", false, true},
		{"*", "*", "*", "a", false, true},
		{"get", "", "secrets", "a", true, false},
		{"get", "", "secrets", "b", false, false},
		{"get", "", "secrets", "", false, false},
		{"list", "", "secrets", "a", false, false},
		{"get", "apps", "secrets", "a", false, false},
		{"get", "", "configmaps", "a", false, false},
	} {
		a, rights := newAuthorizer()
		a.rules = authorizationv1.SubjectRulesReviewStatus{Incomplete: test.incomplete, ResourceRules: []authorizationv1.ResourceRule{
			{Verbs: []string{test.verb}, APIGroups: []string{test.group}, Resources: []string{test.resource}, ResourceNames: []string{test.name}},
		}}
		if got := rights.Has(t.Context(), Right{Verb: Get, Namespace: "ns", Name: "a"}); got != test.want {
			t.Errorf("%+v: Has gave %t", test, got)
		}
	}
}

func TestARightLapsesWhileReviewsFailAndReturnsSoonAfter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, rights := newAuthorizer()
		right := Right{Verb: List, Namespace: "open"}
		expect := func(after time.Duration, want bool) {
			t.Helper()
			time.Sleep(after)
			if got := rights.Has(t.Context(), right); got != want {
				t.Fatalf("Has gave %t", got)
			}
		}
		a.err = errors.New("the API server is down")
		rights.Prove(right, time.Now())
		expect(30*time.Second, true)
		expect(15*time.Second, false)
		a.err = nil
		expect(6*time.Second, true)
	})
}

func TestRefusalsAreForgotten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, rights := newAuthorizer()
		for i := range 100 {
			rights.Has(t.Context(), Right{Verb: List, Namespace: fmt.Sprint(i)})
			time.Sleep(rightLifetime / 2)
		}
		if kept := len(rights.asked); kept > 6 {
			t.Errorf("%d reviews are kept", kept)
		}
	})
}
