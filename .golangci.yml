# Covers both modules: golangci-lint finds this file from integration/ too.
version: "2"

run:
  tests: true
  relative-path-mode: cfg

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errname
    - errorlint
    - gocritic
    - intrange
    - misspell
    - nilnesserr
    - nolintlint
    - revive
    - unconvert
    - usestdlibvars
    - wastedassign
  settings:
    # The import rules of docs/architecture.md.
    depguard:
      rules:
        # These are the bottom layer, and import nothing of ours.
        foundations:
          list-mode: lax
          files: ["**/internal/protocol/*.go", "**/internal/notify/*.go", "**/internal/retry/*.go", "**/internal/topics/*.go", "!$test"]
          deny: &not-listed
            - pkg: github.com/crdbus/crdbus
              desc: the import rules in docs/architecture.md do not allow it here
            - pkg: github.com/nats-io
              desc: only internal/bus speaks NATS; use an interface of internal/protocol
            - pkg: github.com/prometheus
              desc: logic records no metrics; the role's own package does
        shared-logic:
          list-mode: lax
          files: ["**/internal/routing/*.go", "**/internal/leaseholder/*.go", "**/internal/kinds/*.go", "**/internal/document/*.go", "!$test"]
          allow:
            - github.com/crdbus/crdbus/internal/protocol$
          deny: *not-listed
        store:
          list-mode: lax
          files: ["**/watcher/internal/store/*.go", "!$test"]
          allow:
            - github.com/crdbus/crdbus/internal/protocol$
            - github.com/crdbus/crdbus/internal/document$
            - github.com/crdbus/crdbus/internal/notify$
            - github.com/crdbus/crdbus/internal/topics$
          deny: *not-listed
        mirror:
          list-mode: lax
          files: ["**/watcher/internal/mirror/*.go", "!$test"]
          allow:
            - github.com/crdbus/crdbus/internal/protocol$
            - github.com/crdbus/crdbus/internal/document$
            - github.com/crdbus/crdbus/internal/kinds$
            - github.com/crdbus/crdbus/internal/notify$
            - github.com/crdbus/crdbus/internal/retry$
            - github.com/crdbus/crdbus/watcher/internal/store$
          deny: *not-listed
        catalog:
          list-mode: lax
          files: ["**/watcher/internal/catalog/*.go", "!$test"]
          allow:
            - github.com/crdbus/crdbus/internal/protocol$
            - github.com/crdbus/crdbus/internal/kinds$
            - github.com/crdbus/crdbus/internal/builtin$
          deny: *not-listed
        above-mirror:
          list-mode: lax
          files: ["**/watcher/internal/watches/*.go", "**/watcher/internal/apiserver/*.go", "!$test"]
          allow:
            - github.com/crdbus/crdbus/internal/protocol$
            - github.com/crdbus/crdbus/internal/document$
            - github.com/crdbus/crdbus/internal/kinds$
            - github.com/crdbus/crdbus/internal/notify$
            - github.com/crdbus/crdbus/internal/retry$
            - github.com/crdbus/crdbus/watcher/internal/store$
            - github.com/crdbus/crdbus/watcher/internal/mirror$
          deny: *not-listed
        core-parts:
          list-mode: lax
          files: ["**/dispatcher/internal/queue/*.go", "**/dispatcher/internal/leases/*.go", "**/dispatcher/internal/sources/*.go", "!$test"]
          allow:
            - github.com/crdbus/crdbus/internal/protocol$
            - github.com/crdbus/crdbus/internal/document$
            - github.com/crdbus/crdbus/internal/kinds$
            - github.com/crdbus/crdbus/internal/notify$
            - github.com/crdbus/crdbus/internal/retry$
            - github.com/crdbus/crdbus/internal/routing$
          deny: *not-listed
        core:
          list-mode: lax
          files: ["**/dispatcher/internal/core/*.go", "!$test"]
          allow:
            - github.com/crdbus/crdbus/internal/protocol$
            - github.com/crdbus/crdbus/internal/document$
            - github.com/crdbus/crdbus/internal/kinds$
            - github.com/crdbus/crdbus/internal/notify$
            - github.com/crdbus/crdbus/internal/retry$
            - github.com/crdbus/crdbus/internal/routing$
            - github.com/crdbus/crdbus/dispatcher/internal/queue$
            - github.com/crdbus/crdbus/dispatcher/internal/leases$
            - github.com/crdbus/crdbus/dispatcher/internal/sources$
          deny: *not-listed
        held:
          list-mode: lax
          files: ["**/dispatcher/internal/held/*.go", "!$test"]
          allow:
            - github.com/crdbus/crdbus/internal/protocol$
            - github.com/crdbus/crdbus/internal/document$
            - github.com/crdbus/crdbus/internal/kinds$
            - github.com/crdbus/crdbus/internal/notify$
            - github.com/crdbus/crdbus/internal/retry$
            - github.com/crdbus/crdbus/internal/bus$
            - github.com/crdbus/crdbus/internal/telemetry$
          deny: *not-listed
        lease:
          list-mode: lax
          files: ["**/workers/internal/lease/*.go", "!$test"]
          allow:
            - github.com/crdbus/crdbus/internal/protocol$
            - github.com/crdbus/crdbus/internal/document$
            - github.com/crdbus/crdbus/internal/kinds$
            - github.com/crdbus/crdbus/internal/notify$
            - github.com/crdbus/crdbus/internal/retry$
            - github.com/crdbus/crdbus/internal/leaseholder$
          deny: *not-listed
        client:
          list-mode: lax
          files: ["**/workers/internal/**/*.go", "!**/workers/internal/lease/*.go", "!**/workers/internal/run/*.go", "!$test"]
          allow:
            - github.com/crdbus/crdbus/internal/protocol$
            - github.com/crdbus/crdbus/internal/document$
            - github.com/crdbus/crdbus/internal/kinds$
            - github.com/crdbus/crdbus/internal/notify$
            - github.com/crdbus/crdbus/internal/retry$
            - github.com/crdbus/crdbus/internal/builtin$
            - github.com/crdbus/crdbus/internal/topics$
            - github.com/crdbus/crdbus/workers/internal/cache$
            - github.com/crdbus/crdbus/workers/internal/catalog$
            - github.com/crdbus/crdbus/workers/internal/digest$
            - github.com/crdbus/crdbus/workers/internal/lineage$
            - github.com/crdbus/crdbus/workers/internal/mapper$
            - github.com/crdbus/crdbus/workers/internal/objects$
            - github.com/crdbus/crdbus/workers/internal/panics$
            - github.com/crdbus/crdbus/workers/internal/rights$
            - github.com/crdbus/crdbus/workers/internal/scope$
            - github.com/crdbus/crdbus/workers/internal/secrets$
            - github.com/crdbus/crdbus/workers/internal/writes$
          deny: *not-listed
        run:
          list-mode: lax
          files: ["**/workers/internal/run/*.go", "!$test"]
          allow:
            - github.com/crdbus/crdbus/internal/protocol$
            - github.com/crdbus/crdbus/internal/document$
            - github.com/crdbus/crdbus/internal/kinds$
            - github.com/crdbus/crdbus/internal/notify$
            - github.com/crdbus/crdbus/internal/retry$
            - github.com/crdbus/crdbus/internal/leaseholder$
            - github.com/crdbus/crdbus/internal/routing$
            - github.com/crdbus/crdbus/internal/telemetry$
            - github.com/crdbus/crdbus/workers/internal/
          deny: *not-listed
        bus:
          list-mode: lax
          files: ["${config-path}/internal/bus/*.go", "!$test"]
          allow:
            - github.com/crdbus/crdbus/internal/protocol$
            - github.com/crdbus/crdbus/internal/notify$
            - github.com/crdbus/crdbus/internal/retry$
            - github.com/crdbus/crdbus/internal/telemetry$
          deny:
            - pkg: github.com/crdbus/crdbus
              desc: the bus carries messages, and knows nothing of who sends them
        internal:
          list-mode: lax
          files: ["${config-path}/internal/**"]
          deny:
            - pkg: github.com/crdbus/crdbus/watcher
              desc: what the roles share imports no role
            - pkg: github.com/crdbus/crdbus/dispatcher
              desc: what the roles share imports no role
            - pkg: github.com/crdbus/crdbus/workers
              desc: what the roles share imports no role
        watcher:
          list-mode: lax
          files: ["${config-path}/watcher/**"]
          deny:
            - pkg: github.com/crdbus/crdbus/dispatcher
              desc: no role imports another
            - pkg: github.com/crdbus/crdbus/workers
              desc: no role imports another
        dispatcher:
          list-mode: lax
          files: ["${config-path}/dispatcher/**"]
          deny:
            - pkg: github.com/crdbus/crdbus/watcher
              desc: no role imports another
            - pkg: github.com/crdbus/crdbus/workers
              desc: no role imports another
        workers:
          list-mode: lax
          files: ["${config-path}/workers/**", "!**/workers/standalone/**"]
          deny:
            - pkg: github.com/crdbus/crdbus/watcher
              desc: no role imports another
            - pkg: github.com/crdbus/crdbus/dispatcher
              desc: no role imports another
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: context-as-argument
          arguments:
            - allowTypesBefore: "*testing.T,testing.TB,T,testbed.T"
        - name: error-return
        - name: error-strings
        - name: indent-error-flow
        - name: package-comments
        - name: receiver-naming
        - name: superfluous-else
        - name: unreachable-code
        - name: var-naming
  exclusions:
    presets:
      - std-error-handling

formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes:
        - github.com/crdbus/crdbus

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
