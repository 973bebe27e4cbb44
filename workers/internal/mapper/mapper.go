// Package mapper is a RESTMapper that follows kinds as they come and go. It guarantees:
//
//   - It maps what client-go's discovery mapper maps, list kinds included.
//   - While the watcher is up, it answers from the current kind records and sends no request.
//   - Otherwise it asks the API server, and trusts the answers for DiscoveryLifetime.
package mapper

import (
	"cmp"
	"slices"
	"strings"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/version"
	"k8s.io/client-go/restmapper"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/catalog"
)

// DiscoveryLifetime bounds how stale a kind's name and scope can be while there is no watcher.
const DiscoveryLifetime = 5 * time.Second

// anyGroup stands for all groups together. No real group has this name.
const anyGroup = "*"

// Of maps those of the kinds that are served, and prefers each group's most stable version.
func Of(kinds ...protocol.Kind) meta.RESTMapper {
	kinds = slices.DeleteFunc(slices.Clone(kinds), func(k protocol.Kind) bool { return k.Resource == "" || k.Missing() })
	// Of two entries with one name the later wins, so a kind AllowList must follow the list of a kind Allow.
	slices.SortFunc(kinds, func(a, b protocol.Kind) int {
		return cmp.Or(cmp.Compare(a.Group, b.Group), version.CompareKubeAwareVersionStrings(b.Version, a.Version), cmp.Compare(a.Kind, b.Kind))
	})
	var groups []*restmapper.APIGroupResources
	for _, kind := range kinds {
		served := metav1.GroupVersionForDiscovery{Version: kind.Version}
		if len(groups) == 0 || groups[len(groups)-1].Group.Name != kind.Group {
			groups = append(groups, &restmapper.APIGroupResources{
				Group:              metav1.APIGroup{Name: kind.Group, PreferredVersion: served},
				VersionedResources: map[string][]metav1.APIResource{},
			})
		}
		group := groups[len(groups)-1]
		resources := group.VersionedResources[kind.Version]
		if len(resources) == 0 {
			group.Group.Versions = append(group.Group.Versions, served)
		}
		group.VersionedResources[kind.Version] = append(resources, metav1.APIResource{Name: kind.Resource, Kind: kind.Kind, Namespaced: kind.Namespaced})
	}
	return restmapper.NewDiscoveryRESTMapper(groups)
}

// Mapper implements meta.RESTMapper. It is safe for concurrent use.
type Mapper struct {
	catalog  *catalog.Copy
	discover func() (meta.RESTMapper, error)
	onMiss   func(protocol.Ref)

	mu sync.Mutex
	// byGroup has the mappers that were built since the catalog reached builtAt. The entry of a
	// group whose records are incomplete is nil.
	byGroup map[string]meta.RESTMapper
	builtAt protocol.CatalogRevision

	discovered   meta.RESTMapper
	discoveredAt time.Time
}

// New makes a Mapper. discover makes a mapper that asks the API server when it is first used.
// onMiss is called, on the asker's goroutine, with each kind that was asked for and is not served.
func New(records *catalog.Copy, discover func() (meta.RESTMapper, error), onMiss func(protocol.Ref)) *Mapper {
	return &Mapper{catalog: records, discover: discover, onMiss: onMiss, byGroup: map[string]meta.RESTMapper{}}
}

// forGroup gives the mapper that can answer for a group now.
func (m *Mapper) forGroup(group string) (meta.RESTMapper, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if built := m.fromRecords(group); built != nil {
		return built, nil
	}
	if time.Since(m.discoveredAt) >= DiscoveryLifetime {
		discovered, err := m.discover()
		if err != nil {
			return nil, err
		}
		m.discovered = discovered
		m.discoveredAt = time.Now()
	}
	return m.discovered, nil
}

