package sharedcrd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crdbus/crdbus/internal/await"
	"github.com/crdbus/crdbus/internal/crdchange"
	"github.com/crdbus/crdbus/internal/crdowners"
)

const fieldManager = "crdbus-crds"

var (
	ownerName = regexp.MustCompile(`^[A-Za-z0-9][-A-Za-z0-9_./:]{0,252}$`)
	// releaseAnnotations are where a CRD may state its own release.
	releaseAnnotations = []string{"crdbus.dev/release", "gateway.networking.k8s.io/bundle-version"}

	errTerminating = errors.New("it is being deleted")
)

// Owner is one party that needs a CRD.
type Owner struct {
	// Name must stay the same from install to uninstall, such as NAMESPACE/RELEASE.
	Name string
	// Release is the semantic version of the CRDs themselves, not of the operator that ships them.
	// It defaults to each CRD's crdbus.dev/release annotation. Without releases, the copy with
	// more fields or a later API version is the newer.
	Release string
}

// Install makes owner one of each CRD's owners, and returns once all are served. It checks every
// CRD, on the API server too, before it writes any; a refusal is an *IncompatibleError. To replace
// a CRD with a copy that could lose data, it needs the right to list the CRD's objects.
func (c *Client) Install(ctx context.Context, owner Owner, crds ...*apiextensionsv1.CustomResourceDefinition) ([]Result, error) {
	return c.installAll(ctx, owner, crds, false)
}

// ForceInstall is Install, but accepts a loss of data, and names it in a warning. It still leaves a
// later release in force.
func (c *Client) ForceInstall(ctx context.Context, owner Owner, crds ...*apiextensionsv1.CustomResourceDefinition) ([]Result, error) {
	return c.installAll(ctx, owner, crds, true)
}

func (c *Client) installAll(ctx context.Context, owner Owner, crds []*definition, force bool) ([]Result, error) {
	offers, err := newOffers(owner, crds, force)
	if err != nil {
		return nil, err
	}
	var problems []error
	for _, o := range offers {
		_, err := c.install(ctx, o, []string{metav1.DryRunAll})
		problems = append(problems, err)
	}
	if err := errors.Join(problems...); err != nil {
		return nil, err
	}

	var results []Result
	for _, o := range offers {
		result, err := c.install(ctx, o, nil)
		if err != nil {
			return results, err
		}
		results = append(results, result)
	}
	for _, result := range results {
		if err := await.Served(ctx, c.extensions, result.Name); err != nil {
			return results, err
		}
	}
	return results, nil
}

// offer is one owner's copy of a CRD.
type offer struct {
	crd            *definition
	owner, release string
	force          bool
}

func newOffers(owner Owner, crds []*definition, force bool) ([]offer, error) {
	if err := checkOwner(owner.Name); err != nil {
		return nil, err
	}
	var offers []offer
	for _, crd := range crds {
		o := newOffer(owner, crd)
		o.force = force
		if _, err := parseRelease(o.release); err != nil {
			return nil, fmt.Errorf("%s: %w", crd.Name, err)
		}
		if i := slices.IndexFunc(offers, func(earlier offer) bool { return earlier.crd.Name == crd.Name }); i < 0 {
			offers = append(offers, o)
		} else if !equality.Semantic.DeepEqual(offers[i].crd.Spec, o.crd.Spec) {
			return nil, fmt.Errorf("%s is given twice, with different content", crd.Name)
		}
	}
	return offers, nil
}

func newOffer(owner Owner, crd *definition) offer {
	crd = crd.DeepCopy()
	o := offer{owner: owner.Name, release: owner.Release, crd: &definition{
		// An owner reference or a finalizer would tie the CRD's life to one of its owners.
		ObjectMeta: metav1.ObjectMeta{Name: crd.Name, Labels: crd.Labels, Annotations: crd.Annotations},
		Spec:       crd.Spec,
	}}
	apiextensionsv1.SetDefaults_CustomResourceDefinitionSpec(&o.crd.Spec)
	for _, annotation := range releaseAnnotations {
		o.release = cmp.Or(o.release, crd.Annotations[annotation])
	}
	return o
}

func checkOwner(name string) error {
	if !ownerName.MatchString(name) {
		return fmt.Errorf("owner %q: use up to 253 letters, digits and -_./: characters", name)
	}
	return nil
}

func (c *Client) install(ctx context.Context, o offer, dryRun []string) (result Result, err error) {
	err = compareAndSwap(ctx, o.crd.Name, func() error {
		result, err = c.tryInstall(ctx, o, dryRun)
		return err
	})
	result.Name = o.crd.Name
	return result, err
}

// compareAndSwap repeats try for as long as it loses a race with another installer.
func compareAndSwap(ctx context.Context, name string, try func() error) error {
	var final error
	err := await.Until(ctx, name, func() error {
		final = try()
		if apierrors.IsConflict(final) || apierrors.IsAlreadyExists(final) || apierrors.IsNotFound(final) || errors.Is(final, errTerminating) {
			return final
		}
		return nil
	})
	if err == nil && final != nil {
		return fmt.Errorf("%s: %w", name, final)
	}
	return err
}

func (c *Client) tryInstall(ctx context.Context, o offer, dryRun []string) (Result, error) {
	installed, err := c.crds().Get(ctx, o.crd.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		_, err := c.crds().Create(ctx, o.first(), metav1.CreateOptions{FieldManager: fieldManager, DryRun: dryRun})
		return Result{Action: Created}, err
	} else if err != nil {
		return Result{}, err
	}
	if installed.DeletionTimestamp != nil {
		return Result{}, errTerminating
	}
	p, err := merge(installed, o)
	if err != nil || equality.Semantic.DeepEqual(p.crd, installed) {
		return p.result, err
	}
	write := func() error {
		_, err := c.crds().Update(ctx, p.crd, metav1.UpdateOptions{FieldManager: fieldManager, DryRun: dryRun})
		return err
	}
	if dryRun != nil {
		// The API server has the first word, since only a valid definition can be judged.
		if err := write(); err != nil {
			return Result{}, err
		}
		return c.judge(ctx, installed, o, p)
	}
	// It is judged again, because objects may have changed while the other CRDs were checked.
	result, err := c.judge(ctx, installed, o, p)
	if err != nil {
		return Result{}, err
	}
	return result, write()
}

// judge returns the plan's result, with warnings, unless the plan would lose data.
func (c *Client) judge(ctx context.Context, installed *definition, o offer, p plan) (Result, error) {
	if !p.age.replaces() {
		return p.result, nil
	}
	warnings, err := crdchange.Judge(ctx, c.objects, crdchange.Change{Live: installed, Proposed: p.crd, Owner: o.owner, Force: o.force})
	if refusal, ok := errors.AsType[*crdchange.LossError](err); ok {
		return Result{}, &IncompatibleError{Owners: p.owners, Differences: refusal.Losses, Unordered: p.age == forked, cause: refusal}
	}
	p.result.Warnings = append(p.result.Warnings, warnings...)
	return p.result, err
}

// first returns the CRD to create when there is none.
func (o offer) first() *definition {
	crd := o.crd.DeepCopy()
	r := crdowners.New(o.release)
	r.Owners[o.owner] = servedVersions(crd)
	r.Write(crd)
	return crd
}
