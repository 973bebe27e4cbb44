apiVersion: batch.example.com/v1
kind: Schedule
metadata:
  name: hello
spec:
  everySeconds: 60
  keep: 1
  pausedBy: maintenance
  job:
    template:
      spec:
        restartPolicy: Never
        containers:
          - {name: hello, image: busybox, command: [echo, hello]}
