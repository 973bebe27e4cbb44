package workers

import (
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/version"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/crdbus/crdbus/internal/protocol"
)

// mapperOf maps the kinds that are served, preferring their most stable version.
func mapperOf(kinds []protocol.Kind) meta.RESTMapper {
	kinds = slices.DeleteFunc(kinds, func(k protocol.Kind) bool { return k.Resource == "" || k.Missing() })
	slices.SortStableFunc(kinds, func(a, b protocol.Kind) int {
		if a.Group != b.Group {
			return strings.Compare(a.Group, b.Group)
		}
		return version.CompareKubeAwareVersionStrings(b.Version, a.Version)
	})
	var versions []schema.GroupVersion
	var priority meta.PriorityRESTMapper
	for _, kind := range kinds {
		if gv := kind.GroupVersionKind().GroupVersion(); len(versions) == 0 || versions[len(versions)-1] != gv {
			versions = append(versions, gv)
			priority.KindPriority = append(priority.KindPriority, gv.WithKind(meta.AnyKind))
			priority.ResourcePriority = append(priority.ResourcePriority, gv.WithResource(meta.AnyResource))
		}
	}
	mapper := meta.NewDefaultRESTMapper(versions)
	for _, kind := range kinds {
		gvk, scope := kind.GroupVersionKind(), meta.RESTScopeRoot
		if kind.Namespaced {
			scope = meta.RESTScopeNamespace
		}
		gv := gvk.GroupVersion()
		mapper.AddSpecific(gvk, gv.WithResource(kind.Resource), gv.WithResource(strings.ToLower(kind.Kind)), scope)
	}
	priority.Delegate = mapper
	return priority
}

// recordMapper answers from the kind records as they are at each call, and so remembers nothing.
type recordMapper struct{ worker *Worker }

// mapped asks the records of a group, or discovery while no watcher stands behind them.
func mapped[T any](m recordMapper, group string, ask func(meta.RESTMapper) (T, error)) (none T, _ error) {
	records, current := m.worker.kinds.records(group)
	if current && !slices.ContainsFunc(records, func(k protocol.Kind) bool { return k.Resource == "" && k.Group == group }) {
		return ask(mapperOf(records))
	}
	discovered, err := apiutil.NewDynamicRESTMapper(m.worker.config, m.worker.http)
	if err != nil {
		return none, err
	}
	return ask(discovered)
}

func (m recordMapper) KindFor(resource schema.GroupVersionResource) (schema.GroupVersionKind, error) {
	return mapped(m, resource.Group, func(r meta.RESTMapper) (schema.GroupVersionKind, error) { return r.KindFor(resource) })
}

func (m recordMapper) KindsFor(resource schema.GroupVersionResource) ([]schema.GroupVersionKind, error) {
	return mapped(m, resource.Group, func(r meta.RESTMapper) ([]schema.GroupVersionKind, error) { return r.KindsFor(resource) })
}

func (m recordMapper) ResourceFor(partial schema.GroupVersionResource) (schema.GroupVersionResource, error) {
	return mapped(m, partial.Group, func(r meta.RESTMapper) (schema.GroupVersionResource, error) { return r.ResourceFor(partial) })
}

func (m recordMapper) ResourcesFor(partial schema.GroupVersionResource) ([]schema.GroupVersionResource, error) {
	return mapped(m, partial.Group, func(r meta.RESTMapper) ([]schema.GroupVersionResource, error) { return r.ResourcesFor(partial) })
}

func (m recordMapper) RESTMapping(kind schema.GroupKind, versions ...string) (*meta.RESTMapping, error) {
	mapping, err := mapped(m, kind.Group, func(r meta.RESTMapper) (*meta.RESTMapping, error) { return r.RESTMapping(kind, versions...) })
	m.noteMiss(err, kind, versions)
	return mapping, err
}

func (m recordMapper) RESTMappings(kind schema.GroupKind, versions ...string) ([]*meta.RESTMapping, error) {
	mappings, err := mapped(m, kind.Group, func(r meta.RESTMapper) ([]*meta.RESTMapping, error) { return r.RESTMappings(kind, versions...) })
	m.noteMiss(err, kind, versions)
	return mappings, err
}

func (m recordMapper) noteMiss(err error, kind schema.GroupKind, versions []string) {
	if !meta.IsNoMatchError(err) {
		return
	}
	if len(versions) == 0 {
		versions = []string{""}
	}
	for _, version := range versions {
		m.worker.ambient.noteUnmapped(protocol.RefOf(kind.WithVersion(version)))
	}
}

func (m recordMapper) ResourceSingularizer(resource string) (string, error) {
	return mapped(m, "", func(r meta.RESTMapper) (string, error) { return r.ResourceSingularizer(resource) })
}
