package testbed

// Connect returns a cluster that something else has started. It has no Server.
func Connect(t T, kubeconfig string) *Cluster {
	t.Helper()
	setLogger()
	c := &Cluster{Access: Access{Kubeconfig: kubeconfig}}
	Must(t, c.connect())
	return c
}
