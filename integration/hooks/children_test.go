package hooks

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
)

const (
	service    = "apiVersion: v1, kind: Service"
	deployment = "apiVersion: apps/v1, kind: Deployment"
	definition = "apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition"
	configMaps = "apiVersion: v1, resource: configmaps"
)

// underEachStrategy plays a scenario under dynamic-apply and under server-side apply.
func underEachStrategy(t *testing.T, name string, play func(*fixture)) {
	for strategy, e := range map[string]*engine{"dynamic": crdbus, "server-side": serverSide} {
		t.Run(name+"/"+strategy, func(t *testing.T) {
			t.Parallel()
			play(newFixture(t, e))
		})
	}
}

func (f *fixture) desireConfigMap(data string) {
	f.Helper()
	f.setParent(`sync: {status: {}, children: [{` + configMap + `, metadata: {name: a}, data: {` + data + `}}]}`)
}

func TestAChildThatCouldNotBeCreatedAgainIsKept(t *testing.T) {
	t.Parallel()
	for _, method := range []string{"Recreate", "RollingRecreate"} {
		underEachStrategy(t, method, func(f *fixture) {
			f.composite(`childResources: [{` + configMaps + `, updateStrategy: {method: ` + method + `}}]`)
			f.desireConfigMap(`k: v`)
			a := f.expect(f.ref(configMap, "a"), "")
			f.desireConfigMap(`"not valid!": v`)
			f.expectEvent(f.parent, "SyncError", "not valid!")
			f.sync()
			f.expectUntouched(a)
			f.desireConfigMap(`k: w`)
			f.expect(a, `data: {k: w}`)
		})
	}
	underEachStrategy(t, "admission refuses it", func(f *fixture) {
		f.apply(`apiVersion: v1, kind: ServiceAccount, metadata: {name: default}`)
		f.composite(`childResources: [{apiVersion: v1, resource: pods, updateStrategy: {method: Recreate}}]`)
		desire := func(account string) {
			f.setParent(`sync: {children: [{apiVersion: v1, kind: Pod, metadata: {name: a}, spec: {serviceAccountName: ` + account + `, containers: [{name: c, image: i}]}}]}`)
		}
		desire("default")
		a := f.expect(f.ref("apiVersion: v1, kind: Pod", "a"), "")
		desire("missing")
		f.expectEvent(f.parent, "SyncError", "Pod $ID/a")
		f.expectUntouched(a)
	})
}

func TestAChildWhoseKindOrNamespaceIsMisspeltIsKept(t *testing.T) {
	f := parallel(t)
	f.composite(`childResources: [{` + configMaps + `}]`)
	f.desireConfigMap(`k: v`)
	a := f.expect(f.ref(configMap, "a"), "")
	for _, child := range []string{
		`apiVersion: v1, kind: Configmap, metadata: {name: a}`, `apiVersion: core/v1, kind: ConfigMap, metadata: {name: a}`,
		configMap + `, metadata: {name: a, namespace: x$ID}`, `apiVersion: v1, kind: ConfgMap, metadata: {name: a}`,
	} {
		f.setParent(`sync: {children: [{` + child + `}]}`)
		f.sync()
		f.expectUntouched(a)
	}
	// A namesake that waits for another group's kind is no misspelling.
	f.setParent(`sync: {children: [{$LATE, metadata: {name: a}}]}`)
	cluster.WaitGone(t, a)
}

func TestAChildIsNotReplacedByAnInvalidOneOfAnotherName(t *testing.T) {
	t.Parallel()
	underEachStrategy(t, "ConfigMap", func(f *fixture) {
		f.composite(`childResources: [{` + configMaps + `}, {$PARTS}]`)
		f.setParent(`sync: {children: [{` + configMap + `, metadata: {name: cfg-abc}}, {$PART, metadata: {name: other}}]}`)
		old, other := f.expect(f.ref(configMap, "cfg-abc"), ""), f.expect(f.part("other"), "")
		desire := func(data string) {
			f.setParent(`sync: {children: [{` + configMap + `, metadata: {name: cfg-def}, data: {` + data + `}}]}`)
		}
		for _, data := range []string{`"not valid!": v`, `k: 1`} {
			desire(data)
			f.sync()
			f.expectUntouched(old)
		}
		f.expectEvent(f.parent, "SyncError", "ConfigMap $ID/cfg-abc: it is kept")
		cluster.WaitGone(f, other)
		desire(`k: v`)
		f.expect(f.ref(configMap, "cfg-def"), "")
		cluster.WaitGone(f, old)
	})
}

