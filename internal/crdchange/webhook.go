package crdchange

import (
	"context"
	"errors"
	"iter"
	"maps"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/client-go/util/cert"
)

// HasWebhook reports whether a webhook converts the CRD's objects between versions.
func HasWebhook(crd *apiextensionsv1.CustomResourceDefinition) bool { return webhookOf(crd) != nil }

func webhookOf(crd *definition) *apiextensionsv1.WebhookClientConfig {
	conversion := crd.Spec.Conversion
	if conversion == nil || conversion.Strategy != apiextensionsv1.WebhookConverter || conversion.Webhook == nil {
		return nil
	}
	return conversion.Webhook.ClientConfig
}

// KeepCA gives proposed's conversion webhook the live CA bundle, unless it has a certificate of its
// own. Manifests leave the bundle out, or hold a placeholder, for an injector to fill in.
func KeepCA(live, proposed *apiextensionsv1.CustomResourceDefinition) (changed bool) {
	was, is := webhookOf(live), webhookOf(proposed)
	if was == nil || is == nil || !hasCertificate(was.CABundle) || hasCertificate(is.CABundle) {
		return false
	}
	is.CABundle = was.CABundle
	return true
}

func hasCertificate(bundle []byte) bool {
	_, err := cert.ParseCertsPEM(bundle)
	return err == nil
}

// checkRelabelling compares what a webhook that is to be dropped makes of each object with what the
// API server would show without it.
func (j *objectsJudge) checkRelabelling(ctx context.Context) {
	for _, stored := range j.before.versions {
		for _, shown := range j.after.versions {
			if !stored.stored || stored.Name == shown.Name || (!shown.Served && !shown.Storage) {
				continue
			}
			if err := j.compareConversion(ctx, stored, shown); err != nil {
				j.cannotRuleOut(err.Error(), "objects stored in "+stored.Name+" would be read as "+shown.Name+" without the conversion webhook")
			}
		}
	}
}

func (j *objectsJudge) compareConversion(ctx context.Context, stored, shown *version) error {
	if !stored.Served {
		return j.checkUnserved(ctx, stored)
	}
	if !j.before.serves(shown.Name) {
		return nil // Nobody has read objects in this version yet.
	}
	nextOriginal, stop := iter.Pull2(list(ctx, j.objects, j.before.crd, stored.Name, pageSize))
	defer stop()
	original, err, more := nextOriginal()

	lost := tally{}
	defer j.lost.merge(lost)
	for converted, convertErr := range list(ctx, j.objects, j.before.crd, shown.Name, pageSize) {
		if errors.Is(convertErr, ErrUnreadable) && len(j.before.crd.Status.StoredVersions) == 1 {
			// The webhook is down, so nobody reads its conversions, and no stored object needs one.
			break
		} else if convertErr != nil {
			return convertErr
		}
		for more && err == nil && nameOf(original) < nameOf(converted) {
			original, err, more = nextOriginal()
		}
		if more && err == nil && revisionOf(original) == revisionOf(converted) {
			lost.add(nameOf(converted), shown.Name, differences(content(converted), shown.read(original)))
		}
	}
	return err
}

// revisionOf tells one write of one object from all others.
func revisionOf(o object) string {
	metadata, _ := o["metadata"].(object)
	resourceVersion, _ := metadata["resourceVersion"].(string)
	return nameOf(o) + "@" + resourceVersion
}

// content returns o without the fields that are the API server's own.
func content(o object) object {
	o = maps.Clone(o)
	delete(o, "apiVersion")
	delete(o, "kind")
	delete(o, "metadata")
	return o
}
