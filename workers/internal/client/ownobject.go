package client

import (
	"slices"
	"sync"
)

// objectState is what a task last saw of the object that it reconciles.
type objectState int

const (
	objectUnseen objectState = iota
	objectPresent
	objectAbsent
)

// ownObject follows the object that a task reconciles, to learn which finalizers are the controller's.
type ownObject struct {
	mu    sync.Mutex
	state objectState
	// finalizers are those last seen on the object, and added those that the task gave it.
	finalizers, added []string
}

func (o *ownObject) noteRead(finalizers []string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.state = objectPresent
	o.finalizers = slices.Clone(finalizers)
}

func (o *ownObject) noteNotFound() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.state = objectAbsent
}

// noteWritten takes the finalizers in a write's answer. One that is new counts as the task's only if
// the request named it, because another controller may have added it since the task last looked.
func (o *ownObject) noteWritten(finalizers []string, requestNamed func(string) bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, finalizer := range finalizers {
		if o.state == objectPresent && !slices.Contains(o.finalizers, finalizer) && requestNamed(finalizer) {
			o.added = append(o.added, finalizer)
		}
	}
	o.state = objectPresent
	o.finalizers = finalizers
}

func (o *ownObject) lastSeen() objectState {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.state
}

func (o *ownObject) addedFinalizers() []string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.added
}