// desireNodePort has the hook ask for a Service, and returns its node port. Nil asks for any port.
func (f *fixture) desireNodePort(namespace, name string, port any) any {
	f.Helper()
	f.setParent(`sync: {children: [{` + service + `, metadata: {name: ` + name + `, namespace: ` + namespace + `},
		spec: {type: NodePort, ports: [{port: 80, nodePort: ` + encode(port) + `}]}}]}`)
	named := f.ref(service, name)
	named.SetNamespace(namespace)
	return f.expect(named, "").Object["spec"].(object)["ports"].([]any)[0].(object)["nodePort"]
}

func TestWhatTheOldChildHoldsDoesNotKeepItFromBeingReplaced(t *testing.T) {
	t.Parallel()
	underEachStrategy(t, "node port", func(f *fixture) {
		f.things = f.things.ClusterScoped()
		f.composite(`childResources: [{apiVersion: v1, resource: services}]`)
		port := f.desireNodePort(f.id, "a", nil)
		f.desireNodePort(f.id, "b", port)
		f.desireNodePort(cluster.Namespace(f), "b", port)
	})
	t.Run("quota", func(t *testing.T) {
		f := parallel(t)
		f.composite(`childResources: [{` + configMaps + `}]`)
		f.desireConfigMap(`k: v`)
		a := f.expect(f.ref(configMap, "a"), "")
		f.enforceQuota(`configmaps: "1"`, `configmaps: "1"`, configMap)
		f.setParent(`sync: {children: [{` + configMap + `, metadata: {name: b}}]}`)
		cluster.WaitGone(t, a)
	})
}

func TestAChildMovesOnlyToWhereItCanBeCreated(t *testing.T) {
	t.Parallel()
	underEachStrategy(t, "cluster-scoped parent", func(f *fixture) {
		const namespaceKind = "apiVersion: v1, kind: Namespace"
		f.things = f.things.ClusterScoped()
		f.composite(`childResources: [{` + configMaps + `}]`)
		desire := func(namespace string) {
			f.setParent(`sync: {children: [{` + configMap + `, metadata: {name: a, namespace: "` + namespace + `"}}]}`)
		}
		desire(f.id)
		a := f.expect(f.ref(configMap, "a"), "")
		for namespace, cause := range map[string]string{"": "it needs a namespace", "x$ID": `"x$ID" not found`} {
			desire(namespace)
			f.expectEvent(f.parent, "SyncError", cause)
			f.expectUntouched(a)
		}
		f.expectEvent(f.parent, "SyncError", "ConfigMap $ID/a: it is kept")

		taken, closing := cluster.Namespace(f), cluster.Namespace(f)
		f.apply(configMap + `, metadata: {name: a, namespace: ` + taken + `,
			ownerReferences: [{apiVersion: v1, kind: Namespace, name: $ID, controller: true, uid: "` + string(f.expect(f.ref(namespaceKind, f.id), "").GetUID()) + `"}]}`)
		f.apply(configMap + `, metadata: {name: keeper, namespace: ` + closing + `, finalizers: [example.com/keep]}`)
		f.remove(f.ref(namespaceKind, closing))
		testbed.Eventually(f, func() error {
			probe := f.ref(configMap, "probe")
			probe.SetNamespace(closing)
			if cluster.Client.Create(f.Context(), probe, client.DryRunAll) == nil {
				return errors.New("the namespace still takes objects")
			}
			return nil
		})
		for _, place := range []string{taken + `}`, closing + `}`, cluster.Namespace(f) + `}, data: {"not valid!": v}`} {
			f.setParent(`sync: {children: [{` + configMap + `, metadata: {name: a, namespace: ` + place + `}]}`)
			f.sync()
			f.expectUntouched(a)
		}
		desire(cluster.Namespace(f))
		cluster.WaitGone(f, a)
	})
}

// enforceQuota sets the status too, since the dev cluster has no controller that counts a quota's use.
func (f *fixture) enforceQuota(hard, used, probe string) {
	f.Helper()
	quota := f.apply(`apiVersion: v1, kind: ResourceQuota, metadata: {name: q}, spec: {hard: {` + hard + `}}`)
	f.patchStatus(quota, `hard: {`+hard+`}, used: {`+used+`}`)
	testbed.Eventually(f, func() error {
		if err := cluster.Client.Create(f.Context(), f.ref(probe, "probe"), client.DryRunAll); !strings.Contains(fmt.Sprint(err), "exceeded quota") {
			return fmt.Errorf("the quota is not in force: %w", err)
		}
		return nil
	})
}

