# The command's archives. The release workflow adds the image and the chart.
version: 2

builds:
  - main: ./cmd/crdbus
    env: [CGO_ENABLED=0]
    flags: [-trimpath]
    ldflags: ["-s -w -X main.version={{ .Version }}"]
    goos: [linux, darwin]
    goarch: [amd64, arm64]
    mod_timestamp: "{{ .CommitTimestamp }}"

archives:
  - formats: [tar.gz]

checksum:
  name_template: checksums.txt

release:
  draft: true
  extra_files:
    - glob: deploy/manifests/crdbus.yaml
