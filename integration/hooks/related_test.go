package hooks

import "testing"

func relatedInV1(f *fixture) {
	named := f.apply(configMap + `, metadata: {name: named}`)
	f.apply(configMap + `, metadata: {name: unrelated}`)
	f.composite(`hooks: {$SYNC, $CUSTOMIZE}`)
	f.setParent(`customize: {relatedResources: [{apiVersion: v1, resource: configmaps, names: [named]},
		{apiVersion: v1, resource: secrets, labelSelector: {matchLabels: {for: $ID}}}, {apiVersion: v1, resource: namespaces, names: [$ID]}]}`)
	f.expectCall("sync", `related: {ConfigMap.v1: {named: "*", unrelated: null}, Secret.v1: {}}`)
	f.sync()

	f.patch(named, `data: {k: v}`)
	f.expectCall("sync", `related: {ConfigMap.v1: {named: {data: {k: v}}}}`)
	labelled := f.apply(secret + `, metadata: {name: labelled, labels: {for: $ID}}, data: {k: dg==}`)
	f.expectCall("sync", `related: {Secret.v1: {labelled: {data: {k: dg==}}}}`)
	f.checkpoint()
	f.patch(labelled, `metadata: {labels: {for: null}}`)
	f.expectCall("sync", `related: {Secret.v1: {}}`)
	if calls := f.callsTo("customize"); len(calls) != 1 || len(calls[0].body) != 2 {
		f.Errorf("calls to customize for one generation: %v", calls)
	}

	f.setParent(`customize: {relatedResources: [{apiVersion: v1, resource: configmaps, namespace: default}]}`)
	f.expectEvent(f.parent, "SyncError", "namespace")
}

func relatedInV2(f *fixture) {
	f.apply(`apiVersion: v1, kind: Namespace, metadata: {name: $ID-other, labels: {shares-with: $ID}}`)
	f.composite(`hooks: {sync: {version: v2, webhook: {url: $URL/sync}}, customize: {version: v2, webhook: {url: $URL/customize}}}`)
	f.setParent(`customize: {relatedResources: [{apiVersion: v1, resource: namespaces, names: [$ID]},
		{$PARTS, namespaceSelector: {matchLabels: {shares-with: $ID}}}, {apiVersion: v1, resource: configmaps, names: [$ID]}]}`)
	f.expectCall("sync", `related: {Namespace.v1: {$ID: "*"}, Part.example.com/v1: {}}`)
	f.apply(`$PART, metadata: {name: unselected}`)
	f.apply(`$PART, metadata: {name: a, namespace: $ID-other}`)
	f.apply(configMap + `, metadata: {name: $ID, namespace: $ID-other}`)
	f.expectCall("sync", `related: {Part.example.com/v1: {$ID-other/a: "*", $ID/unselected: null}, ConfigMap.v1: {$ID-other/$ID: "*"}}`)
	f.checkpoint()
}

func TestRelabellingANamespaceChangesWhatIsRelated(t *testing.T) {
	f := parallel(t)
	f.apply(`$PART, metadata: {name: a}`)
	f.composite(`hooks: {$SYNC, customize: {version: v2, webhook: {url: $URL/customize}}}`)
	f.setParent(`customize: {relatedResources: [{$PARTS, namespaceSelector: {matchLabels: {shares-with: $ID}}}]}`)
	f.expectCall("sync", `related: {Part.example.com/v1: {}}, parent: {status: "*"}`)
	f.apply(`apiVersion: v1, kind: Namespace, metadata: {name: $ID, labels: {shares-with: $ID}}`)
	f.expectCall("sync", `related: {Part.example.com/v1: {a: "*"}}`)
}
