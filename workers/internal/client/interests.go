package client

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/labels"
	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/objects"
	"github.com/crdbus/crdbus/workers/internal/scope"
)

// maxInterestBytes keeps a report under the bus's payload limit.
const maxInterestBytes = 256 << 10

// Match selects objects for WakeOn. The public workers.Match converts to it.
type Match struct {
	Namespace    string
	Names        []string
	Labels       labels.Selector
	Uncontrolled bool
}

// WakeOn adds an interest in some objects to the report of the reconcile that ctx belongs to.
func WakeOn(ctx context.Context, object ctrlclient.Object, match Match) error {
	j := journalIn(ctx)
	if j == nil || j.task.Route != nil {
		return errors.New("WakeOn needs the context of a reconcile")
	}
	ref, err := objects.RefOf(j.scheme, object)
	if err != nil {
		return err
	}
	if scope.SelectsNothing(match.Labels, nil) {
		return nil
	}
	labelText, err := scope.LabelText(match.Labels)
	if err != nil {
		return err
	}
	return j.interests.add(protocol.Interest{
		Ref: ref, Namespace: match.Namespace, Names: slices.Sorted(slices.Values(match.Names)), Labels: labelText, Uncontrolled: match.Uncontrolled,
	})
}

// interests is what one reconcile has asked to be woken by.
type interests struct {
	mu    sync.Mutex
	list  []protocol.Interest
	bytes int
}

func (in *interests) add(interest protocol.Interest) error {
	in.mu.Lock()
	defer in.mu.Unlock()
	if slices.ContainsFunc(in.list, func(known protocol.Interest) bool { return reflect.DeepEqual(known, interest) }) {
		return nil
	}
	in.bytes += len(protocol.Encode(interest))
	if in.bytes > maxInterestBytes {
		return fmt.Errorf("WakeOn: one reconcile's matches exceed %d bytes; select by label instead of by name", maxInterestBytes)
	}
	in.list = append(in.list, interest)
	return nil
}

func (in *interests) all() []protocol.Interest {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.list
}

func (in *interests) include(kind protocol.Kind) bool {
	return slices.ContainsFunc(in.all(), func(interest protocol.Interest) bool { return kind.Is(interest.Ref) })
}
