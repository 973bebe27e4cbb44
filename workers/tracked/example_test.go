package tracked_test

import (
	"context"
	"log"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/tracked"
)

// Give each ServiceAccount a ClusterRole that goes when the account does.
func ExampleChildren_Sync() {
	w, err := workers.New(workers.Options{})
	if err != nil {
		log.Fatal(err)
	}
	children := tracked.Children{Worker: w, Name: "example.com/roles"}
	err = w.Controller("roles").For(&corev1.ServiceAccount{}).
		Complete(reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
			var account corev1.ServiceAccount
			if err := w.Client().Get(ctx, request.NamespacedName, &account); err != nil {
				return reconcile.Result{}, client.IgnoreNotFound(err)
			}
			role := &rbacv1.ClusterRole{ObjectMeta: metav1.ObjectMeta{Name: account.Namespace + ":" + account.Name}}
			_, err := children.Sync(ctx, &account, role)
			return reconcile.Result{}, err
		}))
	if err != nil {
		log.Fatal(err)
	}
	if err := w.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
}
