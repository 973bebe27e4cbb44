package inspect

import (
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/discovery/cached/memory"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/restmapper"

	"github.com/crdbus/crdbus/internal/protocol"
)

// resolve finds the kind that a person means, whether or not it is installed. Kinds that
// controllers use come first; then anything that kubectl would accept, short names included.
func (s *Session) resolve(text string, status protocol.Status) (protocol.Kind, error) {
	asked := schema.ParseGroupResource(strings.ToLower(text))
	var matches []protocol.Kind
	for _, controller := range status.Controllers {
		for _, used := range controller.Kinds {
			named := asked.Resource == used.Resource || asked.Resource == strings.ToLower(used.Kind.Kind)
			known := slices.ContainsFunc(matches, func(k protocol.Kind) bool { return k.GroupResource() == used.GroupResource() })
			if named && !known && used.Reason != protocol.ReasonMisnamed && (asked.Group == "" || asked.Group == used.Group) {
				matches = append(matches, used.Kind)
			}
		}
	}
	var names []string
	for _, match := range matches {
		// The core group has no longer name to ask for it by.
		if len(matches) == 1 || match.Group == "" {
			return match, nil
		}
		names = append(names, match.GroupResource().String())
	}
	if len(names) > 0 {
		return protocol.Kind{}, fmt.Errorf("%q could mean %s: name one", text, strings.Join(names, " or "))
	}

	if s.cluster != nil {
		if kind, err := s.cluster.discover(asked); err == nil {
			return kind, nil
		} else if !meta.IsNoMatchError(err) && asked.Group == "" {
			return protocol.Kind{}, fmt.Errorf("look up the kind %q: %w", text, err)
		}
	}
	if asked.Group == "" || asked.Resource == "" {
		return protocol.Kind{}, fmt.Errorf("no kind %q is installed or awaited; name one that is yet to come as plural.group", text)
	}
	return protocol.Kind{KindID: protocol.KindID{Group: asked.Group, Resource: asked.Resource}}, nil
}

func (c *Cluster) discover(asked schema.GroupResource) (protocol.Kind, error) {
	config := rest.CopyConfig(c.config)
	config.Timeout = requestTimeout
	client, err := discovery.NewDiscoveryClientForConfig(config)
	if err != nil {
		return protocol.Kind{}, err
	}
	cached := memory.NewMemCacheClient(client)
	mapper := restmapper.NewShortcutExpander(restmapper.NewDeferredDiscoveryRESTMapper(cached), cached, nil)
	gvk, err := mapper.KindFor(asked.WithVersion(""))
	if err != nil {
		return protocol.Kind{}, err
	}
	mapping, err := mapper.RESTMapping(gvk.GroupKind(), gvk.Version)
	if err != nil {
		return protocol.Kind{}, err
	}
	return protocol.Kind{
		KindID: protocol.KindID(mapping.Resource), Kind: gvk.Kind, Namespaced: mapping.Scope.Name() == meta.RESTScopeNameNamespace,
		Condition: protocol.Condition{State: protocol.Established},
	}, nil
}
