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
	utilversion "k8s.io/apimachinery/pkg/util/version"
	"k8s.io/apimachinery/pkg/version"
)

const maxDifferencesShown = 10

// IncompatibleError refuses a copy of a CRD that cannot share the installed one.
type IncompatibleError struct {
	// Owners are those of the installed CRD.
	Owners []string
	// Differences each name a version and a field, and say what the refused copy does to it.
	Differences []string
	// Unordered is true when stating both copies' releases could settle the matter.
	Unordered bool
}

func (e *IncompatibleError) Error() string {
	text := fmt.Sprintf("incompatible with the CRD installed by %s: %s", cmp.Or(strings.Join(e.Owners, ", "), "an owner that has left"), summarize(e.Differences))
	if e.Unordered {
		text += "; nothing says which copy is newer, so give this one's release"
	}
	return text
}

func summarize(differences []string) string {
	if extra := len(differences) - maxDifferencesShown; extra > 0 {
		return fmt.Sprintf("%s; and %d more", strings.Join(differences[:maxDifferencesShown], "; "), extra)
	}
	return strings.Join(differences, "; ")
}

// merge decides what the installed CRD becomes when an owner offers its copy. It does no I/O.
func merge(installed *definition, o offer) (*definition, Result, error) {
	r, err := readRecord(installed)
	if err != nil {
		return nil, Result{}, err
	}
	found := compare(installed, o.crd)
	if r == nil {
		return installed, describeForeign(installed, o.crd, found), nil
	}
	refuse := func(differences []string, unordered bool) (*definition, Result, error) {
		return nil, Result{}, &IncompatibleError{Owners: r.ownerNames(), Differences: differences, Unordered: unordered}
	}
	age, known := order(installed, r, o, found)
	switch breaking := found.breaking(age); {
	case len(breaking) > 0:
		return refuse(breaking, false)
	case !known:
		return refuse(found.texts(added, removed, tightened, loosened, reworded), true)
	}

	merged, result := installed.DeepCopy(), Result{Action: Kept}
	owners := r.ownerNames()
	r.Owners[o.owner] = servedVersions(o.crd)
	if age > 0 {
		upgrade(merged, o.crd, len(r.Owners) > 1)
		r.Release = cmp.Or(o.release, r.Release)
	} else if age < 0 {
		result.Detail = "the installed copy is newer"
	}
	unconvertible := serveOwners(merged, installed, o.crd, r, age)
	if unconvertible = append(unconvertible, conversionLosses(merged, installed, o.crd)...); len(unconvertible) > 0 {
		return nil, Result{}, &IncompatibleError{Owners: owners, Differences: unconvertible}
	}
	if !equality.Semantic.DeepEqual(merged.Spec, installed.Spec) {
		result.Action = Upgraded
	}
	r.writeTo(merged)
	return merged, result, nil
}

func describeForeign(installed, offered *definition, found differences) Result {
	lacks := found.texts(conflicting, added)
	for _, name := range servedVersions(offered) {
		if !apihelpers.HasServedCRDVersion(installed, name) {
			lacks = append(lacks, name+": not served by the installed CRD")
		}
	}
	detail := "it was installed some other way, and is used as it is"
	if len(lacks) > 0 {
		detail += "; your copy differs: " + summarize(lacks)
	}
	return Result{Action: Foreign, Detail: detail}
}

// parseRelease returns nil for an empty release.
func parseRelease(text string) (*utilversion.Version, error) {
	if text == "" {
		return nil, nil
	}
	release, err := utilversion.ParseSemantic(text)
	if err != nil {
		return nil, fmt.Errorf("release %q is not a semantic version such as 1.4.0", text)
	}
	return release, nil
}

// order is positive if the offered copy is newer than the installed one, and negative if it is older.
func order(installed *definition, r *record, o offer, found differences) (age int, known bool) {
	have, _ := parseRelease(r.Release) // Releases are checked before they are offered or recorded.
	offered, _ := parseRelease(o.release)
	if have != nil && offered != nil && !offered.EqualTo(have) {
		if offered.GreaterThan(have) {
			return 1, true
		}
		return -1, true
	}
	if age := version.CompareKubeAwareVersionStrings(latestVersion(o.crd), latestVersion(installed)); age != 0 {
		return age, true
	}
	switch gains, loses := found.has(added), found.has(removed); {
	case loses:
		return -1, true
	case gains, offered != nil && have == nil:
		return 1, true
	}
	return 0, !found.has(tightened) && !found.has(loosened) && !found.has(reworded)
}

