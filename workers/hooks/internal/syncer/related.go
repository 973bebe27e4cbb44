package syncer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/hooks/internal/api"
	"github.com/crdbus/crdbus/workers/hooks/internal/merge"
	"github.com/crdbus/crdbus/workers/hooks/internal/wire"
)

const customizationLifetime = 20 * time.Minute

// customization is the customize hook's answer for one version of a parent.
type customization struct {
	version string
	asked   time.Time
	rules   []api.RelatedRule
}

func (p *pass) gatherRelated(ctx context.Context) error {
	p.related = wire.Objects{}
	if p.customize == nil {
		return nil
	}
	rules, err := p.relatedRules(ctx)
	if err != nil {
		return err
	}
	for i, rule := range rules {
		kind, err := p.resolve(ctx, rule.Resource, p.related)
		if !kind.Usable() {
			// A standing interest keeps the watcher trying to read the kind, and wakes the parent when it can.
			_ = workers.WakeOn(ctx, byPlural(rule.Resource), workers.Match{Namespace: rule.Namespace})
		}
		if err != nil {
			return err
		}
		if !kind.Usable() {
			continue
		}
		if err := p.follow(ctx, rule, kind); err != nil {
			return fmt.Errorf("relatedResources[%d]: %w", i, err)
		}
	}
	return nil
}

func (p *pass) relatedRules(ctx context.Context) ([]api.RelatedRule, error) {
	version := strconv.FormatInt(p.parent.GetGeneration(), 10)
	if p.parent.GetGeneration() == 0 { // Namespaces and some other built-in kinds have none
		version = p.parent.GetResourceVersion()
	}
	if known, ok := p.customized.Get(p.parent.GetUID()); ok && known.version == version && time.Since(known.asked) < customizationLifetime {
		return known.rules, nil
	}
	var reply wire.CustomizeReply
	if err := p.call(ctx, p.customize, wire.CustomizeRequest{Controller: p.encoded, Parent: p.parent.Object}, &reply); err != nil {
		return nil, err
	}
	p.customized.Put(p.parent.GetUID(), customization{version, time.Now(), reply.RelatedResources}, len(merge.Encode(reply)))
	return reply.RelatedResources, nil
}

// follow adds the objects that a rule selects to the related ones.
func (p *pass) follow(ctx context.Context, rule api.RelatedRule, kind workers.Kind) error {
	selector, err := p.ruleSelector("labelSelector", rule.LabelSelector)
	if err != nil {
		return err
	}
	namespaces, err := p.namespacesOf(ctx, rule, kind)
	if err != nil {
		return err
	}
	for _, namespace := range namespaces {
		found, err := p.watched(ctx, kind.GroupVersionKind, kind.Namespaced, workers.Match{Namespace: namespace, Names: rule.Names, Labels: selector})
		if err != nil {
			return err
		}
		for _, object := range found {
			p.related.Add(object, p.hook.Version, p.parent.GetNamespace())
		}
	}
	return nil
}

func (p *pass) ruleSelector(field string, selector *metav1.LabelSelector) (labels.Selector, error) {
	parsed, err := selectorOrEverything(field, selector)
	if err != nil && p.confidential() {
		err = errors.New(field + " is not valid")
	}
	return parsed, err
}

// namespacesOf says where to look for a rule's objects. "" is everywhere.
func (p *pass) namespacesOf(ctx context.Context, rule api.RelatedRule, kind workers.Kind) ([]string, error) {
	home := p.parent.GetNamespace()
	confined := home != "" && p.customize.Version == api.V1
	namespaces := []string{rule.Namespace}
	switch {
	case rule.NamespaceSelector != nil && !kind.Namespaced:
		return nil, fmt.Errorf("%s has no namespaces to select", rule.Resource)
	case confined && (rule.NamespaceSelector != nil || rule.Namespace != "" && rule.Namespace != home):
		return nil, errors.New("only a v2 customize hook may look outside the parent's namespace")
	case !kind.Namespaced:
		namespaces = []string{""}
	case confined:
		namespaces = []string{home}
	case rule.NamespaceSelector != nil:
		selector, err := p.ruleSelector("namespaceSelector", rule.NamespaceSelector)
		if err != nil {
			return nil, err
		}
		selected, err := p.watched(ctx, corev1.SchemeGroupVersion.WithKind("Namespace"), false, workers.Match{Labels: selector})
		if err != nil {
			return nil, err
		}
		namespaces = nil
		for _, namespace := range selected {
			namespaces = append(namespaces, namespace.GetName())
		}
	}
	if home == "" || p.hook.Version != api.V1 {
		return namespaces, nil
	}
	// A v1 message has no place for anything outside the parent's namespace.
	if kind.Namespaced && (slices.Contains(namespaces, "") || slices.Contains(namespaces, home)) {
		return []string{home}, nil
	}
	return nil, nil
}

// watched returns the matching objects, and syncs the parent again when the set or one of them changes.
func (p *pass) watched(ctx context.Context, kind schema.GroupVersionKind, namespaced bool, match workers.Match) ([]*unstructured.Unstructured, error) {
	if err := workers.WakeOn(ctx, blank(kind), match); err != nil {
		return nil, err
	}
	if len(match.Names) == 0 || namespaced && match.Namespace == "" {
		named := func(o metav1.Object) bool { return len(match.Names) == 0 || slices.Contains(match.Names, o.GetName()) }
		return p.list(ctx, kind, named, client.InNamespace(match.Namespace), client.MatchingLabelsSelector{Selector: match.Labels})
	}
	var found []*unstructured.Unstructured
	for _, name := range match.Names {
		if name == "" { // hooks pass on optional fields of the parent as they are
			continue
		}
		object, err := p.get(ctx, kind, client.ObjectKey{Namespace: match.Namespace, Name: name}, everything)
		if err != nil {
			return nil, err
		}
		if object != nil {
			found = append(found, object)
		}
	}
	return found, nil
}
