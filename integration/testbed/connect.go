package testbed

import (
	"github.com/go-logr/logr"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"
)

// Connect returns a cluster that something else has started. It has no Server.
func Connect(t T, kubeconfig string) *Cluster {
	t.Helper()
	ctrllog.SetLogger(logr.Discard())
	c := &Cluster{Access: Access{Kubeconfig: kubeconfig}}
	Must(t, c.connect())
	return c
}