func latestVersion(crd *definition) (latest string) {
	for _, v := range crd.Spec.Versions {
		if latest == "" || version.CompareKubeAwareVersionStrings(v.Name, latest) > 0 {
			latest = v.Name
		}
	}
	return latest
}

// upgrade takes the newer copy's definition, but leaves a conversion webhook working: it may be
// another owner's, or have had its certificate injected.
func upgrade(crd, newer *definition, shared bool) {
	conversion := crd.Spec.Conversion
	crd.Spec = *newer.Spec.DeepCopy()
	if was, is := webhookOf(conversion), webhookOf(crd.Spec.Conversion); was != nil && is != nil {
		if shared {
			crd.Spec.Conversion = conversion
		} else if len(is.CABundle) == 0 {
			is.CABundle = was.CABundle
		}
	}
	for key, value := range newer.Labels {
		metav1.SetMetaDataLabel(&crd.ObjectMeta, key, value)
	}
	for key, value := range newer.Annotations {
		metav1.SetMetaDataAnnotation(&crd.ObjectMeta, key, value)
	}
}

func webhookOf(conversion *apiextensionsv1.CustomResourceConversion) *apiextensionsv1.WebhookClientConfig {
	if conversion == nil || conversion.Webhook == nil {
		return nil
	}
	return conversion.Webhook.ClientConfig
}

// serveOwners gives merged every version that is stored or that an owner uses, from the copy that
// has it. It returns those that merged's conversion webhook would not know.
func serveOwners(merged, installed, offered *definition, r *record, age int) (unconvertible []string) {
	for _, source := range []*definition{installed, offered} {
		for _, v := range source.Spec.Versions {
			used := r.uses(v.Name)
			if kept := versionOf(merged, v.Name); kept != nil {
				kept.Served = kept.Served || used
				continue
			}
			stored := source == installed && isStored(installed, v.Name)
			if !used && !stored {
				continue
			}
			if webhookOf(merged.Spec.Conversion) != nil && age <= 0 {
				unconvertible = append(unconvertible, v.Name+": still needed, but no conversion webhook would know it")
			}
			kept := *v.DeepCopy()
			kept.Storage, kept.Served = false, used || v.Served
			merged.Spec.Versions = append(merged.Spec.Versions, kept)
		}
	}
	return unconvertible
}

// conversionLosses returns the ways in which merged would lose data for want of a conversion webhook.
func conversionLosses(merged, installed, offered *definition) []string {
	if webhookOf(merged.Spec.Conversion) != nil || len(merged.Spec.Versions) == 1 {
		return nil
	}
	if webhookOf(installed.Spec.Conversion) != nil || webhookOf(offered.Spec.Conversion) != nil {
		return []string{"spec.conversion: several API versions remain, but the copy that would be in force has no conversion webhook"}
	}
	// What the installed CRD loses already is no reason to refuse this copy.
	already := lostInStorage(installed, installed)
	return slices.DeleteFunc(lostInStorage(merged, installed), func(loss string) bool { return slices.Contains(already, loss) })
}

// lostInStorage returns what crd's storage version cannot hold of the versions that are served or
// stored. With no webhook, the API server only relabels an object, and prunes what does not fit.
func lostInStorage(crd, installed *definition) (losses []string) {
	name, _ := apihelpers.GetCRDStorageVersion(crd)
	storage := versionOf(crd, name)
	if storage == nil || storage.Schema == nil {
		return nil // The API server refuses such a CRD.
	}
	for _, v := range crd.Spec.Versions {
		if v.Schema == nil || (!v.Served && !isStored(installed, v.Name)) {
			continue
		}
		var found differences
		found.compareSchema(v.Name+" ", v.Schema.OpenAPIV3Schema, storage.Schema.OpenAPIV3Schema)
		for _, text := range found.texts(conflicting, removed) {
			losses = append(losses, fmt.Sprintf("%s in the storage version %s, with no conversion webhook", text, name))
		}
	}
	return losses
}

func isStored(installed *definition, name string) bool {
	v := versionOf(installed, name)
	return v != nil && (v.Storage || slices.Contains(installed.Status.StoredVersions, name))
}

func versionOf(crd *definition, name string) *apiextensionsv1.CustomResourceDefinitionVersion {
	for i := range crd.Spec.Versions {
		if crd.Spec.Versions[i].Name == name {
			return &crd.Spec.Versions[i]
		}
	}
	return nil
}
