package client

import (
	"context"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/protocol"
)

var secretRef = protocol.Ref{Version: "v1", Kind: "Secret"}

const teamSecret = `{"metadata":{"namespace":"n","name":"a","uid":"a","resourceVersion":"1","labels":{"team":"a"}},"type":"mine"}`

// selectorWorld has one Secret, and an authorizer that allows a get, and only the lists that have a selector.
type selectorWorld struct{ world }

func (*selectorWorld) Read(context.Context, protocol.Read) (protocol.Answer, []string, error) {
	return protocol.Answer{CacheNews: protocol.CacheNews{Serial: 1, Serials: []uint64{1}}}, []string{teamSecret}, nil
}

func (*selectorWorld) RoundTrip(request *http.Request) (*http.Response, error) {
	code, body := http.StatusForbidden, ""
	if query := request.URL.Query(); query.Has("labelSelector") || query.Has("fieldSelector") {
		code, body = http.StatusOK, `{"items":[`+teamSecret+`]}`
	} else if strings.HasSuffix(request.URL.Path, "/secrets/a") {
		code, body = http.StatusOK, teamSecret
	}
	return &http.Response{StatusCode: code, Body: io.NopCloser(strings.NewReader(body))}, nil
}

func TestAListWithASelectorProvesNoWiderRight(t *testing.T) {
	for _, selector := range []ctrlclient.ListOption{
		ctrlclient.MatchingLabels{"team": "a"}, ctrlclient.MatchingFields{"type": "mine"}, ctrlclient.MatchingFields{"metadata.namespace": "n"},
	} {
		synctest.Test(t, func(t *testing.T) {
			c := startOn(t, &selectorWorld{}, secretRef).Kubernetes()
			var list corev1.SecretList
			equal(t, c.List(t.Context(), &list, selector), nil)
			equal(t, len(list.Items), 1)
			if err := c.List(t.Context(), &list); !apierrors.IsForbidden(err) {
				t.Errorf("after a List with %v, one of all Secrets gave %v", selector, err)
			}
		})
	}
}

func TestTheRightToGetSecretsIsNoRightToListThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := startOn(t, &selectorWorld{}, secretRef).Kubernetes()
		if err := c.List(t.Context(), &corev1.SecretList{}, ctrlclient.Limit(1)); !apierrors.IsForbidden(err) {
			t.Errorf("a short List gave %v", err)
		}
	})
}
