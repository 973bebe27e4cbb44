package deferred

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport"

	"github.com/crdbus/crdbus/internal/submitter"
	"github.com/crdbus/crdbus/internal/wrapper"
)

const accountPrefix = "system:serviceaccount:"

var (
	errUnverified = errors.New("this wrapper existed while the admission policy was not in force, so its submitter may be forged; " +
		"check its spec, then confirm it by removing the annotation " + submitter.UnverifiedAnnotation)
	errNoIdentity = errors.New("neither spec.serviceAccountName nor spec.submitter names a user who can be impersonated")
	// errAccountMissing is needed because the API server lets anyone impersonate a deleted service
	// account, whose bindings then still count.
	errAccountMissing = errors.New("its service account does not exist")
	errAccountHidden  = errors.New("the worker may not check that the wrapper's service account exists; grant it get on serviceaccounts")
)

// identities gives clients that act for a wrapper's submitter.
type identities struct {
	config *rest.Config
	http   *http.Client
	kube   kubernetes.Interface
	// accounts lets the wrappers of one service account share a request for it.
	accounts singleflight.Group

	mu sync.Mutex
	// seal and broken are the answer to a request that was sent at askedAt.
	seal    submitter.Seal
	broken  error
	askedAt time.Time
}

func newIdentities(config *rest.Config) (*identities, error) {
	config.QPS = -1
	httpClient, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, err
	}
	kube, err := kubernetes.NewForConfigAndClient(config, httpClient)
	return &identities{config: config, http: httpClient, kube: kube}, err
}

// actFor returns a client with the rights that the wrapper names, if the policy has verified them.
func (i *identities) actFor(ctx context.Context, d *wrapper.Deferred) (dynamic.Interface, error) {
	seal, err := i.currentSeal(ctx)
	if err != nil {
		return nil, err
	}
	if !seal.Covers(d) {
		return nil, errUnverified
	}
	user, err := userOf(d)
	if err != nil {
		return nil, err
	}
	if err := i.checkAccount(ctx, user.UserName); err != nil {
		return nil, err
	}
	return dynamic.NewForConfigAndClient(i.config, i.impersonate(user))
}

func (i *identities) impersonate(user transport.ImpersonationConfig) *http.Client {
	impersonating := *i.http
	impersonating.Transport = transport.NewImpersonatingRoundTripper(user, i.http.Transport)
	return &impersonating
}

// checkAccount returns errAccountMissing if the user is a service account that has been deleted.
func (i *identities) checkAccount(ctx context.Context, user string) error {
	qualified, isAccount := strings.CutPrefix(user, accountPrefix)
	if !isAccount {
		return nil
	}
	namespace, name, _ := strings.Cut(qualified, ":")
	_, err, _ := i.accounts.Do(user, func() (any, error) {
		account, err := i.kube.CoreV1().ServiceAccounts(namespace).Get(ctx, name, metav1.GetOptions{})
		switch {
		case apierrors.IsNotFound(err), err == nil && account.DeletionTimestamp != nil:
			return nil, fmt.Errorf("%w: %s/%s", errAccountMissing, namespace, name)
		case apierrors.IsForbidden(err):
			return nil, errAccountHidden
		}
		return nil, err
	})
	return err
}

// currentSeal never answers from before it was called, since a cached seal could predate both the
// policy's removal and a forged wrapper. Callers that queue behind one request share the next.
func (i *identities) currentSeal(ctx context.Context) (submitter.Seal, error) {
	calledAt := time.Now()
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.askedAt.After(calledAt) {
		return i.seal, i.broken
	}
	askedAt := time.Now()
	seal, err := submitter.ReadSeal(ctx, i.kube.AdmissionregistrationV1())
	if errors.Is(err, submitter.ErrNotEnforced) {
		if unsupported := submitter.Supported(i.kube.Discovery()); errors.Is(unsupported, submitter.ErrUnsupported) {
			err = unsupported
		}
	} else if err != nil {
		return submitter.Seal{}, errors.New(err.Error()) // Unwrapped, so that the worker's own 403 is not taken for the submitter's.
	}
	i.seal, i.broken, i.askedAt = seal, err, askedAt
	return seal, err
}

func userOf(d *wrapper.Deferred) (transport.ImpersonationConfig, error) {
	if name := d.Spec.ServiceAccountName; name != "" {
		return transport.ImpersonationConfig{UserName: accountPrefix + d.Namespace + ":" + name}, nil
	}
	// HTTP trims a header, which would turn "admin " into "admin", and "" into the worker itself.
	changesInTransit := func(name string) bool { return name == "" || name != strings.TrimSpace(name) }
	s := d.Spec.Submitter
	if s == nil || changesInTransit(s.Username) || slices.ContainsFunc(s.Groups, changesInTransit) {
		return transport.ImpersonationConfig{}, errNoIdentity
	}
	user := transport.ImpersonationConfig{UserName: s.Username, UID: s.UID, Groups: s.Groups, Extra: map[string][]string{}}
	for key, values := range s.Extra {
		user.Extra[key] = values
	}
	return user, nil
}
