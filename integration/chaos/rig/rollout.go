package rig

import (
	"cmp"
	"strconv"
	"sync"
	"time"

	"github.com/crdbus/crdbus/integration/chaos/history"
)

// releases is the revision history of the operators' Deployment.
type releases struct {
	mu      sync.Mutex
	current history.Release
	// previousBuild is "" until the second release.
	previousBuild string
}

func (r *releases) rollOut() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.change("v" + strconv.Itoa(r.current.Rollout+1))
}

func (r *releases) rollBack() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.change(cmp.Or(r.previousBuild, "v0"))
}

func (r *releases) change(build string) {
	r.previousBuild = r.current.Build
	r.current = history.Release{Rollout: r.current.Rollout + 1, Build: build}
}

// Release is the one that an operator would run if it started now.
func (r *Rig) Release() history.Release {
	r.releases.mu.Lock()
	defer r.releases.mu.Unlock()
	return r.releases.current
}

// rollOperators changes the operators' build, and replaces them in turn. Each old process stays for
// the hold after its successor is ready, so that the two builds work side by side.
func (r *Rig) rollOperators(change func(*releases), hold time.Duration) {
	// A spared replica would keep the old build alive for ever.
	if !r.Spare.Load() {
		change(&r.releases)
	}
	for _, p := range r.replicas {
		if p.isOperator() {
			p.replace(hold)
		}
	}
}

// rollEverything replaces every pod as an upgrade does: all Deployments at once, each starting a new
// pod before it stops an old one.
func (r *Rig) rollEverything(Shot) {
	var deployments sync.WaitGroup
	deployments.Go(r.NATS.roll)
	deployments.Go(func() { r.rollOperators((*releases).rollOut, 0) })
	for _, role := range []role{watcher, dispatcher, worker} {
		deployments.Go(func() {
			for _, p := range r.withRole(role) {
				if !p.isOperator() {
					p.replace(0)
				}
			}
		})
	}
	deployments.Wait()
}

func (p *replica) replace(overlap time.Duration) {
	if p.spared() {
		return
	}
	p.life.Lock()
	defer p.life.Unlock()
	old := p.current.Load()
	awaitBriefly(p.start().ready)
	time.Sleep(overlap)
	p.terminate(old)
}