func TestAFullQuotaKeepsOnlyAChildThatFreesNoneOfIt(t *testing.T) {
	t.Parallel()
	podSpec := func(image string) string {
		return `spec: {restartPolicy: Never, containers: [{name: c, image: ` + image + `}]}`
	}
	t.Run("Job", func(t *testing.T) {
		f := parallel(t)
		job := func(image string) string {
			return `apiVersion: batch/v1, kind: Job, spec: {template: {` + podSpec(image) + `}}`
		}
		f.composite(`childResources: [{apiVersion: batch/v1, resource: jobs, updateStrategy: {method: Recreate}}]`)
		f.setParent(`sync: {children: [{metadata: {name: a}, ` + job("old") + `}]}`)
		a := f.expect(f.ref(job("old"), "a"), "")
		f.enforceQuota(`count/jobs.batch: "1"`, `count/jobs.batch: "1"`, job("old"))
		f.setParent(`sync: {children: [{metadata: {name: a}, ` + job("new") + `}]}`)
		cluster.WaitGone(t, a)
	})
	t.Run("finished Pod", func(t *testing.T) {
		f := parallel(t)
		pod := func(image string) string { return `apiVersion: v1, kind: Pod, ` + podSpec(image) }
		f.apply(`apiVersion: v1, kind: ServiceAccount, metadata: {name: default}`)
		f.composite(`childResources: [{apiVersion: v1, resource: pods, updateStrategy: {method: Recreate}}]`)
		f.setParent(`sync: {children: [{metadata: {name: a}, ` + pod("old") + `}]}`)
		f.patchStatus(f.expect(f.ref(pod("old"), "a"), ""), `phase: Succeeded`)
		a := f.expect(f.ref(pod("old"), "a"), "")
		f.expectCall("sync", `children: {Pod.v1: {a: {status: {phase: Succeeded}}}}`)
		f.enforceQuota(`pods: "1"`, `pods: "1"`, pod("old"))
		f.setParent(`sync: {children: [{metadata: {name: a}, ` + pod("new") + `}]}`)
		f.expectEvent(f.parent, "SyncError", "it is kept")
		f.expectUntouched(a)
	})
}

func TestWhatTheOldChildHoldsDoesNotKeepItFromBeingRecreated(t *testing.T) {
	t.Parallel()
	underEachStrategy(t, "node port", func(f *fixture) {
		f.composite(`childResources: [{apiVersion: v1, resource: services, updateStrategy: {method: Recreate}}]`)
		desire := func(version, address, port string) {
			f.setParent(`sync: {children: [{` + service + `, metadata: {name: a}, spec: {type: NodePort, selector: {v: ` + version + `}` + address + `, ports: [{port: 80` + port + `}]}}]}`)
		}
		desire("old", "", "")
		spec := f.expect(f.ref(service, "a"), "").Object["spec"].(object)
		desire("new", fmt.Sprint(", clusterIP: ", spec["clusterIP"]), fmt.Sprint(", nodePort: ", spec["ports"].([]any)[0].(object)["nodePort"]))
		f.expect(f.ref(service, "a"), `spec: {selector: {v: new}}`)
	})
	underEachStrategy(t, "quota", func(f *fixture) {
		const claim = "apiVersion: v1, kind: PersistentVolumeClaim"
		f.composite(`childResources: [{apiVersion: v1, resource: persistentvolumeclaims, updateStrategy: {method: Recreate}}]`)
		desire := func(size string) {
			f.setParent(`sync: {children: [{` + claim + `, metadata: {name: a}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: ` + size + `}}}}]}`)
		}
		desire("2Gi")
		a := f.expect(f.ref(claim, "a"), "")
		f.enforceQuota(`requests.storage: 3Gi`, `requests.storage: 2Gi`, claim+`, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 2Gi}}}`)

		desire("4Gi")
		f.expectEvent(f.parent, "SyncError", "exceeded quota")
		f.expectUntouched(a)
		desire("3Gi")
		f.expect(a, `metadata: {deletionTimestamp: "*"}`) // its protection finalizer keeps it in view
	})
}

