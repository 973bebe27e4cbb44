# Runs against your own cluster, and installs crdbus's CRDs and policies there.
#
#   kubectl config view --minify --flatten > ~/crdbus.kubeconfig
#   CRDBUS_KUBECONFIG=~/crdbus.kubeconfig docker compose -f docker-compose.yaml -f docker-compose.own-cluster.yaml up
#
# The roles use the host's network, so they reach whatever kubectl reaches, loopback included.

x-role: &role
  network_mode: host
  environment:
    NATS_URL: tls://127.0.0.1:${CRDBUS_NATS_PORT:-4222}
    OTEL_EXPORTER_OTLP_ENDPOINT: http://127.0.0.1:${CRDBUS_OTLP_PORT:-4318}
  # Replicas on one network cannot share a health port, so they ask through the cluster.
  healthcheck: {test: [CMD, /crdbus, status], interval: 15s}

services:
  cluster:
    profiles: [dev-cluster]
  hook:
    profiles: [dev-cluster]
  setup:
    network_mode: host
    command: [--kubeconfig=/own-kubeconfig]
    volumes:
      - ${CRDBUS_KUBECONFIG:?name a kubeconfig for the cluster to use}:/own-kubeconfig:ro
  watcher:
    <<: *role
    command: [watcher]
  dispatcher:
    <<: *role
    command: [dispatcher]
  worker:
    <<: *role
    command: [worker, "--hooks=${CRDBUS_HOOKS:-true}"]
