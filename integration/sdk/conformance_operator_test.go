package sdk

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	metav1apply "k8s.io/client-go/applyconfigurations/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/workers"
)

const (
	themeIndex    = "spec.theme"
	siteFinalizer = "example.com/registry"
)

// siteOperator gives each site a Deployment, a ConfigMap made from its theme and Secret, and a line
// in a registry. It also counts each theme's sites. Only its two set-ups know what runs it.
type siteOperator struct {
	client.Client
	sites, themes testbed.CRD
	attempts      journal
}

func (o *siteOperator) setupWithManager(ctx context.Context, mgr manager.Manager) error {
	o.Client = mgr.GetClient()
	return errors.Join(
		mgr.GetFieldIndexer().IndexField(ctx, o.sites.Empty(), themeIndex, themeOf),
		builder.ControllerManagedBy(mgr).Named("sites").
			For(o.sites.Empty(), builder.WithPredicates(predicate.GenerationChangedPredicate{})).
			Owns(&appsv1.Deployment{}).
			Owns(&corev1.ConfigMap{}).
			Watches(o.themes.Empty(), handler.EnqueueRequestsFromMapFunc(o.sitesUsing), builder.WithPredicates(predicate.GenerationChangedPredicate{})).
			Watches(secretMetadata(), &handler.EnqueueRequestForObject{}).
			Complete(reconcile.Func(o.reconcileSite)),
		builder.ControllerManagedBy(mgr).Named("themes").
			For(o.themes.Empty()).
			Watches(o.sites.Empty(), handler.EnqueueRequestsFromMapFunc(toTheme)).
			Complete(onObject(o, o.themes, o.countSites)),
	)
}

func (o *siteOperator) setupWithWorker(w *workers.Worker) error {
	o.Client = w.Client()
	return errors.Join(
		w.IndexField(o.sites.Empty(), themeIndex, themeOf),
		w.Controller("sites").
			For(o.sites.Empty(), predicate.GenerationChangedPredicate{}).
			Owns(&appsv1.Deployment{}).
			Owns(&corev1.ConfigMap{}).
			Watches(o.themes.Empty(), handler.EnqueueRequestsFromMapFunc(o.sitesUsing), predicate.GenerationChangedPredicate{}).
			Watches(secretMetadata(), &handler.EnqueueRequestForObject{}).
			Complete(reconcile.Func(o.reconcileSite)),
		w.Controller("themes").
			For(o.themes.Empty()).
			Watches(o.sites.Empty(), handler.EnqueueRequestsFromMapFunc(toTheme)).
			Complete(onObject(o, o.themes, o.countSites)),
	)
}

func secretMetadata() client.Object {
	return &metav1.PartialObjectMetadata{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Secret"}}
}

func themeOf(site client.Object) []string { return []string{field(site, "spec.theme")} }

func toTheme(_ context.Context, site client.Object) []reconcile.Request {
	return requestFor(site.GetNamespace(), field(site, "spec.theme"))
}

func (o *siteOperator) sitesUsing(ctx context.Context, theme client.Object) (requests []reconcile.Request) {
	sites := o.sites.EmptyList()
	if o.List(ctx, sites, client.InNamespace(theme.GetNamespace()), client.MatchingFields{themeIndex: theme.GetName()}) != nil {
		return nil
	}
	for _, name := range namesIn(sites) {
		requests = append(requests, requestFor(theme.GetNamespace(), name)...)
	}
	return requests
}

func (o *siteOperator) countSites(ctx context.Context, theme *unstructured.Unstructured) error {
	theme.Object["status"] = specOf("sites", fmt.Sprint(len(o.sitesUsing(ctx, theme))))
	return o.Status().Update(ctx, theme)
}

func (o *siteOperator) reconcileSite(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	site := o.sites.Empty()
	if err := o.Get(ctx, request.NamespacedName, site); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	if site.GetDeletionTimestamp() != nil {
		if err := o.register(ctx, site, "null"); err != nil || !controllerutil.RemoveFinalizer(site, siteFinalizer) {
			return reconcile.Result{}, err
		}
		return reconcile.Result{}, o.Update(ctx, site)
	}
	// A slow site gets nowhere without a retry and a timer, since these runs write nothing.
	if o.attempts.note("%s", request.Name); field(site, "spec.slow") != "" {
		switch o.attempts.count(request.Name) {
		case 1:
			return reconcile.Result{}, errors.New("not yet")
		case 2:
			panic("not yet")
		case 3:
			return reconcile.Result{RequeueAfter: 200 * time.Millisecond}, nil
		}
	}
	if controllerutil.AddFinalizer(site, siteFinalizer) {
		if err := o.Update(ctx, site); err != nil {
			return reconcile.Result{}, err
		}
	}
	replicas, err := strconv.ParseInt(field(site, "spec.replicas"), 10, 32)
	if err != nil {
		return reconcile.Result{}, errors.Join(o.setPhase(ctx, site, "Invalid"), reconcile.TerminalError(err))
	}
	if err := errors.Join(o.register(ctx, site, `"live"`), o.configure(ctx, site), o.deploy(ctx, site, int32(replicas))); err != nil {
		return reconcile.Result{}, err
	}
	return reconcile.Result{}, o.setPhase(ctx, site, "Ready")
}

func (o *siteOperator) register(ctx context.Context, site client.Object, value string) error {
	registry := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: site.GetNamespace(), Name: "registry"}}
	return o.Patch(ctx, registry, mergePatch(`{"data":{%q:%s}}`, site.GetName(), value))
}

func (o *siteOperator) configure(ctx context.Context, site client.Object) error {
	theme, secret := o.themes.Empty(), &corev1.Secret{}
	if err := errors.Join(
		client.IgnoreNotFound(o.Get(ctx, client.ObjectKey{Namespace: site.GetNamespace(), Name: field(site, "spec.theme")}, theme)),
		client.IgnoreNotFound(o.Get(ctx, client.ObjectKeyFromObject(site), secret)),
	); err != nil {
		return err
	}
	owner := metav1apply.OwnerReference().WithAPIVersion(o.sites.GVK().GroupVersion().String()).WithKind(o.sites.GVK().Kind).
		WithName(site.GetName()).WithUID(site.GetUID()).WithController(true)
	return o.Apply(ctx, corev1apply.ConfigMap(site.GetName(), site.GetNamespace()).WithOwnerReferences(owner).
		WithData(map[string]string{"colour": field(theme, "spec.colour"), "user": string(secret.Data["user"])}),
		client.FieldOwner("sites"), client.ForceOwnership)
}

func (o *siteOperator) deploy(ctx context.Context, site client.Object, replicas int32) error {
	deployment := newDeployment(metav1.ObjectMeta{Namespace: site.GetNamespace(), Name: site.GetName()})
	_, err := controllerutil.CreateOrUpdate(ctx, o, deployment, func() error {
		deployment.Spec.Replicas = &replicas
		return controllerutil.SetControllerReference(site, deployment, o.Scheme())
	})
	return err
}

func (o *siteOperator) setPhase(ctx context.Context, site client.Object, phase string) error {
	return o.Status().Patch(ctx, site, mergePatch(`{"status":{"phase":%q,"observed":%d}}`, phase, site.GetGeneration()))
}
