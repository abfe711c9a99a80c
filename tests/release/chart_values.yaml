image:
  # No image is published: build deploy/Dockerfile and push it to a registry of yours.
  repository: shardline
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

model:
  id: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: ""
  # Its name in the API. With one, a request for another model gets 404.
  servedName: ""

# GPUs in each pod. There is one shard for each; with 0, one shard on the CPU.
gpus: 1
gpuResource: nvidia.com/gpu
# Pods that hold one copy of the model between them. Above 1 it needs Kubernetes 1.28 and secrets.groupSecret.
nodes: 1
# Copies of the model. A group of several nodes has one; install the chart again for another.
replicas: 1

# More flags, as in ["--max-total-tokens", "8192"], and more variables, as NAME: value.
args: []
env: {}

port: 8080
masterPort: 29500
service:
  type: ClusterIP
  port: 80

secrets:
  # A Secret with any of the keys HF_TOKEN, API_KEY and SHARDLINE_GROUP_SECRET, in place of the three values below.
  existingSecret: ""
  hfToken: ""
  apiKey: ""
  groupSecret: ""

cache:
  # A claim for downloaded models; ReadWriteMany if pods on several nodes use it. Without one, each pod downloads.
  existingClaim: ""
# NCCL needs more than a container's default of 64 MiB.
sharedMemory: 1Gi

# How long downloading and loading may take.
startupSeconds: 1800
# How long a pod that is being deleted goes on accepting requests, while load balancers forget it.
preStopSeconds: 5
# How long accepted requests then get to finish.
drainSeconds: 90

# A Deployment's `strategy`. By default an upgrade stops a pod with GPUs before it starts the next, since a cluster seldom
# has one to spare. If yours has, {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}} keeps every replica serving.
strategy: {}

# A pool for the Gateway API Inference Extension, whose CRDs and endpoint picker are installed apart from this chart.
inferencePool:
  enabled: false
  endpointPicker:
    # Its Service. By default, the pool's name and `-epp`.
    name: ""
    port: 9002
    # Whether the gateway goes on without it (FailOpen) or refuses requests (FailClose).
    failureMode: FailOpen

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# Needs an adapter that serves the metric to Kubernetes, such as prometheus-adapter.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  metric: tgi_queue_size
  # Queued requests for each pod.
  target: 10

disruptionBudget:
  enabled: true
  maxUnavailable: 1

resources: {}
nodeSelector: {}
tolerations: []
affinity: {}
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]
