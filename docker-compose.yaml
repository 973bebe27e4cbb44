# The whole system on a throw-away cluster. See docs/installing.md.
#
#   docker compose up
#   . deploy/compose/host/env     # KUBECONFIG and NATS_* for kubectl, crdbus and your own worker
#
# Traces are at http://127.0.0.1:16686.

x-build: &build
  context: .
  target: crdbus
  args:
    GO_IMAGE: ${CRDBUS_GO_IMAGE:-golang:1.26}
    BASE_IMAGE: ${CRDBUS_BASE_IMAGE:-scratch}
    DEV_BASE_IMAGE: ${CRDBUS_DEV_BASE_IMAGE:-scratch}

x-service: &service
  build: *build
  restart: on-failure
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-healthcheck: &healthcheck
  test: [CMD, /crdbus, probe, "http://127.0.0.1:8080/readyz"]
  interval: 5s
  timeout: 15s
  start_period: 2m

x-role: &role
  <<: *service
  healthcheck: *healthcheck
  stop_grace_period: 30s
  volumes: ["bus:/bus:ro", "kubeconfig:/kube:ro"]
  depends_on:
    setup: {condition: service_completed_successfully}

x-environment: &environment
  KUBECONFIG: /kube/config
  NATS_URL: tls://nats:4222
  NATS_CA: /bus/certs/ca.crt
  OTEL_EXPORTER_OTLP_ENDPOINT: http://traces:4318

services:
  cluster:
    <<: *service
    build: {<<: *build, target: cluster}
    command: [--dir=/data, --bind-address=0.0.0.0, --cert-name=cluster]
    environment:
      SSL_CERT_FILE: /data/serving.crt
    healthcheck: {<<: *healthcheck, test: [CMD, /crdbus, probe, "https://127.0.0.1:6443/readyz"]}
    volumes: ["cluster:/data"]
    ports: ["127.0.0.1:${CRDBUS_API_PORT:-16443}:6443"]

  nats:
    <<: *service
    command: [nats, --store-dir=/data/store, --cert-dir=/data/certs, --cert-host=nats, "--listen=:4222", "--http-listen=:8080"]
    healthcheck: *healthcheck
    volumes: ["bus:/data"]
    ports: ["127.0.0.1:${CRDBUS_NATS_PORT:-4222}:4222"]

  # Installs crdbus and the hook example, and hands out the credentials. It is root so that it can
  # give each file to its reader.
  setup:
    build: {<<: *build, target: tools}
    user: "0:0"
    entrypoint:
      - /setup
      - --host-path=${CRDBUS_HOST_DIR:-./deploy/compose/host}
      - --host-nats-url=tls://127.0.0.1:${CRDBUS_NATS_PORT:-4222}
      - --host-otlp-url=http://127.0.0.1:${CRDBUS_OTLP_PORT:-4318}
    command:
      - --kubeconfig=/cluster/kubeconfig
      - --server=https://cluster:6443
      - --host-server=https://127.0.0.1:${CRDBUS_API_PORT:-16443}
      - --example=/profiles.yaml
    volumes:
      - cluster:/cluster:ro
      - bus:/bus:ro
      - kubeconfig:/kube
      - ${CRDBUS_HOST_DIR:-./deploy/compose/host}:/host
    depends_on:
      nats: {condition: service_healthy}

  watcher:
    <<: *role
    command: [watcher, "--http-listen=:8080"]
    environment: {<<: *environment, NATS_CERT: /bus/certs/watcher.crt, NATS_KEY: /bus/certs/watcher.key}

  dispatcher:
    <<: *role
    command: [dispatcher, "--http-listen=:8080"]
    environment: {<<: *environment, NATS_CERT: /bus/certs/dispatcher.crt, NATS_KEY: /bus/certs/dispatcher.key}

  # docker compose up --scale worker=4
  worker:
    <<: *role
    command: [worker, "--http-listen=:8080"]
    environment: {<<: *environment, NATS_CERT: /bus/certs/worker.crt, NATS_KEY: /bus/certs/worker.key}

  hook:
    <<: *service
    build: {<<: *build, target: tools}
    entrypoint: [/profiles, "--listen=:8080"]
    init: true

  traces:
    image: ${CRDBUS_TRACES_IMAGE:-jaegertracing/jaeger:2.10.0}
    environment:
      JAEGER_LISTEN_HOST: 0.0.0.0
    ports:
      - 127.0.0.1:${CRDBUS_TRACES_PORT:-16686}:16686
      - 127.0.0.1:${CRDBUS_OTLP_PORT:-4318}:4318

volumes:
  cluster:
  bus:
  kubeconfig:
