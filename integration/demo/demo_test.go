package main

import "testing"

func TestStoriesPlayToTheEnd(t *testing.T) {
	newStage(t, t.Output()).play()
}
