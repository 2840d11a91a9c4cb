# Two nodes as an indexed Job, with one `pcoord run` in each pod.
#
# This manifest has not been run on a real cluster. The tests run its command in two network
# namespaces that have the host names and variables that Kubernetes documents.
#
#   kubectl create secret generic train --from-literal=token="$(openssl rand -hex 16)"
#   kubectl apply -f train.yaml
#
# The Service and the subdomain must have one name. Pod train-1 works out from its own full name that
# node 0 is train-0.train.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  # These two must equal --nnodes.
  completions: 2
  parallelism: 2
  # pcoord restarts ranks. When a pod is lost all pods fail, and each counts against this limit.
  backoffLimit: 4
  # Pods that saved their work when they were evicted run again, and do not count.
  podFailurePolicy:
    rules:
      - action: Ignore
        onExitCodes:
          operator: In
          values: [75]
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      # Longer than --grace.
      terminationGracePeriodSeconds: 120
      containers:
        - name: train
          # Yours: it needs pcoord on PATH and the trainer in its working directory.
          image: train:latest
          command: ["pcoord", "run", "--nnodes=2", "-n", "gpu", "--max-restarts=3", "--grace=110s"]
          args: ["--stopped-exit-code=75", "--", "./train"]
          env:
            - name: PCOORD_TOKEN
              valueFrom:
                secretKeyRef:
                  name: train
                  key: token
          resources:
            limits:
              nvidia.com/gpu: 8
