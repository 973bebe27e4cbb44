package sharedcrd

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/cert"

	"github.com/crdbus/crdbus/internal/crdchange"
	"github.com/crdbus/crdbus/internal/crdowners"
)

// IncompatibleError refuses a copy of a CRD that cannot take the installed one's place.
type IncompatibleError struct {
	// Owners are those of the installed CRD.
	Owners []string
	// Differences each name a version and a field, and the objects or owners that would lose it.
	Differences []string
	// Unordered is true when stating both copies' releases could settle the matter.
	Unordered bool

	cause error
}

func (e *IncompatibleError) Error() string {
	text := fmt.Sprintf("incompatible with the CRD installed by %s: %s", cmp.Or(strings.Join(e.Owners, ", "), "an owner that has left"), crdchange.Summarize(e.Differences))
	if e.Unordered {
		text += "; nothing says which copy is newer, so give each its release"
	}
	return text
}

func (e *IncompatibleError) Unwrap() error { return e.cause }

// plan is what an offer makes of the installed CRD.
type plan struct {
	crd    *definition
	result Result
	// owners are those before the offer.
	owners []string
	age    age
}

// merge decides what the installed CRD becomes when an owner offers its copy. It does no I/O, so
// the plan for a copy that replaces the installed one has yet to be judged.
func merge(installed *definition, o offer) (plan, error) {
	r, err := crdowners.Read(installed)
	if err != nil {
		return plan{}, err
	}
	if r == nil {
		result, err := describeForeign(installed, o.crd)
		return plan{crd: installed, result: result}, err
	}
	p := plan{crd: installed.DeepCopy(), result: Result{Action: Kept}, owners: r.Names()}
	// Until a CRD is established, its only owner may still correct its names.
	fixed := len(r.Others(o.owner)) > 0 || apihelpers.IsCRDConditionTrue(installed, apiextensionsv1.Established)
	if conflicts := crdchange.Conflicts(installed, o.crd); fixed && len(conflicts) > 0 {
		return plan{}, &IncompatibleError{Owners: p.owners, Differences: conflicts}
	}
	if p.age, err = order(installed, r, o); err != nil {
		return plan{}, err
	}

	r.Remove(o.owner)
	if p.age.replaces() {
		p.replace(installed, r, o)
	} else if err := p.join(r, o); err != nil {
		return plan{}, err
	}
	if !equality.Semantic.DeepEqual(p.crd.Spec, installed.Spec) {
		p.result.Action = Upgraded
	}
	r.Write(p.crd)
	return p, nil
}

// replace takes the offered definition, but keeps the versions that are stored or that another owner
// uses, and leaves a conversion webhook working.
func (p *plan) replace(installed *definition, r *crdowners.Record, o offer) {
	others := r.Names()
	r.Owners[o.owner] = servedVersions(o.crd)
	r.Release = cmp.Or(o.release, r.Release)

	p.crd.Spec = *o.crd.Spec.DeepCopy()
	if len(others) > 0 && crdchange.HasWebhook(installed) && crdchange.HasWebhook(p.crd) && !sameWebhook(installed, p.crd) {
		// The webhook in force may be another owner's, and the offered one may not be running yet.
		p.crd.Spec.Conversion = installed.Spec.Conversion
	}
	crdchange.KeepCA(installed, p.crd)
	for key, value := range o.crd.Labels {
		metav1.SetMetaDataLabel(&p.crd.ObjectMeta, key, value)
	}
	for key, value := range o.crd.Annotations {
		metav1.SetMetaDataAnnotation(&p.crd.ObjectMeta, key, value)
	}

	for _, v := range installed.Spec.Versions {
		used := r.Uses(v.Name)
		if kept := versionOf(p.crd, v.Name); kept != nil {
			kept.Served = kept.Served || used
		} else if used || crdchange.IsStored(installed, v.Name) {
			v.Storage, v.Served = false, used || v.Served
			p.crd.Spec.Versions = append(p.crd.Spec.Versions, v)
			if crdchange.HasWebhook(p.crd) {
				p.warn("%s stays, because it is stored or in use, so the conversion webhook must still convert it", v.Name)
			}
		}
	}
	for _, owner := range others {
		if r.HasInstalledCopy(owner) && !sameVersions(installed, p.crd, r.Owners[owner]) {
			r.SetCopy(owner, installed)
		}
	}
}

