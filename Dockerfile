# The image is the stage "crdbus". The stages "tools" and "cluster" serve docker-compose.yaml.
ARG GO_IMAGE=golang:1.26
ARG BASE_IMAGE=scratch
ARG DEV_BASE_IMAGE=scratch

# Go cross-compiles, so no architecture needs emulation. The default is for builders without BuildKit.
FROM --platform=${BUILDPLATFORM:-linux} ${GO_IMAGE} AS go
ARG TARGETARCH
ENV CGO_ENABLED=0 GOARCH=${TARGETARCH}
WORKDIR /src
RUN mkdir -p /out /empty

FROM go AS build
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG VERSION=dev
RUN go build -o /out/crdbus -ldflags "-s -w -X main.version=${VERSION}" ./cmd/crdbus

FROM ${BASE_IMAGE} AS crdbus
# A new Docker volume at /data takes this owner.
COPY --from=go --chown=65532:65532 /empty /data
COPY --from=build /out/crdbus /crdbus
COPY --from=go /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
USER 65532:65532
ENTRYPOINT ["/crdbus"]

FROM build AS build-tools
RUN go build -o /out/setup ./deploy/compose/setup && go build -o /out/profiles ./workers/examples/profiles

FROM ${DEV_BASE_IMAGE} AS tools
COPY --from=build-tools /out/setup /out/profiles /
COPY workers/examples/profiles/controller.yaml /profiles.yaml
COPY --from=go /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
USER 65532:65532

# Only what the dev cluster is made of, so that an edit to crdbus does not compile Kubernetes again.
FROM go AS build-cluster
COPY go.mod go.sum ./
COPY integration/go.mod integration/go.sum integration/
COPY integration/cmd/devcluster integration/cmd/devcluster
RUN cd integration && go build -o /out/devcluster \
    -ldflags "-s -w -X k8s.io/component-base/version.gitVersion=$(go list -m -f '{{.Version}}' k8s.io/kubernetes)" ./cmd/devcluster

FROM ${DEV_BASE_IMAGE} AS cluster
COPY --from=go --chown=65532:65532 /empty /data
COPY --from=build-cluster /out/devcluster /devcluster
COPY --from=build /out/crdbus /crdbus
USER 65532:65532
ENTRYPOINT ["/devcluster"]

FROM crdbus
