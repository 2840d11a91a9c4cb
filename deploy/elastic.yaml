# Three to five nodes as an indexed Job. Any pod may be lost or evicted, and its successor comes in.
#
# This manifest has not been run on a real cluster. The tests run its command in five network
# namespaces that have the host names and variables that Kubernetes documents.
#
#   kubectl create secret generic train --from-literal=token="$(openssl rand -hex 16)"
#   kubectl apply -f elastic.yaml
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
  # These two are the MAX of --nnodes, or more for spares.
  completions: 5
  parallelism: 5
  # Each pod that crashes counts against this limit. The others go on meanwhile. If the whole job fails,
  # the new pods start it again, until the limit is reached.
  backoffLimit: 20
  # A drained pod and a lost one are replaced, and do not count. One on a host without power is
  # replaced only once that node has been removed or marked as out of service.
  podFailurePolicy:
    rules:
      - action: Ignore
        onExitCodes:
          operator: In
          values: [75]
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
  # A launcher exits with 0 only once the whole job has succeeded. A pod that is still on its way
  # would then wait for a job that is over. This needs Kubernetes 1.31.
  successPolicy:
    rules:
      - succeededCount: 1
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      # Longer than --grace.
      terminationGracePeriodSeconds: 120
      containers:
        - name: train
          # Yours: it needs pcoord on PATH and the trainer in its working directory. For a trainer
          # that does not rejoin, write --restart=all. Add a volume for its checkpoints.
          image: train:latest
          command: ["pcoord", "run", "--nnodes=3:5", "-n", "gpu", "--restart=rejoin", "--rdzv-id=train"]
          args:
            - --rdzv-endpoint=train-0.train,train-1.train,train-2.train
            - --max-restarts=9
            - --grace=110s
            - --stopped-exit-code=75
            - --
            - ./train
          env:
            - name: PCOORD_TOKEN
              valueFrom:
                secretKeyRef:
                  name: train
                  key: token
          resources:
            limits:
              nvidia.com/gpu: 8
