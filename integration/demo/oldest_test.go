package main

import (
	"testing"

	"github.com/crdbus/crdbus/integration/devcluster"
)

func TestStoriesPlayOnTheOldestKubernetes(t *testing.T) {
	newStage(t, t.Output(), "--emulated-version="+devcluster.OldestVersion).play()
}
