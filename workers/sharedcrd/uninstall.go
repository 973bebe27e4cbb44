package sharedcrd

import (
	"context"
	"errors"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crdbus/crdbus/internal/crdchange"
	"github.com/crdbus/crdbus/internal/crdowners"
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
		result.Name = name
		if err == nil {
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
	r, err := crdowners.Read(crd)
	if err != nil || r == nil {
		return Result{Action: Foreign, Detail: "it was installed some other way, and stays"}, err
	}
	_, owned := r.Owners[owner]
	r.Remove(owner)

	reason := "it is owned by " + strings.Join(r.Names(), ", ")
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
		r.Write(crd)
		_, err = c.crds().Update(ctx, crd, metav1.UpdateOptions{FieldManager: fieldManager})
	}
	return Result{Action: Kept, Detail: reason}, err
}

// reasonToKeep is empty only when the API server has said that the kind has no objects.
func (c *Client) reasonToKeep(ctx context.Context, crd *definition) (string, error) {
	example, err := crdchange.AnyObject(ctx, c.objects, crd)
	switch {
	case errors.Is(err, crdchange.ErrUnreadable):
		return "it has no owner left, but " + err.Error(), nil
	case err != nil || example == "":
		return "", err
	}
	return "it has no owner left, but still has objects, such as " + example, nil
}
