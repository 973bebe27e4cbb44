# Every target needs only Go and make, and test-deploy Docker. See docs/development.md.

GOLANGCI_LINT_VERSION := v2.15.0
GOLANGCI_LINT ?= $(CURDIR)/bin/golangci-lint-$(GOLANGCI_LINT_VERSION)/golangci-lint

GOVULNCHECK_VERSION := v1.10.0
GOVULNCHECK ?= $(CURDIR)/bin/govulncheck-$(GOVULNCHECK_VERSION)/govulncheck
# Go's vulnerability database, as a module. It is pinned so that a commit that passed goes on passing.
VULNDB_VERSION := v0.0.0-20261105234957-e22db6528018

# Set CRDBUS_DEVCLUSTER to a built dev cluster to share it between checkouts.
DEVCLUSTER := $(if $(CRDBUS_DEVCLUSTER),,bin/devcluster)
KUBERNETES_VERSION = $(shell go -C integration list -m -f '{{.Version}}' k8s.io/kubernetes)

GO_BUILD := $(CURDIR)/scripts/go-build

# The race detector needs a C compiler, except on macOS.
RACE ?= $(if $(filter 1 darwin,$(shell go env CGO_ENABLED GOOS)),-race)

.PHONY: build lint test test-unit test-integration demo dev bench steady clean chaos

build:
	@$(GO_BUILD) . build -o bin/crdbus ./cmd/crdbus

lint: $(GOLANGCI_LINT) vulncheck
	$(GOLANGCI_LINT) run --allow-serial-runners ./...
	cd integration && $(GOLANGCI_LINT) run --allow-serial-runners --build-tags deploy,metacontroller ./...

# make vulncheck VULNDB_VERSION=latest STRICT=1
.PHONY: vulncheck
vulncheck: $(GOVULNCHECK)
	scripts/vulncheck $(GOVULNCHECK) $(VULNDB_VERSION)

test: test-unit test-integration

test-unit:
	@$(if $(RACE),,echo 'No C compiler was found, so the tests run without the race detector.')
	@$(GO_BUILD) . build $(RACE) ./...
	go test $(RACE) ./...

# Each package starts a control plane, so only two run at a time. Their tests mostly wait. The longest
# go first, so that none is left running alone.
test-integration: $(DEVCLUSTER)
	@$(GO_BUILD) integration build $(RACE) ./...
	go -C integration test $(RACE) -p 2 -parallel 6 -timeout 20m ./strain ./apply ./chaos ./sdk ./...

.PHONY: test-deploy manifests
test-deploy: $(DEVCLUSTER) bin/helm
	go -C integration test -tags deploy -count 1 -v -timeout 30m ./deploy

manifests: bin/helm
	scripts/render-manifests bin/helm > deploy/manifests/crdbus.yaml

bin/helm: FORCE
	@$(GO_BUILD) integration build -o ../$@ helm.sh/helm/v4/cmd/helm

demo: bin/demo $(DEVCLUSTER)
	@bin/demo

dev: bin/demo $(DEVCLUSTER)
	@bin/demo --stay

# make bench BENCH='--rows activation --trials 9 --json results.json'
bench: bin/bench $(DEVCLUSTER)
	@bin/bench $(BENCH)

# make steady STEADY='--length 5m --busy=false'
steady: bin/steady $(DEVCLUSTER)
	@bin/steady $(STEADY)

# Plays the hook scenarios on Metacontroller too, and has each program take over from the other.
.PHONY: compare-metacontroller
compare-metacontroller: $(DEVCLUSTER)
	@test -x "$$METACONTROLLER_BIN" || { echo 'Set METACONTROLLER_BIN to the path of a Metacontroller executable.' >&2; exit 1; }
	METACONTROLLER_BIN='$(abspath $(METACONTROLLER_BIN))' go -C integration test -tags metacontroller -count 1 -parallel 6 -timeout 20m -run '^TestMetacontroller' ./hooks

# make chaos CHAOS='-seed 7 -faults 200'. See docs/faults.md.
chaos: $(DEVCLUSTER)
	go -C integration test ./chaos -run TestPromisesHoldUnderFaults -count 1 -timeout 0 -v -seed 0 -faults 1000 $(CHAOS)

clean:
	rm -rf bin

# Go knows when these are up to date.
bin/demo bin/bench bin/steady: FORCE
	@$(GO_BUILD) integration build -o ../$@ ./$(@F)

bin/devcluster: integration/go.mod $(wildcard integration/cmd/devcluster/*.go)
	@echo 'Building the dev cluster (etcd and kube-apiserver). The first build takes several minutes.'
	@$(GO_BUILD) integration build -o ../$@ \
		-ldflags '-s -w -X k8s.io/component-base/version.gitVersion=$(KUBERNETES_VERSION)' ./cmd/devcluster
	@touch $@

$(GOLANGCI_LINT):
	@echo 'Installing golangci-lint $(GOLANGCI_LINT_VERSION) into bin/.'
	@GOBIN=$(@D) $(GO_BUILD) . install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)

$(GOVULNCHECK):
	@GOBIN=$(@D) $(GO_BUILD) . install golang.org/x/vuln/cmd/govulncheck@$(GOVULNCHECK_VERSION)

.PHONY: FORCE
FORCE:
