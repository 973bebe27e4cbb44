apiVersion: v2
name: crdbus
description: Kubernetes controllers that do not care in which order things are installed
type: application
version: 0.1.0
appVersion: 0.1.0
# This is the oldest Kubernetes that the chart installs on. docs/installing.md says which are supported.
kubeVersion: ">=1.28.0-0"
home: https://github.com/crdbus/crdbus
