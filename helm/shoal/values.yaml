# See docs/deploy.md. values.schema.json refuses any name that is not here or among the settings.
version: 1

# Required. A Hugging Face name, or a folder in the image, in extraVolumes or, with storage.shared,
# on the volume.
model: ""
revision: ""  # the hub's commit, so that every pod gets the same weights whenever it starts

# For the head, the workers and calibration, as Kubernetes writes them: weights on the node, say.
extraVolumes: []
extraVolumeMounts: []

image:
  repository: ""  # required; built from the Dockerfile
  tag: ""         # by default, the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# Those of `shoal serve`, such as recipe, max_context, autoscale, tiers and tenants.
# `device: cpu` asks for no GPUs.
settings: {}

gpuResource: nvidia.com/gpu
runtimeClassName: ""  # for the pods that use GPUs

# Each pod holds one worker. With no prefill replicas, decode workers prefill for themselves.
prefill:
  replicas: 1
  tensorParallel: 1  # GPUs in each pod, among which the model is shared out
  resources:
    requests: {cpu: 4, memory: 32Gi}
  sharedMemory: 2Gi
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  serviceAccountName: ""
  env: {}
decode:
  replicas: 1
  tensorParallel: 1
  resources:
    requests: {cpu: 4, memory: 32Gi}
  sharedMemory: 2Gi
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  serviceAccountName: ""
  env: {}

# Gives each worker pod a device. docs/deploy.md says what its node needs.
rdma:
  enabled: false
  resource: rdma/rdma_shared_device_a
  perRank: false  # a device for each of the pod's GPUs, as exclusive ones such as SR-IOV's need

# Ray's head, the controller and the scheduler.
head:
  resources:
    requests: {cpu: 2, memory: 8Gi}
  sharedMemory: 2Gi
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  serviceAccountName: ""
  env: {}

gateway:
  replicas: 2
  maxUnavailable: 1
  resources:
    requests: {cpu: 1, memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  serviceAccountName: ""
  env: {}

service:
  type: ClusterIP
  annotations: {}

# TLS on the gateways' own ports. Each names a Secret; docs/deploy.md says what they hold.
tls:
  secret: ""
  clientCaSecret: ""  # clients must then show a certificate
  clientSecret: ""    # the one that `helm test` and the load test show

# Either kind of route exposes /v1 and the gRPC API, and not /status, /metrics or /scale.
ingress:
  enabled: false
  className: ""
  host: ""
  annotations: {}
  grpcHost: ""  # a second Ingress, since controllers set gRPC for a whole one
  grpcAnnotations: {}
  tlsSecret: ""
route:
  enabled: false
  parentRefs: []
  host: ""
  grpcHost: ""

# One volume for models and profiles, at /var/lib/shoal. Unless it is shared, only the head has it,
# and every other pod downloads the model for itself.
storage:
  shared: false
  accessMode: ""  # by default ReadWriteMany if shared, and else ReadWriteOnce
  existingClaim: ""
  storageClass: ""
  size: 100Gi

# Keeps prefixes across restarts, up to settings.disk_cache_gib. Give the workers a volume as
# Kubernetes writes its source, such as `persistentVolumeClaim: {claimName: NAME}`.
diskCache:
  volume: {}

# It runs where decode workers do, and gives up after four tries.
calibration:
  tensorParallel: 0  # its GPUs, which `shoal plan` gives; by default those of the larger worker
  resources: {}      # by default a decode worker's
  textConfigMap: ""  # whose key `text` holds text like your prompts
  maxContext: 0      # tokens in the prompts that it tries; by default the context that is served
  thorough: false
  revision: ""       # a change of any of these four calibrates again
  priorityClassName: ""  # one above the workers' makes sure that it gets a GPU
  onCpu: false       # for a model that does not fit a node's GPUs; far slower

# The tenant `default` gets a key. So does each of settings.tenants that has no key_sha256.
requireApiKey: true
# In place of the generated Secret. Its keys are listed in docs/deploy.md.
existingSecret: ""
hubToken:
  value: ""
  existingSecret: ""
  key: token

redis:
  url: ""  # of your own Redis, in place of the bundled one
  passwordSecret: ""
  passwordKey: password
  image: redis:7.4-alpine
  maxMemoryMb: 768
  resources:
    requests: {cpu: 250m, memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  serviceAccountName: ""

# For Shoal's pods, such as HF_ENDPOINT or HTTPS_PROXY.
env: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

networkPolicy:
  enabled: true
  gatewayFrom: []  # NetworkPolicy peers, with Prometheus and the Ingress; by default, anyone

monitoring:
  serviceMonitor: false
  alerts: false
  dashboard: false
  labels: {}  # that your Prometheus selects on

# Runs `shoal loadtest` after each install or upgrade that has this on.
loadTest:
  enabled: false
  args: [--duration-s=120]
  traceConfigMap: ""  # whose key `trace` is replayed
  resources:
    requests: {cpu: 1, memory: 1Gi}
