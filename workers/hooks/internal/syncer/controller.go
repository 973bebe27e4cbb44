// Package syncer syncs one parent of a CompositeController or DecoratorController.
//
// A sync changes no child unless every hook call succeeded and every reply was valid. A hook sees a
// kind as empty only if it is empty or known to be absent. A child is deleted to be recreated only
// if the API server would accept the new one. A parent whose children and status are as its hook
// wants them costs no request to the API server.
package syncer

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/predicate"

	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/hooks/internal/api"
	"github.com/crdbus/crdbus/workers/hooks/internal/memo"
	"github.com/crdbus/crdbus/workers/hooks/internal/merge"
	"github.com/crdbus/crdbus/workers/hooks/internal/webhook"
)

const (
	firstRetry, longestRetry = 5 * time.Millisecond, 1000 * time.Second
	memoBudget               = 32 << 20 // for each of a controller's caches
)

// Supervisor runs the versions of one controller object, and knows what outlasts each. Syncs call
// it concurrently.
type Supervisor interface {
	// Remember and Recall keep the Kind of each plural.group, for finalizing after a definition is gone.
	Remember(resource, kind string)
	Recall(resource string) string
	// RecheckCredentials says that a call has failed, so the credentials may have been rotated.
	RecheckCredentials()
	// NoticeForeignWrite is told of every such write that a sync sees, however old.
	NoticeForeignWrite(ForeignWrite)
}

// Controller is one version of a controller object, with its hooks' credentials.
type Controller struct {
	*Cluster
	definition *api.Definition
	encoded    json.RawMessage
	supervisor Supervisor
	targets    []*target

	sync, finalize, customize *webhook.Hook
	credentials               credentialSources

	customized *memo.Cache[types.UID, customization]
	// settled holds, for an object and a topic, the digest of a state that needs no action. It is
	// how a value that the server stores differently from how it was sent is written only once.
	settled *memo.Cache[topic, digest]
	// taken holds the desired children whose names were found in use by objects that are not ours.
	taken *memo.Cache[childID, struct{}]
}

type topic struct {
	object types.UID
	about  string
}

type digest [sha256.Size]byte

func digestOf(parts ...any) digest { return sha256.Sum256(merge.Encode(parts)) }

func (c *Controller) isSettled(t topic, state digest) bool {
	known, _ := c.settled.Get(t)
	return known == state
}

// target reconciles the parents of one kind.
type target struct {
	*Controller
	rule                api.ParentRule
	labels, annotations labels.Selector
}

// NewController checks a definition and reads its credentials.
func NewController(ctx context.Context, cluster *Cluster, definition *api.Definition, supervisor Supervisor) (*Controller, error) {
	c := &Controller{
		Cluster:     cluster,
		definition:  definition,
		encoded:     merge.Encode(definition.Object.Object),
		supervisor:  supervisor,
		credentials: credentialSources{Reader: cluster.Credentials},
		customized:  memo.New[types.UID, customization](memoBudget),
		settled:     memo.New[topic, digest](memoBudget),
		taken:       memo.New[childID, struct{}](memoBudget),
	}
	var errs []error
	hook := func(name string, spec *api.Hook) *webhook.Hook {
		made, err := webhook.New(ctx, name, spec, webhook.Options{
			ControllerKind: definition.Kind, ControllerName: definition.Name, Endpoints: definition.EndpointConfigs,
			Reader: &c.credentials, MaxReplyBytes: cluster.MaxReplyBytes, Concurrency: cluster.Concurrency,
		})
		errs = append(errs, err)
		return made
	}
	c.sync, c.finalize, c.customize = hook("sync", definition.Hooks.Sync), hook("finalize", definition.Hooks.Finalize), hook("customize", definition.Hooks.Customize)
	for _, rule := range definition.Parents {
		var annotations *metav1.LabelSelector
		if given := rule.AnnotationSelector; given != nil {
			annotations = &metav1.LabelSelector{MatchLabels: given.MatchAnnotations, MatchExpressions: given.MatchExpressions}
		}
		byLabels, labelErr := selectorOrEverything("labelSelector", rule.LabelSelector)
		byAnnotations, annotationErr := selectorOrEverything("annotationSelector", annotations)
		errs = append(errs, labelErr, annotationErr)
		c.targets = append(c.targets, &target{c, rule, byLabels, byAnnotations})
	}
	return c, errors.Join(errs...)
}

func selectorOrEverything(field string, selector *metav1.LabelSelector) (labels.Selector, error) {
	if selector == nil {
		return labels.Everything(), nil
	}
	parsed, err := metav1.LabelSelectorAsSelector(selector)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", field, err)
	}
	return parsed, nil
}

// Name is what the bus calls the part of a controller that serves one kind of parent.
func Name(id api.ID, parent api.Resource) string { return id.String() + "/" + parent.String() }

// Start registers the controller with the worker. A change of revision resyncs every parent.
// Stop must follow, even after an error.
func (c *Controller) Start(revision string) error {
	period := c.ResyncPeriod
	if seconds := c.definition.ResyncPeriodSeconds; seconds != nil {
		period = min(period, time.Duration(max(*seconds, 1))*time.Second)
	}
	for i, t := range c.targets {
		var filters []predicate.Predicate
		if t.rule.IgnoreStatusChanges {
			filters = append(filters, beyondStatus)
		}
		builder := c.Worker.Controller(Name(c.definition.ID, t.rule.Resource)).
			For(byPlural(t.rule.Resource), filters...).
			Concurrency(c.Concurrency).Revision(revision).ResyncEvery(period).
			// A resync passes over a parent that is backing off, so no back-off may outlast either period.
			Backoff(firstRetry, max(firstRetry, min(period, longestRetry))).TimerCapsBackoff()
		// The gate lets only deletions pass. Where leaving the selectors finalizes a parent too,
		// each sync waits for the kinds by itself.
		gated := c.finalize == nil || t.labels.Empty() && t.annotations.Empty()
		for _, rule := range c.definition.Children {
			builder = builder.Owns(byPlural(rule.Resource))
			if gated && c.definition.Optional[rule.String()] == "" {
				builder = builder.Requires(byPlural(rule.Resource))
			}
		}
		if c.definition.Rolls() {
			builder = builder.Reads(byPlural(api.RevisionResource))
		}
		if err := builder.Complete(t); err != nil {
			c.targets = c.targets[:i]
			return err
		}
	}
	return nil
}

// Stop waits for the controller's syncs in this process. It may be called again after an error.
func (c *Controller) Stop(ctx context.Context) error {
	for ; len(c.targets) > 0; c.targets = c.targets[1:] {
		if err := c.Worker.Remove(ctx, Name(c.definition.ID, c.targets[0].rule.Resource)); err != nil {
			return err
		}
	}
	c.sync.Close()
	c.finalize.Close()
	c.customize.Close()
	return nil
}

var beyondStatus = predicate.Or[client.Object](
	predicate.GenerationChangedPredicate{}, predicate.LabelChangedPredicate{}, predicate.AnnotationChangedPredicate{},
	predicate.Funcs{UpdateFunc: func(e event.UpdateEvent) bool { return e.ObjectNew.GetDeletionTimestamp() != nil }},
)

func byPlural(resource api.Resource) client.Object {
	return workers.Resource(resource.APIVersion, resource.Resource)
}
