package syncer

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/workers/hooks/internal/merge"
)

var serviceKind = schema.GroupKind{Kind: "Service"}

// recreate deletes an outdated child, for the next sync to create, but only once a dry run has
// shown that the API server would accept the new one.
func (p *pass) recreate(ctx context.Context, c *child, live *unstructured.Unstructured) error {
	if c.id.GroupKind == crdKind {
		if err := p.checkCRDIsEmpty(ctx, live, "use the method InPlace"); err != nil {
			return err
		}
	}
	refusal := client.IgnoreAlreadyExists(p.rehearseCreate(ctx, p.asCreated(c), live))
	if needed := exceededQuota(refusal); needed != nil {
		if needed.fitsAfter(p.quotaHeldBy(ctx, live, needed.quota)) {
			refusal = nil
		}
	}
	if refusal == nil {
		return p.remove(ctx, live)
	}
	if p.confidential() {
		refusal = withoutValues(refusal)
	}
	return fmt.Errorf("it is kept, because it could not be created again: %w", refusal)
}

// asCreated gives the fields with which the process's apply strategy would create the child.
func (p *pass) asCreated(c *child) map[string]any {
	if p.ServerSideApply {
		return merge.Intent(c.desired.Object)
	}
	return merge.Object(nil, c.desired.Object)
}

// quotaHeldBy is what a quota still counts for the old child, as far as that can be known. Asking to
// create that child again shows it.
func (p *pass) quotaHeldBy(ctx context.Context, live *unstructured.Unstructured, quota string) map[string]resource.Quantity {
	phase, _, _ := unstructured.NestedString(live.Object, "status", "phase")
	finished := phase == string(corev1.PodSucceeded) || phase == string(corev1.PodFailed)
	if finished && live.GroupVersionKind().GroupKind() == (schema.GroupKind{Kind: "Pod"}) {
		return nil // it has given back all but its place in the count of objects
	}
	if refusal := exceededQuota(p.rehearseCreate(ctx, merge.Intent(live.Object), live)); refusal != nil && refusal.quota == quota {
		return refusal.requested
	}
	return nil
}

// rehearseCreate says why the API server would refuse to create an object in the place of others.
// Validation and admission come before the check of the name, so AlreadyExists means that they passed.
func (p *pass) rehearseCreate(ctx context.Context, fields map[string]any, replaced ...*unstructured.Unstructured) error {
	object := p.owned(runtime.DeepCopyJSON(fields))
	if object.GroupVersionKind().GroupKind() == serviceKind {
		for _, live := range replaced {
			dropHeldAddresses(object.Object, live.Object)
		}
	}
	_, err := p.send(ctx, object, func(o client.Object) error { return p.client.Create(ctx, o, client.DryRunAll) })
	return err
}

// dropHeldAddresses takes out of a Service the node ports and cluster IPs that the live one holds.
// They would be refused as being in use, though they are free once it has been deleted.
func dropHeldAddresses(service, live map[string]any) {
	spec, _ := service["spec"].(map[string]any)
	liveSpec, _ := live["spec"].(map[string]any)
	var held corev1.ServiceSpec
	if runtime.DefaultUnstructuredConverter.FromUnstructured(liveSpec, &held) != nil {
		return
	}
	dropPort := func(fields map[string]any, key string) {
		port, _ := fields[key].(int64)
		listed := slices.ContainsFunc(held.Ports, func(p corev1.ServicePort) bool { return int64(p.NodePort) == port })
		if port != 0 && (listed || port == int64(held.HealthCheckNodePort)) {
			delete(fields, key)
		}
	}
	dropPort(spec, "healthCheckNodePort")
	ports, _ := spec["ports"].([]any)
	for _, port := range ports {
		fields, _ := port.(map[string]any)
		dropPort(fields, "nodePort")
	}
	if spec["clusterIP"] == held.ClusterIP && held.ClusterIP != corev1.ClusterIPNone {
		delete(spec, "clusterIP")
		delete(spec, "clusterIPs")
	}
}

// quotaRefusal is what the API server says of the resources for which a ResourceQuota has no room.
type quotaRefusal struct {
	quota                    string
	requested, used, limited map[string]resource.Quantity
}

// The API server gives these figures only as text.
var quotaMessage = regexp.MustCompile(`exceeded quota: (\S+), requested: (\S+), used: (\S+), limited: (\S+)$`)

// exceededQuota returns nil for any other error.
func exceededQuota(err error) *quotaRefusal {
	if !apierrors.IsForbidden(err) {
		return nil
	}
	parts := quotaMessage.FindStringSubmatch(err.Error())
	if parts == nil {
		return nil
	}
	return &quotaRefusal{parts[1], quantities(parts[2]), quantities(parts[3]), quantities(parts[4])}
}

func quantities(text string) map[string]resource.Quantity {
	parsed := map[string]resource.Quantity{}
	for entry := range strings.SplitSeq(text, ",") {
		name, amount, _ := strings.Cut(entry, "=")
		if quantity, err := resource.ParseQuantity(amount); err == nil {
			parsed[name] = quantity
		}
	}
	return parsed
}

// fitsAfter reports whether the request has room once an object of its kind has freed some resources.
func (r *quotaRefusal) fitsAfter(freed map[string]resource.Quantity) bool {
	for name, requested := range r.requested {
		total := r.used[name].DeepCopy()
		if !strings.HasPrefix(name, "count/") { // the count of objects stays as it is
			total.Sub(freed[name])
			total.Add(requested)
		}
		if total.Cmp(r.limited[name]) > 0 {
			return false
		}
	}
	return len(r.requested) > 0
}
