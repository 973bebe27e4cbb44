apiVersion: metacontroller.k8s.io/v1alpha1
kind: CompositeController
metadata:
  name: profiles
  # To equip namespaces before the PodDefault CRD is installed, add:
  # annotations:
  #   crdbus.dev/optional-kinds: poddefaults.kubeflow.org=PodDefault
spec:
  generateSelector: true
  resyncPeriodSeconds: 3600
  parentResource:
    apiVersion: v1
    resource: namespaces
    labelSelector:
      matchLabels:
        pipelines.kubeflow.org/enabled: "true"
  childResources:
  - {apiVersion: v1, resource: secrets, updateStrategy: {method: OnDelete}}
  - {apiVersion: v1, resource: configmaps, updateStrategy: {method: OnDelete}}
  - {apiVersion: apps/v1, resource: deployments, updateStrategy: {method: InPlace}}
  - {apiVersion: v1, resource: services, updateStrategy: {method: InPlace}}
  - {apiVersion: kubeflow.org/v1alpha1, resource: poddefaults, updateStrategy: {method: InPlace}}
  hooks:
    sync:
      webhook:
        url: http://127.0.0.1:8080/sync
