package syncer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v4"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/flowcontrol"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/retry"
	"github.com/crdbus/crdbus/workers"
)

const (
	longestMessage  = 1024
	conflictRetries = 4
)

var secretKind = corev1.SchemeGroupVersion.WithKind("Secret")

// Settings apply to every controller of a process.
type Settings struct {
	Worker          *workers.Worker
	Recorder        record.EventRecorder
	Limiter         flowcontrol.RateLimiter // of requests for parents and children
	Concurrency     int
	ResyncPeriod    time.Duration
	ServerSideApply bool
	MaxReplyBytes   int64
	// FieldManager is that of server-side applies, which must be Metacontroller's for a takeover.
	// All other writes are made as UpdateManager, so that they can be told from another program's.
	FieldManager, UpdateManager string
	// Credentials reads the Secrets and ConfigMaps that hooks name.
	Credentials client.Reader
	// Dynamic lists the objects of child CRDs.
	Dynamic dynamic.Interface
}

// Cluster reads and writes objects. What it returns may be shared, and must not be modified.
type Cluster struct {
	Settings
	client client.Client
}

// NewCluster returns what the controllers of a process share.
func NewCluster(settings Settings) *Cluster {
	return &Cluster{
		Settings: settings,
		client:   client.WithFieldOwner(settings.Worker.Client(), settings.UpdateManager),
	}
}

// Event records an Event with a message of bounded length.
func (c *Cluster) Event(object *unstructured.Unstructured, eventType, reason, message string) {
	c.Recorder.Event(object, eventType, reason, strings.ToValidUTF8(message[:min(len(message), longestMessage)], ""))
}

func blank(kind schema.GroupVersionKind) *unstructured.Unstructured {
	object := &unstructured.Unstructured{}
	object.SetGroupVersionKind(kind)
	return object
}

// wanted filters objects by their labels, name, owners or finalizers, before a Secret's body is fetched.
type wanted func(metav1.Object) bool

func everything(metav1.Object) bool { return true }

// get returns nil for an object that does not exist or is not wanted.
func (c *Cluster) get(ctx context.Context, kind schema.GroupVersionKind, key client.ObjectKey, keep wanted) (*unstructured.Unstructured, error) {
	if kind == secretKind {
		metadata := &metav1.PartialObjectMetadata{}
		metadata.SetGroupVersionKind(kind)
		if err := c.client.Get(ctx, key, metadata, workers.SecretOutlines{}); err != nil || !keep(metadata) {
			return nil, client.IgnoreNotFound(err)
		}
		return c.secret(ctx, metadata)
	}
	object := blank(kind)
	if err := c.client.Get(ctx, key, object); err != nil || !keep(object) {
		return nil, client.IgnoreNotFound(err)
	}
	return object, nil
}

func (c *Cluster) list(ctx context.Context, kind schema.GroupVersionKind, keep wanted, options ...client.ListOption) ([]*unstructured.Unstructured, error) {
	if kind == secretKind {
		return c.listSecrets(ctx, keep, options...)
	}
	list := &unstructured.UnstructuredList{}
	list.SetGroupVersionKind(kind.GroupVersion().WithKind(kind.Kind + "List"))
	if err := c.client.List(ctx, list, options...); err != nil {
		return nil, err
	}
	var objects []*unstructured.Unstructured
	for i := range list.Items {
		if keep(&list.Items[i]) {
			objects = append(objects, &list.Items[i])
		}
	}
	return objects, nil
}

func (c *Cluster) listSecrets(ctx context.Context, keep wanted, options ...client.ListOption) ([]*unstructured.Unstructured, error) {
	list := &metav1.PartialObjectMetadataList{}
	list.SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind("SecretList"))
	if err := c.client.List(ctx, list, append(options, workers.SecretOutlines{})...); err != nil {
		return nil, err
	}
	var secrets []*unstructured.Unstructured
	for i := range list.Items {
		if !keep(&list.Items[i]) {
			continue
		}
		secret, err := c.secret(ctx, &list.Items[i])
		if err != nil {
			return nil, err
		}
		if secret != nil {
			secrets = append(secrets, secret)
		}
	}
	return secrets, nil
}

// secret returns nil if the Secret has gone since its metadata was read.
func (c *Cluster) secret(ctx context.Context, metadata metav1.Object) (*unstructured.Unstructured, error) {
	secret := blank(secretKind)
	err := c.client.Get(ctx, client.ObjectKey{Namespace: metadata.GetNamespace(), Name: metadata.GetName()}, secret)
	if err != nil || secret.GetUID() != metadata.GetUID() {
		return nil, client.IgnoreNotFound(err)
	}
	return secret, nil
}

