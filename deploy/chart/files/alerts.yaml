groups:
  - name: crdbus
    rules:
      - alert: CrdbusNoLeader
        expr: >-
          absent(crdbus_leader{lease="crdbus-watcher"} == 1) or absent(crdbus_leader{lease="crdbus-dispatcher"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The watcher or the dispatcher has no leader, so no new work starts.
      - alert: CrdbusControllerNotServed
        expr: max by (controller, state) (crdbus_controller_state{state=~"NoWorker|Refused"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Controller {{ $labels.controller }} gets no work ({{ $labels.state }}). See crdbus status."
      # An absent kind is routine, and raises no alert.
      - alert: CrdbusKindUnavailable
        expr: max by (resource, reason) (crdbus_kind_state{state="Unavailable"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.resource }} cannot be watched ({{ $labels.reason }}). crdbus status gives the remedy."
      - alert: CrdbusKeysFailing
        expr: sum by (controller) (crdbus_keys{state=~"retrying|failed"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} keys of {{ $labels.controller }} keep failing."
      - alert: CrdbusQueueBacklog
        expr: min_over_time(crdbus_keys{state="queued"}[15m]) > 1000
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.controller }} has been over 1,000 keys behind for 15 minutes. Add workers."
      - alert: CrdbusLeasesLost
        expr: sum by (controller) (increase(crdbus_leases_lost_total[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.controller }} keep losing leases: they crash, stall or are cut off."
      - alert: CrdbusMessagesDropped
        expr: sum by (reason) (increase(crdbus_messages_dropped_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Messages keep being dropped ({{ $labels.reason }})."
      - alert: CrdbusNATSNotStoring
        expr: crdbus_nats_storing == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "JetStream on {{ $labels.pod }} is unhealthy. Timers and attempt counts may not survive a restart."
