package watcher

import (
	"context"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/discovery"

	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	discoveryInterval = 15 * time.Second
	discoveryPause    = time.Second
)

// discovered is what discovery last said. It is believed only of kinds that have no CRD.
type discovered struct {
	groups      map[string][]protocol.Kind
	unwatchable sets.Set[protocol.KindID]
}

// discover polls for built-in and aggregated kinds, and calls tried after its first answer.
func (l *leader) discover(ctx context.Context, tried func()) {
	for {
		if err := l.discoverOnce(ctx); err == nil {
			tried()
		} else {
			signal(l.rediscover)
			if ctx.Err() == nil && l.throttle.Allow("discovery") {
				l.log.Warn("cannot discover the API server's kinds; retrying", "error", err)
			}
		}
		if !sleep(ctx, discoveryPause) {
			return
		}
		select {
		case <-l.rediscover:
		case <-time.After(discoveryInterval):
		case <-ctx.Done():
			return
		}
	}
}

func (l *leader) discoverOnce(ctx context.Context) error {
	askCtx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	_, lists, err := l.api.discovery.ServerGroupsAndResourcesWithContext(askCtx)
	failed, partial := discovery.GroupDiscoveryFailedErrorGroups(err)
	if err != nil && !partial {
		return err
	}
	found := discovered{groups: map[string][]protocol.Kind{}, unwatchable: sets.New[protocol.KindID]()}
	for _, list := range lists {
		found.add(list)
	}
	for gv, cause := range failed {
		found.groups[gv.Group] = append(found.groups[gv.Group], protocol.Kind{
			KindID:    protocol.KindID{Group: gv.Group, Version: gv.Version},
			Condition: protocol.Condition{State: protocol.Unknown, Reason: protocol.ReasonUnreachable, Message: "discovery failed: " + cause.Error()},
		})
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.discovered = found
	l.refreshAll(ctx)
	return nil
}

func (d discovered) add(list *metav1.APIResourceList) {
	gv, err := schema.ParseGroupVersion(list.GroupVersion)
	if err != nil {
		return
	}
	for _, resource := range list.APIResources {
		if strings.Contains(resource.Name, "/") {
			continue
		}
		kind := protocol.Kind{
			KindID: protocol.KindID{Group: gv.Group, Version: gv.Version, Resource: resource.Name},
			Kind:   resource.Kind, Namespaced: resource.Namespaced, Condition: healthy,
			HasStatus: slices.ContainsFunc(list.APIResources, func(r metav1.APIResource) bool { return r.Name == resource.Name+"/status" }),
		}
		d.groups[gv.Group] = append(d.groups[gv.Group], kind)
		if !slices.Contains(resource.Verbs, "list") || !slices.Contains(resource.Verbs, "watch") {
			d.unwatchable.Insert(kind.KindID)
		}
	}
}
