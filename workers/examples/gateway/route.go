package main

import (
	"context"
	"reflect"
	"slices"

	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"
)

const parentIndex = "spec.parentRefs"

func parentsOf(route client.Object) (parents []string) {
	for _, key := range parentKeys(route.(*gatewayv1.HTTPRoute)) {
		parents = append(parents, key.String())
	}
	return parents
}

func parentKeys(route *gatewayv1.HTTPRoute) (keys []client.ObjectKey) {
	for _, ref := range route.Spec.ParentRefs {
		if key := parentKey(route, ref); key.Name != "" {
			keys = append(keys, key)
		}
	}
	return keys
}

// parentKey is empty for a parent that is not a Gateway.
func parentKey(route *gatewayv1.HTTPRoute, ref gatewayv1.ParentReference) client.ObjectKey {
	if ptr.Deref(ref.Group, gatewayv1.GroupName) != gatewayv1.GroupName || ptr.Deref(ref.Kind, "Gateway") != "Gateway" {
		return client.ObjectKey{}
	}
	return client.ObjectKey{Namespace: string(ptr.Deref(ref.Namespace, gatewayv1.Namespace(route.Namespace))), Name: string(ref.Name)}
}

// admits reports whether a listener takes the route. Host names are not compared, and a listener
// that selects namespaces by label takes none.
func admits(gateway *gatewayv1.Gateway, route *gatewayv1.HTTPRoute, ref gatewayv1.ParentReference) bool {
	return slices.ContainsFunc(gateway.Spec.Listeners, func(listener gatewayv1.Listener) bool {
		from := gatewayv1.NamespacesFromSame
		if allowed := listener.AllowedRoutes; allowed != nil && allowed.Namespaces != nil {
			from = ptr.Deref(allowed.Namespaces.From, from)
		}
		return (listener.Protocol == gatewayv1.HTTPProtocolType || listener.Protocol == gatewayv1.HTTPSProtocolType) &&
			ptr.Deref(ref.SectionName, listener.Name) == listener.Name && ptr.Deref(ref.Port, listener.Port) == listener.Port &&
			(from == gatewayv1.NamespacesFromAll || (from == gatewayv1.NamespacesFromSame && route.Namespace == gateway.Namespace))
	})
}

type routeReconciler struct{ client.Client }

func (r *routeReconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	route := &gatewayv1.HTTPRoute{}
	if err := r.Get(ctx, request.NamespacedName, route); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	var wanted []gatewayv1.RouteParentStatus
	for _, ref := range route.Spec.ParentRefs {
		gateway, err := r.ourGateway(ctx, parentKey(route, ref))
		if err != nil {
			return reconcile.Result{}, err
		}
		if gateway != nil {
			wanted = append(wanted, parentStatus(gateway, route, ref))
		}
	}

	// Other operators' entries stay, and all entries keep their places, or operators would take
	// turns at reordering them.
	before := route.DeepCopy()
	parents := route.Status.Parents[:0]
	for _, entry := range before.Status.Parents {
		if i := slices.IndexFunc(wanted, isEntryFor(entry.ParentRef)); entry.ControllerName != controllerName {
			parents = append(parents, entry)
		} else if i >= 0 {
			parents, wanted = append(parents, wanted[i]), slices.Delete(wanted, i, i+1)
		}
	}
	route.Status.Parents = append(parents, wanted...) //nolint:gocritic // parents is the same slice
	return reconcile.Result{}, updateStatus(ctx, r, before, route)
}

// ourGateway gives nil for a Gateway that does not exist, or is another operator's.
func (r *routeReconciler) ourGateway(ctx context.Context, key client.ObjectKey) (*gatewayv1.Gateway, error) {
	if key.Name == "" {
		return nil, nil
	}
	gateway := &gatewayv1.Gateway{}
	if err := r.Get(ctx, key, gateway); err != nil {
		return nil, client.IgnoreNotFound(err)
	}
	if ours, err := isOurs(ctx, r, gateway); !ours {
		return nil, err
	}
	return gateway, nil
}

func isEntryFor(ref gatewayv1.ParentReference) func(gatewayv1.RouteParentStatus) bool {
	return func(entry gatewayv1.RouteParentStatus) bool {
		return entry.ControllerName == controllerName && reflect.DeepEqual(entry.ParentRef, ref)
	}
}

func parentStatus(gateway *gatewayv1.Gateway, route *gatewayv1.HTTPRoute, ref gatewayv1.ParentReference) gatewayv1.RouteParentStatus {
	status := gatewayv1.RouteParentStatus{ParentRef: ref, ControllerName: controllerName}
	if i := slices.IndexFunc(route.Status.Parents, isEntryFor(ref)); i >= 0 {
		status.Conditions = slices.Clone(route.Status.Parents[i].Conditions)
	}
	if admits(gateway, route, ref) {
		setCondition(&status.Conditions, route, "Accepted", true, "Accepted")
	} else {
		setCondition(&status.Conditions, route, "Accepted", false, "NotAllowedByListeners")
	}
	return status
}

func (r *routeReconciler) ofGateway(ctx context.Context, gateway client.Object) []reconcile.Request {
	return r.withParent(ctx, client.ObjectKeyFromObject(gateway))
}

func (r *routeReconciler) ofClass(ctx context.Context, class client.Object) (requests []reconcile.Request) {
	for _, gateway := range (&gatewayReconciler{r.Client}).ofClass(ctx, class) {
		requests = append(requests, r.withParent(ctx, gateway.NamespacedName)...)
	}
	return requests
}

func (r *routeReconciler) withParent(ctx context.Context, gateway client.ObjectKey) (requests []reconcile.Request) {
	var routes gatewayv1.HTTPRouteList
	_ = r.List(ctx, &routes, client.MatchingFields{parentIndex: gateway.String()})
	for _, route := range routes.Items {
		requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(&route)})
	}
	return requests
}
