apiVersion: services.example.com/v1
kind: Adoption
metadata:
  name: photos
spec:
  target: {group: storage.example.com, kind: Bucket, id: photos-7f3a}
