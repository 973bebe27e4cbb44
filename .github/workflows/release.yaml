# To release: set version and appVersion in deploy/chart/Chart.yaml, run `make manifests`, commit, and
# push the tag vVERSION.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write
  packages: write

jobs:
  release:
    runs-on: ubuntu-latest
    env:
      REGISTRY: ghcr.io/${{ github.repository_owner }}
      GITHUB_TOKEN: ${{ secrets.GITHUB_TOKEN }}
    steps:
      - uses: actions/checkout@v4
        with: {fetch-depth: 0}
      - uses: actions/setup-go@v5
        with: {go-version: "1.26.x", check-latest: true}
      - name: Check
        run: |
          grep -Fx "version: ${GITHUB_REF_NAME#v}" deploy/chart/Chart.yaml
          grep -Fx "appVersion: ${GITHUB_REF_NAME#v}" deploy/chart/Chart.yaml
          .ci/run
          make vulncheck VULNDB_VERSION=latest STRICT=1
      - uses: docker/setup-buildx-action@v3
      - name: Publish the image and the chart
        run: |
          version=${GITHUB_REF_NAME#v}
          echo "$GITHUB_TOKEN" | docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin
          docker buildx build --platform linux/amd64,linux/arm64 --target crdbus --build-arg "VERSION=$version" \
            --provenance=true --sbom=true --tag "$REGISTRY/crdbus:$version" --push .
          bin/helm package deploy/chart --destination bin
          bin/helm push "bin/crdbus-$version.tgz" "oci://$REGISTRY/charts"
      - uses: goreleaser/goreleaser-action@v6
        with:
          version: "~> v2"
          args: release --clean