// fromRecords gives nil if the records cannot answer. It must be called with mu held.
func (m *Mapper) fromRecords(group string) meta.RESTMapper {
	revision, current := m.catalog.Revision()
	if !current {
		return nil
	}
	if revision != m.builtAt {
		clear(m.byGroup)
		m.builtAt = revision
	}
	built, ok := m.byGroup[group]
	if !ok {
		built = m.build(group)
		m.byGroup[group] = built
	}
	return built
}

func (m *Mapper) build(group string) meta.RESTMapper {
	var records []protocol.Kind
	var complete bool
	if group == anyGroup {
		// One aggregated API that is down is no reason to ask the API server about all the others.
		_, complete = m.catalog.Group("")
		records = m.catalog.All()
	} else {
		records, complete = m.catalog.Group(group)
	}
	if !complete {
		return nil
	}
	return Of(records...)
}

// byResource asks about a resource, in which an empty group matches every group.
func byResource[T any](m *Mapper, resource schema.GroupVersionResource, ask func(meta.RESTMapper, schema.GroupVersionResource) (T, error)) (none T, _ error) {
	delegate, err := m.forGroup(cmp.Or(resource.Group, anyGroup))
	if err != nil {
		return none, err
	}
	return ask(delegate, resource)
}

// byKind asks about a kind, and reports it if it is missing.
func byKind[T any](m *Mapper, kind schema.GroupKind, versions []string, ask func(meta.RESTMapper, schema.GroupKind, ...string) (T, error)) (none T, _ error) {
	delegate, err := m.forGroup(kind.Group)
	if err != nil {
		return none, err
	}
	answer, err := ask(delegate, kind, versions...)
	if meta.IsNoMatchError(err) {
		m.reportMiss(kind, versions)
	}
	return answer, err
}

func (m *Mapper) reportMiss(kind schema.GroupKind, versions []string) {
	if len(versions) == 0 {
		versions = []string{""}
	}
	for _, version := range versions {
		// WidgetList comes into being with the kind Widget, unless it is a kind in its own right.
		if item, isList := strings.CutSuffix(kind.Kind, "List"); isList && item != "" {
			m.onMiss(protocol.Ref{Group: kind.Group, Version: version, Kind: item})
		}
		m.onMiss(protocol.RefOf(kind.WithVersion(version)))
	}
}

// KindFor implements meta.RESTMapper.
func (m *Mapper) KindFor(resource schema.GroupVersionResource) (schema.GroupVersionKind, error) {
	return byResource(m, resource, meta.RESTMapper.KindFor)
}

// KindsFor implements meta.RESTMapper.
func (m *Mapper) KindsFor(resource schema.GroupVersionResource) ([]schema.GroupVersionKind, error) {
	return byResource(m, resource, meta.RESTMapper.KindsFor)
}

// ResourceFor implements meta.RESTMapper.
func (m *Mapper) ResourceFor(partial schema.GroupVersionResource) (schema.GroupVersionResource, error) {
	return byResource(m, partial, meta.RESTMapper.ResourceFor)
}

// ResourcesFor implements meta.RESTMapper.
func (m *Mapper) ResourcesFor(partial schema.GroupVersionResource) ([]schema.GroupVersionResource, error) {
	return byResource(m, partial, meta.RESTMapper.ResourcesFor)
}

// RESTMapping implements meta.RESTMapper.
func (m *Mapper) RESTMapping(kind schema.GroupKind, versions ...string) (*meta.RESTMapping, error) {
	return byKind(m, kind, versions, meta.RESTMapper.RESTMapping)
}

// RESTMappings implements meta.RESTMapper.
func (m *Mapper) RESTMappings(kind schema.GroupKind, versions ...string) ([]*meta.RESTMapping, error) {
	return byKind(m, kind, versions, meta.RESTMapper.RESTMappings)
}

// ResourceSingularizer implements meta.RESTMapper.
func (m *Mapper) ResourceSingularizer(resource string) (string, error) {
	delegate, err := m.forGroup(anyGroup)
	if err != nil {
		return "", err
	}
	return delegate.ResourceSingularizer(resource)
}