// crdChild starts a controller whose child is the CRD of lates, and stores an object with spec.a.
// The function that it returns has the hook ask for a schema with only the given fields.
func crdChild(f *fixture, method string) (late *unstructured.Unstructured, desire func(fields ...string)) {
	f.things = f.things.ClusterScoped()
	f.composite(`childResources: [{apiVersion: apiextensions.k8s.io/v1, resource: customresourcedefinitions, updateStrategy: {method: ` + method + `}}]`)
	desire = func(fields ...string) {
		spec := apiextensionsv1.JSONSchemaProps{Type: "object", Properties: map[string]apiextensionsv1.JSONSchemaProps{}}
		for _, field := range fields {
			spec.Properties[field] = apiextensionsv1.JSONSchemaProps{Type: "integer"}
		}
		lates := f.lates()
		lates.Spec.Versions[0].Schema.OpenAPIV3Schema = &apiextensionsv1.JSONSchemaProps{
			Type: "object", Properties: map[string]apiextensionsv1.JSONSchemaProps{"spec": spec},
		}
		f.setParent(`sync: {children: [{` + definition + `, metadata: {name: ` + lateKind + `}, spec: ` + encode(lates.Spec) + `}]}`)
	}
	desire("a")
	late = f.lates().Object(f.id, "stored", object{"a": int64(1)})
	testbed.Eventually(f, func() error { return cluster.Client.Create(f.Context(), late) })
	return late, desire
}

func TestAChildCRDIsNotChangedOrRecreatedAtTheCostOfItsObjects(t *testing.T) {
	t.Parallel()
	for method, refusal := range map[string]string{"InPlace": "spec.a", "Recreate": "would delete its objects, such as"} {
		underEachStrategy(t, method, func(f *fixture) {
			late, desire := crdChild(f, method)
			desire("b")
			f.expectEvent(f.parent, "SyncError", refusal)
			f.expectNow(late, `spec: {a: 1}`)
			f.remove(late)
			f.sync()
			f.expect(f.ref(definition, f.expand(lateKind)), `spec: {versions: [{schema: {openAPIV3Schema: {properties: {spec: {properties: {a: null, b: "*"}}}}}}]}`)
		})
	}
}

func TestAChildCRDThatHasObjectsGoesOnlyWithItsParent(t *testing.T) {
	t.Parallel()
	t.Run("its name is misspelt", func(t *testing.T) {
		f := parallel(t)
		late, _ := crdChild(f, "InPlace")
		f.setParent(`sync: {children: [{` + definition + `, metadata: {name: x` + lateKind + `}, spec: ` + encode(f.lates().Spec) + `}]}`)
		f.sync()
		f.expectUntouched(late)
		f.setParent(`sync: {}`)
		f.expectEvent(f.parent, "SyncError", "would delete its objects, such as $ID/stored")
		f.expectUntouched(late)
		f.remove(late)
		f.sync()
		cluster.WaitGone(f, f.ref(definition, f.expand(lateKind)))
	})
	t.Run("its parent is finalized", func(t *testing.T) {
		f := parallel(t)
		crdChild(f, "InPlace")
		f.composite(`hooks: {$SYNC, $FINALIZE}, childResources: [{apiVersion: apiextensions.k8s.io/v1, resource: customresourcedefinitions}]`)
		f.expect(f.parent, `metadata: {finalizers: ["*"]}`)
		f.remove(f.parent)
		cluster.WaitGone(f, f.ref(definition, f.expand(lateKind)))
	})
}

func (f *fixture) desireInitContainers(names ...string) {
	f.Helper()
	var containers []string
	for _, name := range names {
		containers = append(containers, `{name: `+name+`, image: i}`)
	}
	f.setParent(`sync: {children: [{` + deployment + `, metadata: {name: a}, spec: {selector: {matchLabels: {a: b}}, template: {metadata: {labels: {a: b}},
		spec: {containers: [{name: c, image: i}], initContainers: [` + strings.Join(containers, ",") + `]}}}}]}`)
}

const deploymentsInPlace = `childResources: [{apiVersion: apps/v1, resource: deployments, updateStrategy: {method: InPlace}}]`

func TestListsTakeTheOrderOfTheReplyAndKeepOthersElements(t *testing.T) {
	f := parallel(t)
	f.composite(deploymentsInPlace)
	f.desireInitContainers("second")
	a := f.expect(f.ref(deployment, "a"), "")
	f.patch(a, `spec: {template: {spec: {initContainers: [{name: injected, image: i}, {name: second, image: i}]}}}`)
	f.desireInitContainers("first", "second")
	f.expect(a, `spec: {template: {spec: {initContainers: [{name: injected}, {name: first}, {name: second}]}}}`)
	f.desireInitContainers("second", "first")
	f.expect(a, `spec: {template: {spec: {initContainers: [{name: injected}, {name: second}, {name: first}]}}}`)
	f.expectRest()
}