// join leaves the installed definition in force, and serves the owner's versions where that is safe.
func (p *plan) join(r *crdowners.Record, o offer) error {
	used := []string{}
	for _, name := range servedVersions(o.crd) {
		served, err := p.serve(o.crd, name)
		if err != nil {
			return err
		}
		if served {
			used = append(used, name)
		}
	}
	r.Owners[o.owner] = used
	if !sameVersions(o.crd, p.crd, used) {
		r.SetCopy(o.owner, o.crd)
		if p.age == unordered {
			p.warn("the copies differ, and nothing says which is newer, so the installed one stays; give each its release")
		}
	}
	// Nothing tells a rotated CA from the one that it replaced, so taking this one could undo a rotation.
	if sameWebhook(p.crd, o.crd) {
		ca := webhookOf(o.crd).CABundle
		if _, err := cert.ParseCertsPEM(ca); err == nil && !slices.Equal(ca, webhookOf(p.crd).CABundle) {
			p.warn("the conversion webhook keeps its installed caBundle, which differs from yours; to replace it, give a later release, or force a copy that is not older")
		}
	}
	switch p.age {
	case older:
		p.result.Detail = "the installed copy is newer"
	case fewerFields:
		p.result.Detail = "the installed copy is newer, to judge by its fields; a later release overrides that"
	}

	gaps, err := crdchange.Lacks(o.crd, p.crd)
	if len(gaps) > 0 {
		p.warn("the installed copy lacks part of yours: %s", crdchange.Summarize(texts(gaps)))
	}
	return err
}

// serve serves one of an older copy's versions, unless objects would be misread through it.
func (p *plan) serve(older *definition, name string) (served bool, err error) {
	existing := versionOf(p.crd, name)
	switch {
	case existing != nil && existing.Served:
		return true, nil
	case existing != nil && crdchange.HasWebhook(p.crd):
		existing.Served = true
		return true, nil
	case crdchange.HasWebhook(p.crd) || crdchange.HasWebhook(older):
		// No conversion webhook in force would know the version.
		return false, nil
	}

	wanted := &definition{}
	wanted.Spec.Versions = []apiextensionsv1.CustomResourceDefinitionVersion{*versionOf(older, name)}
	wanted.Spec.Versions[0].Storage = false
	serving := p.crd.DeepCopy()
	if existing != nil {
		versionOf(serving, name).Served = true
	} else {
		serving.Spec.Versions = append(serving.Spec.Versions, wanted.Spec.Versions[0])
	}
	gaps, err := crdchange.Lacks(wanted, serving)
	if err != nil || has(gaps, crdchange.MissingType) {
		return false, err
	}
	p.crd = serving
	return true, nil
}

func (p *plan) warn(format string, args ...any) {
	p.result.Warnings = append(p.result.Warnings, fmt.Sprintf(format, args...))
}

func describeForeign(installed, offered *definition) (Result, error) {
	gaps, err := crdchange.Lacks(offered, installed)
	detail := "it was installed some other way, and is used as it is"
	if lacks := slices.Concat(crdchange.Conflicts(installed, offered), texts(gaps)); len(lacks) > 0 {
		detail += "; your copy differs: " + crdchange.Summarize(lacks)
	}
	return Result{Action: Foreign, Detail: detail}, err
}

func texts(gaps []crdchange.Gap) []string {
	var all []string
	for _, gap := range gaps {
		all = append(all, gap.Text)
	}
	return all
}

// sameWebhook reports whether a and b both have a conversion webhook, and at one address.
func sameWebhook(a, b *definition) bool {
	if !crdchange.HasWebhook(a) || !crdchange.HasWebhook(b) {
		return false
	}
	address := func(crd *definition) *apiextensionsv1.WebhookClientConfig {
		config := webhookOf(crd).DeepCopy()
		config.CABundle = nil
		if config.Service != nil {
			apiextensionsv1.SetDefaults_ServiceReference(config.Service) // Only the installed copy is sure to have its port.
		}
		return config
	}
	return equality.Semantic.DeepEqual(address(a), address(b))
}

// webhookOf takes a CRD that has a conversion webhook.
func webhookOf(crd *definition) *apiextensionsv1.WebhookClientConfig {
	return crd.Spec.Conversion.Webhook.ClientConfig
}

// sameVersions reports whether a and b define the named versions alike.
func sameVersions(a, b *definition, names []string) bool {
	return !slices.ContainsFunc(names, func(name string) bool {
		inA, inB := versionOf(a, name), versionOf(b, name)
		if inA == nil || inB == nil {
			return inA != inB
		}
		same := equality.Semantic.DeepEqual
		return !same(inA.Schema, inB.Schema) || !same(inA.Subresources, inB.Subresources) || !same(inA.SelectableFields, inB.SelectableFields)
	})
}

func versionOf(crd *definition, name string) *apiextensionsv1.CustomResourceDefinitionVersion {
	for i := range crd.Spec.Versions {
		if crd.Spec.Versions[i].Name == name {
			return &crd.Spec.Versions[i]
		}
	}
	return nil
}
