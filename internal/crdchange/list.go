package crdchange

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"strings"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/util/retry"
)

// pageSize is small because an object may be as large as 1.5 MB.
const pageSize = 50

// servingDelay covers the moment for which an API server may not know a CRD's latest versions.
var servingDelay = wait.Backoff{Duration: 50 * time.Millisecond, Factor: 2, Steps: 6}

// ErrUnreadable means that the CRD itself keeps its objects from being read: it serves no version,
// or its conversion webhook fails.
var ErrUnreadable = errors.New("its objects cannot be read")

// ListVersion returns the served version that is least likely to need the conversion webhook, or ""
// if none is served.
func ListVersion(crd *apiextensionsv1.CustomResourceDefinition) string {
	best, bestRank := "", 0
	for _, v := range crd.Spec.Versions {
		rank := 1
		if v.Storage {
			rank = 3
		} else if IsStored(crd, v.Name) {
			rank = 2
		}
		if v.Served && rank > bestRank {
			best, bestRank = v.Name, rank
		}
	}
	return best
}

// AnyObject returns the name of one of the CRD's objects, or "" if it has none.
func AnyObject(ctx context.Context, objects dynamic.Interface, crd *apiextensionsv1.CustomResourceDefinition) (string, error) {
	for o, err := range list(ctx, objects, crd, ListVersion(crd), 1) {
		if err != nil {
			return "", err
		}
		return nameOf(o), nil
	}
	return "", nil
}

// list yields the CRD's objects in the order of their names, and then an error if one ends it early.
func list(ctx context.Context, objects dynamic.Interface, crd *definition, version string, limit int64) iter.Seq2[object, error] {
	resource := objects.Resource(schema.GroupVersionResource{Group: crd.Spec.Group, Version: version, Resource: crd.Spec.Names.Plural})
	return func(yield func(object, error) bool) {
		if version == "" {
			yield(nil, fmt.Errorf("%w, because no version is served", ErrUnreadable))
			return
		}
		for next := ""; ; {
			var page *unstructured.UnstructuredList
			err := retry.OnError(servingDelay, func(err error) bool { return apierrors.IsNotFound(err) && isEstablished(crd) }, func() (err error) {
				page, err = resource.List(ctx, metav1.ListOptions{Limit: limit, Continue: next})
				return err
			})
			if status, ok := errors.AsType[*apierrors.StatusError](err); ok && apierrors.IsResourceExpired(err) && status.ErrStatus.Continue != "" {
				// The snapshot has been compacted, and this token goes on from the same object in a newer one.
				next = status.ErrStatus.Continue
				continue
			}
			if err != nil {
				if !neverServed(crd) {
					yield(nil, explain(crd, err))
				}
				return
			}
			for _, item := range page.Items {
				unstructured.RemoveNestedField(item.Object, "metadata", "managedFields")
				if !yield(item.Object, nil) {
					return
				}
			}
			if next = page.GetContinue(); next == "" {
				return
			}
		}
	}
}

func explain(crd *definition, err error) error {
	switch {
	case apierrors.IsForbidden(err):
		return fmt.Errorf("its objects cannot be read without the right to list %s in all namespaces", crd.Name)
	case strings.Contains(err.Error(), "conversion webhook"):
		// The API server gives this failure no reason of its own.
		return fmt.Errorf("%w: %s", ErrUnreadable, err.Error())
	}
	// The cause is not wrapped, lest a caller take a NotFound for the CRD's own.
	return fmt.Errorf("listing its objects: %s", err.Error())
}

// nameOf returns NAMESPACE/NAME, or NAME for a cluster-scoped object.
func nameOf(o object) string {
	u := unstructured.Unstructured{Object: o}
	return strings.TrimPrefix(u.GetNamespace()+"/"+u.GetName(), "/")
}
