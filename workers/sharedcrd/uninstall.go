package sharedcrd

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// Uninstall removes owner from the named CRDs, or with no names from all that it owns. A CRD that
// is left with no owner is deleted if it has no objects; otherwise it stays until Uninstall is
// called with its name again. Kubernetes cannot make the check and the deletion one step, so stop
// whatever creates objects of the kind first.
func (c *Client) Uninstall(ctx context.Context, owner string, names ...string) ([]Result, error) {
	if err := checkOwner(owner); err != nil {
		return nil, err
	}
	if len(names) == 0 {
		all, err := c.List(ctx)
		if err != nil {
			return nil, err
		}
		for _, crd := range all {
			if slices.Contains(crd.Owners, owner) {
				names = append(names, crd.Name)
			}
		}
	}
	var (
		results  []Result
		problems []error
	)
	for _, name := range names {
		var result Result
		err := compareAndSwap(ctx, name, func() (err error) {
			result, err = c.tryUninstall(ctx, owner, name)
			return err
		})
		if result.Name = name; err == nil {
			results = append(results, result)
		}
		problems = append(problems, err)
	}
	return results, errors.Join(problems...)
}

func (c *Client) tryUninstall(ctx context.Context, owner, name string) (Result, error) {
	crd, err := c.crds().Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) || (err == nil && crd.DeletionTimestamp != nil) {
		return Result{Action: Absent}, nil
	} else if err != nil {
		return Result{}, err
	}
	r, err := readRecord(crd)
	if err != nil || r == nil {
		return Result{Action: Foreign, Detail: "it was installed some other way, and stays"}, err
	}
	_, owned := r.Owners[owner]
	delete(r.Owners, owner)

	reason := "it is owned by " + strings.Join(r.ownerNames(), ", ")
	if len(r.Owners) == 0 {
		if reason, err = c.reasonToKeep(ctx, crd); err != nil {
			return Result{}, err
		}
	}
	if reason == "" {
		// The version fails the deletion if an owner has joined since.
		unchanged := &metav1.Preconditions{UID: &crd.UID, ResourceVersion: &crd.ResourceVersion}
		return Result{Action: Deleted}, c.crds().Delete(ctx, name, metav1.DeleteOptions{Preconditions: unchanged})
	}
	if owned {
		r.writeTo(crd)
		_, err = c.crds().Update(ctx, crd, metav1.UpdateOptions{FieldManager: fieldManager})
	}
	return Result{Action: Kept, Detail: reason}, err
}

// reasonToKeep is empty only when the API server has said that the kind has no objects.
func (c *Client) reasonToKeep(ctx context.Context, crd *definition) (string, error) {
	versions := servedVersions(crd)
	if len(versions) == 0 {
		return "it serves no version, so its objects cannot be counted", nil
	}
	resource := schema.GroupVersionResource{Group: crd.Spec.Group, Version: versions[0], Resource: crd.Spec.Names.Plural}
	list, err := c.objects.Resource(resource).List(ctx, metav1.ListOptions{Limit: 1})
	if err != nil {
		return "", fmt.Errorf("looking for its objects: %w", err)
	}
	if len(list.Items) == 0 {
		return "", nil
	}
	example := strings.TrimPrefix(list.Items[0].Namespace+"/"+list.Items[0].Name, "/")
	return "it has no owner left, but still has objects, such as " + example, nil
}
