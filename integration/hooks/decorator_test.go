package hooks

import "testing"

func decoration(f *fixture) {
	f.decorator(`resources: [{$THINGS, labelSelector: {matchLabels: {l: a}}, annotationSelector: {matchExpressions: [{key: wanted, operator: Exists}]}}]`)
	f.expectEvent(f.controller, "Started", "")
	f.setParent(`sync: {labels: {added: a, removed: null}, annotations: {note: text}, status: {s: 1}, attachments: [{$PART, metadata: {name: a}}]}`)
	f.patch(f.parent, `metadata: {labels: {l: a, removed: a}}`)
	f.expectNoCalls()
	foreign := f.apply(`$PART, metadata: {name: foreign, ownerReferences: [
		{apiVersion: $ID.example.com/v1, kind: Thing, name: p, controller: true, uid: "` + string(f.parent.GetUID()) + `"}]}`)

	f.patch(f.parent, `metadata: {annotations: {wanted: "any text, even this"}}`)
	a := f.expect(f.part("a"), `metadata: {`+ownedByP+`, labels: null, annotations: {metacontroller.k8s.io/decorator-controller: $ID}}`)
	f.expectCall("sync", `attachments: {Part.example.com/v1: {a: "*", foreign: null}}, related: {}, finalizing: false,
		object: {metadata: {labels: {l: a, added: a, removed: null}, annotations: {note: text}}, status: {s: 1, observedGeneration: null}}`)
	f.checkpoint()

	f.setParent(`sync: {}`)
	cluster.WaitGone(f, a)
	f.expectNow(f.parent, `status: {s: 1}, metadata: {labels: {added: a}}`)
	f.expectUntouched(foreign)
	f.checkpoint()
}

func decoratorFinalizes(f *fixture) {
	f.decorator(`hooks: {$SYNC, $FINALIZE}`)
	f.setParent(`sync: {attachments: [{$PART, metadata: {name: a}}]}, finalize: {finalized: true}`)
	a := f.expect(f.part("a"), "")
	f.patch(f.parent, `metadata: {finalizers: [metacontroller.io/decoratorcontroller-$ID, example.com/other]}`)
	f.checkpoint()

	// The other finalizer keeps the garbage collector away, so the decorator deletes the attachment.
	f.remove(f.parent)
	cluster.WaitGone(f, a)
	f.expect(f.parent, `metadata: {finalizers: [example.com/other]}`)
	f.checkpoint()
}

func TestADecoratorServesSeveralBuiltInKinds(t *testing.T) {
	f := parallel(t)
	f.answer(f.replying(`labels: {decorated: "yes"}, status: {pruned: 1}`))
	const selector = "labelSelector: {matchLabels: {for: $ID}}, annotationSelector: {matchAnnotations: {wanted: 'yes'}}"
	f.decorator(`resources: [{apiVersion: v1, resource: configmaps, ` + selector + `}, {apiVersion: v1, resource: secrets, ` + selector + `}]`)
	for _, kind := range []string{configMap, secret} {
		f.parent = f.apply(kind + `, metadata: {name: a, labels: {for: $ID}, annotations: {wanted: "yes"}}, data: {k: dg==}`)
		f.expect(f.parent, `metadata: {labels: {decorated: "yes"}, annotations: {wanted: "yes"}}, data: {k: dg==}`)
		f.expectCall("sync", `object: {`+kind+`, data: {k: dg==}}`)
		if kind == configMap {
			f.expectRest()
		}
	}
}