// reread asks the API server for an object. A namesake with another UID is NotFound.
func (c *Cluster) reread(ctx context.Context, kind schema.GroupVersionKind, stale metav1.Object) (*unstructured.Unstructured, error) {
	key := client.ObjectKey{Namespace: stale.GetNamespace(), Name: stale.GetName()}
	live, err := c.send(ctx, blank(kind), func(into client.Object) error { return c.Worker.APIReader().Get(ctx, key, into) })
	if err == nil && live.GetUID() != stale.GetUID() {
		return nil, apierrors.NewNotFound(schema.GroupResource{Group: kind.Group, Resource: kind.Kind}, key.Name)
	}
	return live, err
}

// send makes one request to the API server, whose answer replaces object.
func (c *Cluster) send(ctx context.Context, object *unstructured.Unstructured, request func(client.Object) error) (*unstructured.Unstructured, error) {
	if err := c.Limiter.Wait(ctx); err != nil {
		return nil, err
	}
	if err := request(object); err != nil {
		return nil, err
	}
	return object, nil
}

type writer func(context.Context, *unstructured.Unstructured) (*unstructured.Unstructured, error)

func (c *Cluster) update(ctx context.Context, object *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	return c.send(ctx, object, func(o client.Object) error { return c.client.Update(ctx, o) })
}

func (c *Cluster) updateStatus(ctx context.Context, object *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	return c.send(ctx, object, func(o client.Object) error { return c.client.Status().Update(ctx, o) })
}

// remove deletes this very object and leaves its dependents to the garbage collector.
func (c *Cluster) remove(ctx context.Context, object *unstructured.Unstructured) error {
	_, err := c.send(ctx, object.DeepCopy(), func(o client.Object) error {
		return c.client.Delete(ctx, o, client.Preconditions{UID: new(object.GetUID())}, client.PropagationPolicy(metav1.DeletePropagationBackground))
	})
	return ignoreRace(err)
}

// editable gives a copy whose own fields, and those of its metadata, may be set. It shares their values.
func editable(object *unstructured.Unstructured) *unstructured.Unstructured {
	fields := maps.Clone(object.Object)
	if metadata, ok := fields["metadata"].(map[string]any); ok {
		fields["metadata"] = maps.Clone(metadata)
	}
	return &unstructured.Unstructured{Object: fields}
}

// rewrite writes an [editable] copy of object, unless edit returns false. After a conflict it edits
// the live object instead. It returns the object as it then is.
func (c *Cluster) rewrite(ctx context.Context, object *unstructured.Unstructured, write writer, edit func(*unstructured.Unstructured) bool) (*unstructured.Unstructured, error) {
	conflicted := false
	schedule := retry.Until(ctx, firstRetry, time.Second)
	return backoff.RetryWithData(func() (_ *unstructured.Unstructured, err error) {
		if conflicted {
			if object, err = c.reread(ctx, object.GroupVersionKind(), object); err != nil {
				return nil, backoff.Permanent(err)
			}
		}
		edited := editable(object)
		if !edit(edited) {
			return object, nil
		}
		// The API server keeps the managedFields of an update that has none, and is spared decoding them.
		edited.SetManagedFields(nil)
		written, err := write(ctx, edited)
		conflicted = apierrors.IsConflict(err)
		if !conflicted {
			err = backoff.Permanent(err)
		}
		return written, err
	}, backoff.WithMaxRetries(schedule, conflictRetries))
}

// ignoreRace drops the errors that mean someone else changed the object. That change starts a sync.
func ignoreRace(err error) error {
	if apierrors.IsConflict(err) {
		return nil
	}
	return client.IgnoreNotFound(err)
}

// withoutValues keeps the reason and the fields of the API server's complaint, but not its
// message, which quotes what was sent. A refusal by RBAC quotes nothing.
func withoutValues(err error) error {
	refusal, ok := errors.AsType[*apierrors.StatusError](err)
	if !ok {
		return err
	}
	status := refusal.Status()
	if apierrors.IsForbidden(err) && strings.Contains(status.Message, " is forbidden: User ") {
		return err
	}
	text := fmt.Sprintf("the API server answered %d %s", status.Code, status.Reason)
	if status.Details != nil {
		for _, cause := range status.Details.Causes {
			text += fmt.Sprintf(", %s at %s", cause.Type, cause.Field)
		}
	}
	return errors.New(text + " (its message is withheld, as it may quote a Secret)")
}
