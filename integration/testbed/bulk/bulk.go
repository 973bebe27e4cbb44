// Package bulk writes straight to a dev cluster's etcd: more objects than a test has time to create
// one by one, or objects that must keep their UIDs.
package bulk

import (
	"io/fs"
	"path"
	"path/filepath"

	clientv3 "go.etcd.io/etcd/client/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/crdbus/crdbus/integration/testbed"
)

// These keep a transaction within etcd's default limits.
const (
	maxPuts  = 128
	maxBytes = 256 << 10
)

// Load writes custom objects to the cluster's etcd, as restoring a backup does. The API server then
// serves them like any others. It is quickest before the CRD is installed.
func Load(t testbed.T, cluster *testbed.Cluster, crd testbed.CRD, count int, object func(i int) *unstructured.Unstructured) {
	t.Helper()
	etcd := connect(t, cluster)
	defer etcd.Close()

	var puts []clientv3.Op
	size := 0
	for i := range count {
		o := object(i)
		o.SetUID(uuid.NewUUID())
		o.SetGeneration(1)
		o.SetCreationTimestamp(metav1.Now())
		body, err := o.MarshalJSON()
		testbed.Must(t, err)
		key := path.Join("/registry", crd.Spec.Group, crd.Spec.Names.Plural, o.GetNamespace(), o.GetName())
		puts, size = append(puts, clientv3.OpPut(key, string(body))), size+len(body)
		if len(puts) == maxPuts || size > maxBytes || i == count-1 {
			_, err := etcd.Txn(t.Context()).Then(puts...).Commit()
			testbed.Must(t, err)
			puts, size = nil, 0
		}
	}
}

// Restore stores each file of backup under its path, such as registry/namespaces/shop.
func Restore(t testbed.T, cluster *testbed.Cluster, backup fs.FS) {
	t.Helper()
	etcd := connect(t, cluster)
	defer etcd.Close()
	testbed.Must(t, fs.WalkDir(backup, ".", func(key string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		value, err := fs.ReadFile(backup, key)
		if err == nil {
			_, err = etcd.Put(t.Context(), "/"+key, string(value))
		}
		return err
	}))
}

func connect(t testbed.T, cluster *testbed.Cluster) *clientv3.Client {
	etcd, err := clientv3.New(clientv3.Config{Endpoints: []string{"unix://" + filepath.Join(cluster.Server.Dir, "etcd.sock")}})
	testbed.Must(t, err)
	return etcd
}