var longText = strings.Repeat("x", 300_000)

func TestAChildMayBeLargerThanAnAnnotation(t *testing.T) {
	t.Parallel()
	for _, method := range []string{"InPlace", "Recreate"} {
		underEachStrategy(t, method, func(f *fixture) {
			desire := func(data string) {
				f.answer(f.replying(`children: [{` + configMap + `, metadata: {name: a}, data: {` + data + `}}]`))
				f.setParent(`change: ` + testbed.Unique("c"))
			}
			f.composite(`childResources: [{` + configMaps + `, updateStrategy: {method: ` + method + `}}]`)
			desire(`dropped: a, text: ` + longText)
			a := f.expect(f.ref(configMap, "a"), `data: {dropped: a}`)
			f.expectRest()
			f.expectUntouched(a)
			desire(`text: y` + longText)
			f.expect(a, `data: {dropped: null, text: y`+longText+`}`)
			desire(`small: a`)
			f.expect(a, `data: {text: null, small: a}`)
			f.expectNoErrors(f.parent)
		})
	}
}

func serverSideUndeclaredChild(f *fixture) {
	f.composite(`childResources: []`)
	f.setParent(`sync: {children: [{$PART, metadata: {name: a}, spec: {v: 1, dropped: 1}}]}`)
	a := f.expect(f.part("a"), `metadata: {`+ownedByP+`}`)
	f.setParent(`sync: {children: [{$PART, metadata: {name: a}, spec: {v: 2}}]}`)
	f.expect(a, `spec: {v: 2, dropped: null}`)
	f.patch(a, `spec: {v: drifted}`)
	f.sync()
	f.expect(a, `spec: {v: 2}`)
	f.checkpoint()
	if !f.engine.peer {
		f.awaitUndeclaredKinds()
		f.expectRest()
	}
}

// takenNames has a hook ask for the names of an object with no controller, and of another's child.
func takenNames(serverSideApply bool) func(*fixture) {
	return func(f *fixture) {
		unowned := f.apply(`$PART, metadata: {name: unowned}, spec: {theirs: 1}`)
		owner := f.apply(configMap + `, metadata: {name: owner}`)
		owned := f.apply(`$PART, metadata: {name: owned,
			ownerReferences: [{` + configMap + `, name: owner, controller: true, uid: "` + string(owner.GetUID()) + `"}]}`)
		f.composite(``)
		f.setParent(`sync: {children: [{$PART, metadata: {name: unowned}, spec: {v: 1}}, {$PART, metadata: {name: owned}, spec: {v: 1}}]}`)
		f.sync()
		outcome := "exists already with no controller, and is left"
		if serverSideApply {
			outcome = "existed already with no controller, and was taken over"
			f.expect(unowned, `spec: {theirs: 1, v: 1}, metadata: {`+ownedByP+`}`)
		} else {
			f.expectUntouched(unowned)
		}
		f.expectUntouched(owned)
		f.checkpoint()
		if !f.engine.peer {
			f.expectEvent(f.parent, "ChildNameTaken", "Part $ID/unowned "+outcome)
			f.expectEvent(f.parent, "ChildNameTaken", "Part $ID/owned belongs to ConfigMap owner")
			f.expectRest()
		}
	}
}

const clusterRole = "apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole"

func clusterScopedChildOfANamespacedParent(f *fixture) {
	f.composite(``)
	f.setParent(`sync: {children: [{` + clusterRole + `, metadata: {name: $ID}}]}`)
	f.expect(f.ref(clusterRole, f.id), `metadata: {`+ownedByP+`}`)
	if !f.engine.peer {
		f.expectEvent(f.parent, "ChildCannotBeOwned", "ClusterRole $ID is cluster-scoped")
	}
}

func TestAnObjectInAnotherNamespaceIsNeverGivenAnOwnerThatWouldHaveItCollected(t *testing.T) {
	t.Parallel()
	underEachStrategy(t, "unowned", func(f *fixture) {
		elsewhere := cluster.Namespace(f)
		theirs := f.apply(configMap + `, metadata: {name: a, namespace: ` + elsewhere + `}`)
		f.composite(``)
		f.setParent(`sync: {children: [{` + configMap + `, metadata: {name: a, namespace: ` + elsewhere + `}}]}`)
		f.expectEvent(f.parent, "ChildCannotBeOwned", "outside its parent's namespace")
		f.expectEvent(f.parent, "ChildNameTaken", "left as it is")
		f.expectUntouched(theirs)
	})
}
