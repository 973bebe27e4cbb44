package hooks

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/workers/hooks/internal/api"
	"github.com/crdbus/crdbus/workers/hooks/internal/merge"
)

const (
	recordLabel = "crdbus.dev/hook-controller-record"
	recordKey   = "v1.json"
)

// controllerRecord is what must be known of a controller after its object, or a CRD, has gone. It
// is kept apart from the object because a finalizer there would strand it under Metacontroller.
type controllerRecord struct {
	api.ID
	Labels map[string]string `json:"labels,omitempty"`
	// Parents are the kinds that may carry the controller's finalizer, by plural.group.
	Parents map[string]api.Resource `json:"parents"`
	// Finalizes says that the controller has had a finalize hook.
	Finalizes bool `json:"finalizes,omitempty"`
	// Kinds maps plural.group to Kind.
	Kinds map[string]string `json:"kinds,omitempty"`
}

func (c *controllerRecord) note(definition *api.Definition) {
	if c.Parents == nil {
		c.Parents = map[string]api.Resource{}
	}
	c.ID, c.Labels = definition.ID, definition.Object.GetLabels()
	c.Finalizes = c.Finalizes || definition.Hooks != nil && definition.Hooks.Finalize.Defined()
	for _, rule := range definition.Parents {
		c.Parents[rule.String()] = rule.Resource
	}
}

// leftBehind lists the recorded parents that definition, which is nil once deleted, no longer has.
func (c *controllerRecord) leftBehind(definition *api.Definition) []api.Resource {
	left := maps.Clone(c.Parents)
	if definition != nil {
		for _, rule := range definition.Parents {
			delete(left, rule.String())
		}
	}
	return slices.Collect(maps.Values(left))
}

// records stores each record in a ConfigMap.
type records struct {
	configMaps corev1client.ConfigMapInterface
}

func recordName(id api.ID) string {
	return fmt.Sprintf("hook-controller-%.10x", sha256.Sum256([]byte(id.String())))
}

func (s records) list(ctx context.Context) ([]api.ID, error) {
	list, err := s.configMaps.List(ctx, metav1.ListOptions{LabelSelector: recordLabel})
	if err != nil {
		return nil, err
	}
	var ids []api.ID
	for _, configMap := range list.Items {
		var record controllerRecord
		if json.Unmarshal([]byte(configMap.Data[recordKey]), &record) == nil {
			ids = append(ids, record.ID)
		}
	}
	return ids, nil
}

// edit changes a stored record, which is empty if there is none. One without parents is deleted.
func (s records) edit(ctx context.Context, id api.ID, change func(*controllerRecord)) error {
	stored, err := s.configMaps.Get(ctx, recordName(id), metav1.GetOptions{})
	exists := err == nil
	if apierrors.IsNotFound(err) {
		stored = &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: recordName(id), Labels: map[string]string{recordLabel: id.Kind}}}
	} else if err != nil {
		return err
	}
	record := controllerRecord{ID: id, Parents: map[string]api.Resource{}, Kinds: map[string]string{}}
	before := stored.Data[recordKey]
	if exists {
		if err := json.Unmarshal([]byte(before), &record); err != nil {
			return fmt.Errorf("ConfigMap %s has no readable %s: %w", stored.Name, recordKey, err)
		}
	}
	change(&record)
	stored.Data = map[string]string{recordKey: string(merge.Encode(record))}
	switch {
	case len(record.Parents) == 0 && exists:
		err = client.IgnoreNotFound(s.configMaps.Delete(ctx, stored.Name, *metav1.NewRVDeletionPrecondition(stored.ResourceVersion)))
	case len(record.Parents) == 0 || stored.Data[recordKey] == before:
		err = nil
	case exists:
		_, err = s.configMaps.Update(ctx, stored, metav1.UpdateOptions{})
	default:
		_, err = s.configMaps.Create(ctx, stored, metav1.CreateOptions{})
	}
	return err
}

// save adds what this replica knows to the stored record, and learns what the others have added.
func (r *runner) save(ctx context.Context) error {
	r.record.Kinds = map[string]string{}
	r.kindNames.Range(func(resource, kind any) bool {
		r.record.Kinds[resource.(string)] = kind.(string)
		return true
	})
	if string(merge.Encode(r.record)) == r.saved {
		return nil
	}
	err := r.records.edit(ctx, r.id, func(stored *controllerRecord) {
		stored.Labels = r.record.Labels
		stored.Finalizes = stored.Finalizes || r.record.Finalizes
		maps.Copy(stored.Parents, r.record.Parents)
		maps.Copy(stored.Kinds, r.record.Kinds)
		for resource, kind := range stored.Kinds {
			r.kindNames.LoadOrStore(resource, kind)
		}
		r.record = *stored
	})
	if err != nil {
		return fmt.Errorf("saving its record: %w", err)
	}
	r.saved = string(merge.Encode(r.record))
	return nil
}
