apiVersion: examples.crdbus.dev/v1
kind: Framework
metadata:
  name: training
spec:
  kinds: [Model, Dataset]
